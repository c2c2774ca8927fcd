"""Tests and conversions of single arguments, for the checks and the masks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_SHIFT = 2**30  # kMaxShift in band.h


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_integer(x: Any) -> bool:
    if is_array(x):
        return jnp.issubdtype(x.dtype, jnp.integer)
    return isinstance(x, int) and not isinstance(x, bool)


def is_static_int(x: Any) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def is_real(x: Any) -> bool:
    if is_array(x) and jnp.issubdtype(x.dtype, jnp.floating):
        return True
    return isinstance(x, float) or is_integer(x)


def describe(x: Any) -> str:
    if is_array(x):
        return f"an array of {x.dtype} with shape {x.shape}"
    text = repr(x)
    return text if len(text) <= 60 else f"a {type(x).__name__}"


def is_on_host(x: Any) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))


def is_wide(x: Any) -> bool:
    """Whether it holds integers on the host that JAX's narrowing to 32 bits would change."""
    if not is_integer(x) or isinstance(x, jax.Array) or np.size(x) == 0:
        return False
    x = np.asarray(x)
    held = np.iinfo(np.uint32 if x.dtype.kind == "u" else np.int32)
    return x.itemsize == 8 and not held.min <= int(x.min()) <= int(x.max()) <= held.max


def as_array(x: Any, name: str) -> Any:
    """Turns a list or a number into an array, and leaves what is neither for a check to refuse.

    What is on the host stays there, with all its bits.
    """
    if not isinstance(x, list | tuple | float | bool):
        return x
    try:
        array = np.asarray(x) if is_on_host(x) else jnp.asarray(x)
    except (TypeError, ValueError, OverflowError):
        return x
    if isinstance(array, jax.Array):
        _check_joined(name, jax.tree.leaves(x), array)
    return x if array.dtype.kind in "OSU" else array


def _check_joined(name: str, parts: list[Any], joined: jax.Array) -> None:
    for part in filter(is_array, parts):
        is_narrowed = is_wide(part) and joined.dtype.itemsize < 8
        if is_narrowed or (part.dtype == np.uint32 and joined.dtype == np.int32):
            raise ValueError(
                f"`{name}` holds {describe(part)} in a list that JAX joins as {joined.dtype}, "
                "which may wrap it. Pass one array."
            )


def as_real(x: Any) -> Any:
    """For numbers that will be used as floats. JAX would wrap wide integers before that."""
    return np.asarray(x, np.float64) if is_wide(x) else x


def as_position(x: Any) -> Any:
    """int32, saturated so that the sum of two fits. Every length lies within the bounds."""
    limit = MAX_SHIFT - 1
    if isinstance(x, int):
        return np.int32(max(-limit, min(x, limit)))
    held = np.iinfo(x.dtype)
    with _keeping_all_bits(x):
        if held.max > limit:
            x = x.clip(max(held.min, -limit), limit)
        return x.astype(np.int32)


def as_booleans(name: str, x: Any) -> Any:
    """True where an array of integers is positive. Anything else is left for a check.

    On a device, `~` of ones and zeros, or an additive mask, so hides all and never leaks a score.
    """
    if not is_array(x) or not is_integer(x):
        return x
    if is_on_host(x) and (x < 0).any():
        raise ValueError(
            f"`{name}` holds {x.min()}, but its integers must be 0 to hide a score and positive to "
            f"show it. Pass an additive mask as `bias`, or invert ones and zeros as `{name} == 0`."
        )
    with _keeping_all_bits(x):
        return x > 0


def _keeping_all_bits(x: Any) -> contextlib.AbstractContextManager[Any]:
    """An array of 64 bits may outlive the `enable_x64` that it was made under."""
    return jax.enable_x64(True) if x.dtype.itemsize == 8 else contextlib.nullcontext()


def check_integers(name: str, x: Any, examples: int | None, remedy: str) -> Any:
    """Returns `x` as positions, if it is one integer or one for each example (None: any number)."""
    given, x = x, as_array(x, name)
    if not is_integer(x):
        raise TypeError(f"`{name}` is {describe(given)}, but must hold integers. {remedy}")
    if np.ndim(x) > 1 or (examples is not None and np.shape(x) not in ((), (examples,))):
        count = "" if examples is None else f", but the batch size is {examples}"
        raise ValueError(f"`{name}` has shape {x.shape}{count}. {remedy}")
    return as_position(x)


def check_query_offset(offset: Any, examples: int | None) -> Any:
    """Returns it as positions, or None for "end"."""
    remedy = "Pass an int, an integer array with one for each example, or 'end'."
    if not isinstance(offset, str):
        return check_integers("query_offset", offset, examples, remedy)
    if offset != "end":
        raise ValueError(f"`query_offset` is {offset!r}, which names no alignment. {remedy}")
    return None


def check_near_offset(offset: Any, readers: list[str]) -> None:
    """A far offset saturates, which is right only if nothing reads the exact position."""
    if not readers or isinstance(offset, str) or not is_on_host(offset):
        return
    farthest = max(np.ravel(offset).tolist(), key=abs, default=0)
    if abs(farthest) >= MAX_SHIFT:
        raise ValueError(
            f"`query_offset` holds {farthest}, but must lie within {MAX_SHIFT - 1} of 0, since "
            f"{readers[0]} needs the exact position. Count from the call's first key."
        )


def check_static_int(name: str, x: Any) -> int:
    if not is_static_int(x):
        raise TypeError(
            f"`{name}` is {describe(x)}, but must be a Python int. Under `jax.jit`, list it in "
            "`static_argnames`."
        )
    return int(x)


def check_size(name: str, size: Any, least: int = 1, unit: str = "a token") -> int:
    if check_static_int(name, size) < least:
        raise ValueError(f"`{name}` is {size}, but must be at least {least}. Pass {unit} count.")
    return min(int(size), MAX_SHIFT)


def check_broadcast(name: str, shape: tuple[int, ...], full: tuple[int, ...], axes: str) -> None:
    if not broadcasts(shape, full):
        raise ValueError(
            f"`{name}` has shape {shape}, which does not broadcast to ({axes}) = {full}. Give "
            "each axis that size or 1; missing axes are the leading ones."
            + "".join(_offer_axes(name, shape, full))
        )


def broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, wanted) for size, wanted in pairs)


def _offer_axes(name: str, shape: tuple[int, ...], full: tuple[int, ...]) -> Iterator[str]:
    """For an array that has batch axes, but none for the heads, and perhaps none for queries."""
    for missing, meaning in (1, "queries, keys"), (2, "keys"):
        batch_axes = len(shape) + missing - 3
        widened = *shape[:batch_axes], *[1] * missing, *shape[batch_axes:]
        if batch_axes > 0 and broadcasts(widened, full):
            index = ", ".join([":"] * batch_axes + ["None"] * missing)
            yield f" If its axes are ({'batch, ' * batch_axes}{meaning}), pass `{name}[{index}]`."


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def with_rank(x: Any, rank: int) -> Any:
    return x.reshape((1,) * (rank - x.ndim) + x.shape)
