"""Tests and conversions of single arguments, for the checks and the masks."""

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


def as_array(x: Any) -> Any:
    """Turns a list or a number into an array, and leaves what is neither for a check to refuse."""
    if isinstance(x, list | tuple | float | bool):
        try:
            return jnp.asarray(x)
        except (TypeError, ValueError, OverflowError):
            pass
    return x


def as_position(x: Any) -> Any:
    """int32, saturated so that the sum of two fits. Every length lies within the bounds."""
    limit = MAX_SHIFT - 1
    if isinstance(x, int):
        return np.int32(max(-limit, min(x, limit)))
    held = np.iinfo(x.dtype)
    if held.max > limit:
        x = x.clip(max(held.min, -limit), limit)
    return x.astype(np.int32)


def check_integers(name: str, x: Any, examples: int | None, remedy: str) -> Any:
    """Returns `x` as positions, if it is one integer or one for each example (None: any number)."""
    given, x = x, as_array(x)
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
    pairs = zip(reversed(shape), reversed(full), strict=False)
    if len(shape) > len(full) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"`{name}` has shape {shape}, which does not broadcast to ({axes}) = {full}. Give "
            "each axis that size or 1; missing axes are the leading ones."
        )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def with_rank(x: Any, rank: int) -> Any:
    return x.reshape((1,) * (rank - x.ndim) + x.shape)
