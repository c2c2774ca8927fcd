"""The functions of `jaxflash.masks`, which check their arguments and make a mask of them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxflash import _values
from jaxflash._functions import trace
from jaxflash._masks.by_arrays import Blocks
from jaxflash._masks.by_position import Chunks, Prefix, Window
from jaxflash._masks.functions import Function
from jaxflash._masks.mask import Mask
from jaxflash._masks.segments import Segments
from jaxflash._values import as_array, check_size, describe


def causal() -> Mask:
    """A query sees the keys up to its own position, which counts from `query_offset`."""
    return window(None, 0)


def window(left: ArrayLike | None, right: ArrayLike | None) -> Mask:
    """A query at position p sees keys p - left to p + right, both included.

    None leaves that side open. Either side may be traced. A negative side moves the window off the
    query's own position; ints that leave no key between them are an error.
    """
    return make_window(("left", "right"), left, right)


def chunks(size: int) -> Mask:
    """A query at position p sees key j if p // size == j // size. `size` is static."""
    return Chunks(check_size("size", size))


def prefix(lengths: ArrayLike) -> Mask:
    """Every query sees the first `lengths` keys: an int, or a (batch,) array.

    `causal() | prefix(lengths)` is a prefix language model.
    """
    remedy = "Pass an int, or an integer array with one for each example."
    return Prefix(_values.check_integers("lengths", lengths, None, remedy))


def segments(ids: ArrayLike | tuple[ArrayLike, ArrayLike]) -> Mask:
    """A query sees the keys with its own id. Negative ids are padding, and see nothing.

    `ids` is shaped (batch, length) or (length,), or is a (query, key) tuple of such arrays. Ids
    need no order.
    """
    return make_segments("ids", ids)


def blocks(layout: ArrayLike, size: int | tuple[int, int]) -> Mask:
    """Query i sees key j if `layout[..., i // size, j // size]`.

    `layout` holds booleans or integers, and broadcasts to (batch, heads, query blocks, key blocks).
    It may instead have one for each key head, or for any number of equal runs of heads.
    `size` is static, and may be a (query, key) pair.
    """
    given = as_array(layout, "layout")
    array = _values.as_booleans("layout", given)
    if not _values.is_array(array) or array.dtype != bool or not 2 <= array.ndim <= 4:
        raise TypeError(
            f"`layout` is {describe(given)}, but must be booleans or integers with 2 to 4 axes. "
            "For ones and zeros, pass `layout != 0`."
        )
    pair = size if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2:
        raise ValueError(
            f"`size` is {describe(size)}, but must be one int, or a pair of them: a "
            "block's queries and its keys."
        )
    return Blocks(array, (check_size("size", pair[0]), check_size("size", pair[1])))


def from_function(function: Callable[..., ArrayLike]) -> Mask:
    """A query at position p sees key j if `function(batch, head, p, j)`.

    The function is traced now, in `jax.numpy` on int32 scalars, and returns one boolean. It may
    index arrays that it closes over. New values in those arrays compile nothing.
    """
    return Function(trace.mask_function(function))


def make_window(names: tuple[str, str], left: Any, right: Any) -> Mask:
    """`names` are those of the arguments that hold the sides."""
    mask = Window(*map(check_side, names, (left, right)))
    if _values.is_static_int(left) and _values.is_static_int(right) and int(left) + int(right) < 0:
        given = " and ".join(f"`{name}`" for name in dict.fromkeys(names))
        raise ValueError(
            f"The window of {given}, ({left}, {right}), hides every key: a query at position p "
            "sees keys p - left to p + right. For a side with no limit, pass None and not -1."
        )
    return mask


def make_segments(name: str, ids: Any, batch: int | None = None) -> Mask:
    # Lists in a tuple are a pair, but lists in a list are the rows of one array.
    parts = [as_array(x, name) for x in ids] if isinstance(ids, tuple) and len(ids) == 2 else ids
    is_pair = isinstance(parts, list) and len(parts) == 2
    is_pair = is_pair and all(_values.is_array(x) and x.ndim > 0 for x in parts)
    may_be_rows = is_pair and isinstance(ids, list) and batch in (None, 2)
    if may_be_rows and parts[0].shape == parts[1].shape and parts[0].ndim == 1:
        raise ValueError(
            f"`{name}` is a list of two arrays of shape {parts[0].shape}, which may be two "
            "examples or a (query, key) pair. Stack examples into one array, or pass a pair as a "
            "tuple."
        )
    pair = parts if is_pair else [as_array(ids, name)] * 2
    for x in pair:
        if not _values.is_integer(x) or np.ndim(x) == 0:
            raise TypeError(
                f"`{name}` is {describe(x)}, but must be integers shaped (batch, length) or "
                "(length,). Pass one such array, or a (query, key) pair of them."
            )
    # Now, since a `jit` that the mask is passed to would wrap them.
    if _values.is_on_host(pair) and any(map(_values.is_wide, pair)):
        pair = _ranks(pair)
    mask = Segments(pair[0], pair[1], name)
    mask._check_widths()
    return mask


def _ranks(pair: list[np.ndarray]) -> list[np.ndarray]:
    """int32 ids that are equal, and negative, exactly where these are."""
    unsigned = [ids.astype(np.uint64) for ids in pair]
    distinct = np.union1d(*unsigned)
    return [
        np.where(ids < 0, -1, np.searchsorted(distinct, x)).astype(np.int32)
        for ids, x in zip(pair, unsigned, strict=True)
    ]


def check_side(name: str, side: Any) -> Any:
    """Returns one side of a window as a position."""
    if side is None:
        return None
    if not _values.is_integer(side) or np.ndim(side) > 0:
        raise TypeError(
            f"`{name}` holds {describe(side)}, but each side of a window must be one integer. "
            "Pass a number of keys, or None for no limit."
        )
    position = _values.as_position(side)
    return position if isinstance(position, jax.Array) else np.int32(position)
