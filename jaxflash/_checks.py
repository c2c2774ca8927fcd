"""Argument validation. Each error names the argument, its value and the remedy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._variant import Sizes, Variant

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**30 - 2**10  # kMaxLength in mask.h

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_AXES = {"BTNH": "length, heads, dim", "BNTH": "heads, length, dim"}


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _describe(x: Any) -> str:
    if _is_array(x):
        return f"an array of {x.dtype} with shape {x.shape}"
    text = repr(x)
    return text if len(text) <= 60 else f"a {type(x).__name__}"


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(
                f"`{name}` is {_describe(value)}, but must be True or False. Pass a Python bool; "
                "under `jax.jit`, list it in `static_argnames`."
            )


def check_layout(layout: Any) -> None:
    if not isinstance(layout, str) or layout not in _AXES:
        raise ValueError(
            f"`layout` is {_describe(layout)}. Pass 'BTNH' for arrays shaped "
            f"(batch, {_AXES['BTNH']}), or 'BNTH' for (batch, {_AXES['BNTH']})."
        )


def check_operands(variant: Variant, layout: str, query: Any, key: Any, value: Any) -> None:
    operands = {"query": query, "key": key, "value": value}
    _check_dtypes(operands)
    axes = _AXES[layout]
    remedy = f"With layout={layout!r}, pass arrays shaped (batch, {axes}) or ({axes})."
    for name, x in operands.items():
        if x.ndim not in (3, 4):
            raise ValueError(
                f"`{name}` has shape {x.shape}, but must have 3 or 4 axes. {remedy} "
                "For more batch axes, use `jax.vmap`."
            )
    # As in jax.nn, a missing batch axis counts as one example.
    for name, x in operands.items():
        if (x.shape[:-3] or (1,)) != (query.shape[:-3] or (1,)):
            raise ValueError(
                f"`{name}` has shape {x.shape} and `query` has shape {query.shape}, but their "
                f"batch sizes must be equal. {remedy}"
            )
    if key.shape[-3:-1] != value.shape[-3:-1]:
        raise ValueError(
            f"`value` has shape {value.shape} and `key` has shape {key.shape}, but their lengths "
            f"and head counts must be equal. {remedy}"
        )
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"`key` has head size {key.shape[-1]} and `query` has head size {query.shape[-1]}, "
            f"but they must be equal. {remedy}"
        )
    sizes = Sizes.of(variant, query, key, value)
    if sizes.kv_heads == 0 or sizes.heads % sizes.kv_heads:
        raise ValueError(
            f"`key` has {sizes.kv_heads} heads, which does not divide the {sizes.heads} heads of "
            f"`query`. Check the axis order. {remedy}"
        )
    _check_limits(sizes)


def _check_dtypes(operands: dict[str, Any]) -> None:
    for name, x in operands.items():
        if not _is_array(x):
            raise TypeError(
                f"`{name}` is {_describe(x)}, but must be an array. Convert it with `jnp.asarray`."
            )
        if str(x.dtype) not in _DTYPES:
            raise TypeError(
                f"`{name}` has dtype {x.dtype}, but must be one of {', '.join(_DTYPES)}. "
                f"Cast it, for example with `{name}.astype(jnp.bfloat16)`."
            )
    # Without jax_enable_x64, a float64 NumPy array stands for float32.
    dtypes = {name: jax.dtypes.canonicalize_dtype(x.dtype) for name, x in operands.items()}
    for name, dtype in dtypes.items():
        if dtype != dtypes["query"]:
            raise TypeError(
                f"`{name}` has dtype {dtype} and `query` has dtype {dtypes['query']}, but they "
                f"must be equal. Cast it with `{name}.astype(query.dtype)`."
            )


def _check_limits(sizes: Sizes) -> None:
    for name, size in (("query", sizes.head_dim), ("value", sizes.value_dim)):
        if not 1 <= size <= MAX_HEAD_DIM:
            raise ValueError(
                f"`{name}` has head size {size}, but must have one from 1 to {MAX_HEAD_DIM}. "
                "Check the axis order, or use `jax.nn.dot_product_attention` for this call."
            )
    for name, length in (("query", sizes.query_length), ("key", sizes.key_length)):
        if length > MAX_LENGTH:
            raise ValueError(
                f"`{name}` has length {length}, but must have at most {MAX_LENGTH}. "
                "Split the sequence over several calls."
            )


def check_scale(scale: Any) -> None:
    if _is_array(scale):
        valid = scale.ndim == 0 and (
            jnp.issubdtype(scale.dtype, jnp.floating) or jnp.issubdtype(scale.dtype, jnp.integer)
        )
    else:
        valid = isinstance(scale, int | float) and not isinstance(scale, bool)
    if not valid:
        raise TypeError(
            f"`scale` is {_describe(scale)}, but must be a real scalar. Pass a number, or None "
            "for 1/sqrt(head size); multiply any other scale into `query`."
        )


def check_query_offset(offset: Any, batch: int) -> None:
    remedy = f"Pass an int, an integer array of shape ({batch},), or 'end'."
    if isinstance(offset, str):
        if offset != "end":
            raise ValueError(f"`query_offset` is {offset!r}, which names no alignment. {remedy}")
    elif _is_array(offset) and jnp.issubdtype(offset.dtype, jnp.integer):
        if offset.shape not in ((), (batch,)):
            raise ValueError(
                f"`query_offset` has shape {offset.shape}, but the batch size is {batch}. {remedy}"
            )
    elif not isinstance(offset, int) or isinstance(offset, bool):
        raise TypeError(f"`query_offset` is {_describe(offset)}, but must hold integers. {remedy}")
