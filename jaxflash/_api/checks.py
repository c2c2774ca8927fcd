"""Checks operands, lengths and flags. Each error names the argument, its value and the remedy."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._spec.dtypes import EIGHT_BITS, FP8, INT8
from jaxflash._spec.layout import Layout, Sizes
from jaxflash._values import check_integers, check_static_int, describe, is_array, is_on_host

MAX_LENGTH = 2**30 - 2**10  # kMaxLength in band.h

_DTYPES = ("float16", "bfloat16", "float32", "float64")
CACHE_DTYPES = (*_DTYPES, str(FP8), str(INT8))
_AXES = {"BTNH": "length, heads, dim", "BNTH": "heads, length, dim"}


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(
                f"`{name}` is {describe(value)}, but must be True or False. Pass a Python bool; "
                "under `jax.jit`, list it in `static_argnames`."
            )


def check_layout(layout: Any) -> None:
    if not isinstance(layout, str) or layout not in _AXES:
        raise ValueError(
            f"`layout` is {describe(layout)}. Pass 'BTNH' for arrays shaped "
            f"(batch, {_AXES['BTNH']}), or 'BNTH' for (batch, {_AXES['BNTH']})."
        )


def check_implementation(implementation: Any) -> None:
    if not isinstance(implementation, str | None) or implementation not in (None, "cudnn", "xla"):
        raise ValueError(
            f"`implementation` is {describe(implementation)}, but must be None, 'cudnn' or 'xla'. "
            "Leave it out."
        )


def check_padded(
    layout: str, query: Any, key: Any, value: Any, *, allows_fp8: bool = False
) -> Sizes:
    operands = {"query": query, "key": key, "value": value}
    _check_dtypes(operands, allows_fp8)
    axes = _AXES[layout]
    remedy = f"With layout={layout!r}, pass arrays shaped (batch, {axes}), with any batch axes."
    batch: tuple[int, ...] = (1,)  # as in jax.nn, missing axes are leading ones of size 1
    for name, x in operands.items():
        if x.ndim == 0:
            raise ValueError(f"`{name}` has shape (), but must have at least one axis. {remedy}")
        try:
            batch = jnp.broadcast_shapes(batch, x.shape[:-3])
        except ValueError:
            raise ValueError(
                f"`{name}` has shape {x.shape} and `query` has shape {query.shape}, but the batch "
                f"axes of all operands must be equal or have size 1. {remedy}"
            ) from None
    sizes = _check_shapes(Layout[layout], remedy, operands, compared=slice(-3, -1))
    return sizes._replace(batch_shape=batch)


def check_packed(query: Any, key: Any, value: Any) -> Sizes:
    operands = {"query": query, "key": key, "value": value}
    _check_dtypes(operands, allows_fp8=True)
    remedy = "Pass arrays shaped (tokens, heads, dim)."
    for name, x in operands.items():
        if x.ndim != 3:
            raise ValueError(
                f"`{name}` has shape {x.shape}, but must have 3 axes. {remedy} "
                "For a batch of them, use `jax.vmap`."
            )
    return _check_shapes(Layout.BTNH, remedy, operands)


def check_paged(query: Any, key_pages: Any, value_pages: Any) -> Sizes:
    """The key length is that of one page."""
    operands = {"query": query, "key_pages": key_pages, "value_pages": value_pages}
    _check_dtypes(operands, allows_fp8=True)
    remedy = "Pass pages shaped ([layers,] pages, page size, heads, dim)."
    return _check_shapes(Layout.BTNH, remedy, operands)


def check_value_dim(value_dim: Any, head_dim: int, name: str, values: Any) -> None:
    """`name` is that of the argument which holds the values."""
    if (value_dim is None) == (values is None):
        raise ValueError(
            f"`{name}` is {describe(values)} and `value_dim` is {describe(value_dim)}, but exactly "
            "one must be None. Pass the values, or how many of the keys' first channels are the "
            "values."
        )
    if value_dim is not None and not 1 <= check_static_int("value_dim", value_dim) <= head_dim:
        raise ValueError(
            f"`value_dim` is {value_dim}, but must lie between 1 and the keys' head size, "
            f"{head_dim}. For wider values, pass `{name}`."
        )


def check_lengths(batch: int, query_seq_lengths: Any, key_value_seq_lengths: Any) -> list[Any]:
    """Returns both as positions, or None for one that is not given."""
    given = dict(query_seq_lengths=query_seq_lengths, key_value_seq_lengths=key_value_seq_lengths)
    return [None if x is None else check_per_example(name, x, batch) for name, x in given.items()]


def check_per_example(name: str, lengths: Any, batch: int) -> Any:
    return check_integers(name, lengths, batch, f"Pass an integer array of shape ({batch},).")


def check_offsets(name: str, given: Any, tokens: int) -> Any:
    remedy = "Pass the start of each sequence, and then the end of the last."
    offsets = check_integers(name, given, None, remedy)
    if offsets.ndim == 0 or offsets.size == 0:
        raise ValueError(f"`{name}` has shape {offsets.shape}, but must be a vector. {remedy}")
    # Reading a JAX array would wait for the device, so the kernels' table clips those instead.
    if is_on_host(given) and (np.diff(given, prepend=0, append=tokens) < 0).any():
        raise ValueError(
            f"`{name}` is {np.array2string(np.asarray(given), threshold=12)}, but must never "
            f"fall, and must stay between 0 and the {tokens} tokens. {remedy}"
        )
    return offsets


def check_floats(name: str, x: Any) -> None:
    if not is_array(x) or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"`{name}` is {describe(x)}, but must be an array of floats. Convert it with "
            f"`jnp.asarray({name}, jnp.float32)`."
        )


def check_dtype(name: str, x: Any, allows_fp8: bool) -> None:
    if not is_array(x):
        raise TypeError(
            f"`{name}` is {describe(x)}, but must be an array. Convert it with `jnp.asarray`."
        )
    allowed = CACHE_DTYPES if is_cache(name) else (*_DTYPES, str(FP8)) if allows_fp8 else _DTYPES
    if str(x.dtype) not in allowed:
        remedy = f"Cast it, for example with `{name}.astype(jnp.bfloat16)`."
        raise TypeError(
            f"`{name}` has dtype {x.dtype}, but must be one of {', '.join(allowed)}. "
            + ("Allocate the cache in one of these." if is_cache(name) else remedy)
        )


def is_cache(name: str) -> bool:
    """Converting one would copy it whole at every step, so no remedy asks for that."""
    return name.endswith("pages")


def _check_shapes(
    layout: Layout, remedy: str, operands: dict[str, Any], compared: slice = slice(-1)
) -> Sizes:
    """`compared` are the axes along which keys and values must agree."""
    (_, query), (key_name, key), (value_name, value) = operands.items()
    full = [
        jax.ShapeDtypeStruct((1,) * (4 - x.ndim) + x.shape, x.dtype) for x in (query, key, value)
    ]
    if full[1].shape[compared] != full[2].shape[compared]:
        raise ValueError(
            f"`{value_name}` has shape {value.shape} and `{key_name}` has shape {key.shape}, but "
            f"their lengths and head counts must be equal. {remedy}"
        )
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"`{key_name}` has head size {key.shape[-1]} and `query` has head size "
            f"{query.shape[-1]}, but they must be equal. {remedy}"
        )
    sizes = Sizes.of(layout, full[0], full[1], full[2])
    if sizes.kv_heads == 0 or sizes.heads % sizes.kv_heads:
        raise ValueError(
            f"`{key_name}` has {sizes.kv_heads} heads, which does not divide the {sizes.heads} "
            f"heads of `query`. Check the axis order. {remedy}"
        )
    _check_limits(sizes, value_name)
    return sizes


def _check_dtypes(operands: dict[str, Any], allows_fp8: bool) -> None:
    for name, x in operands.items():
        check_dtype(name, x, allows_fp8)
    # Without jax_enable_x64, a float64 NumPy array stands for float32.
    dtypes = {name: jax.dtypes.canonicalize_dtype(x.dtype) for name, x in operands.items()}
    (_, query), (key_name, key), (_, value) = dtypes.items()
    if key != value:
        _refuse_unlike_keys_and_values(dtypes)
    if key in EIGHT_BITS and query == np.float64:
        raise TypeError(
            "`query` has dtype float64, but over 8-bit keys it may have at most 32 bits. Cast it "
            "with `query.astype(jnp.float32)`."
        )
    if key not in (query, *EIGHT_BITS):
        # A cast would drop the scale of a quantized query.
        remedy = "Pass it unquantized, as" if query == FP8 else "Cast it with"
        raise TypeError(
            f"`query` has dtype {query}, but must have that of `{key_name}`, {key}. {remedy} "
            f"`query.astype({key_name}.dtype)`."
        )


def _refuse_unlike_keys_and_values(dtypes: dict[str, Any]) -> NoReturn:
    _, *names = dtypes
    wanted = FP8 if FP8 in map(dtypes.get, names) else dtypes["query"]
    other, odd = names if dtypes[names[0]] == wanted or dtypes[names[1]] != wanted else names[::-1]
    if is_cache(odd):
        remedy = "Allocate both caches in one dtype."
    elif dtypes[other] == FP8:
        remedy = f"Pass `jaxflash.quantize({odd})`."
    else:
        remedy = (
            f"Cast it with `{odd}.astype({'query' if dtypes[other] == wanted else other}.dtype)`."
        )
    raise TypeError(
        f"`{odd}` has dtype {dtypes[odd]} and `{other}` has dtype {dtypes[other]}, but they must "
        f"be equal. {remedy}"
    )


def _check_limits(sizes: Sizes, value_name: str) -> None:
    for name, size in (("query", sizes.head_dim), (value_name, sizes.value_dim)):
        if size == 0:
            raise ValueError(
                f"`{name}` has head size 0, but must have at least 1. Check the axis order."
            )
    check_length("query", sizes.query_length)
    check_length("key", sizes.key_length)


def check_length(name: str, length: int) -> None:
    if length > MAX_LENGTH:
        raise ValueError(
            f"`{name}` has length {length}, but must have at most {MAX_LENGTH}. "
            "Split the sequence over several calls."
        )


def check_four_axes(**operands: Any) -> None:
    query = operands["query"]
    for name, x in operands.items():
        if x is not None and (x.ndim != 4 or len(x) not in (1, len(query))):
            raise ValueError(
                f"`{name}` has shape {x.shape}, but must be (batch, length, heads, dim), with the "
                "batch of `query` or 1. For more batch axes, use `jax.vmap`."
            )
