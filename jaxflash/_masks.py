"""Masks as values: pytrees that combine with & and |, and can be written out as arrays."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash import _values
from jaxflash._functions import classify, evaluate, trace
from jaxflash._functions.program import Traced
from jaxflash._values import as_array, ceil_div, describe, with_rank

SCORE_AXES = "batch, heads, query length, key length"
ScoreShape = tuple[int, int, int, int]


class Places(NamedTuple):
    """Indices that broadcast to the scores."""

    examples: jax.Array
    heads: jax.Array
    queries: jax.Array
    keys: jax.Array
    offset: jax.Array


class Mask:
    """Which keys each query sees. Combine masks, and boolean arrays, with `&` and `|`."""

    __array_ufunc__ = None  # makes `numpy_array & mask` come to __rand__

    def __and__(self, other: "Mask | ArrayLike") -> "Mask":
        return Both(self, as_mask(other))

    def __or__(self, other: "Mask | ArrayLike") -> "Mask":
        return Either(self, as_mask(other))

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError(
            "A mask has no truth value. Combine masks with & and |, not `and` and `or`."
        )

    def to_dense(
        self,
        query_length: int,
        key_length: int | None = None,
        *,
        query_offset: Any = 0,
        batch: int | None = None,
        heads: int | None = None,
    ) -> jax.Array:
        """The mask as booleans shaped (batch or 1, heads or 1, query length, key length).

        `key_length` defaults to `query_length`. `query_offset` is as in `dot_product_attention`.
        `batch` and `heads` are needed if a function in the mask reads that index.
        """
        *least, query_length, key_length = self._sizes(batch, heads, query_length, key_length)
        offset = check_query_offset(query_offset, None)
        offset = jnp.asarray(key_length - query_length if offset is None else offset)
        pairs = least, (offset.size, 1), *self._batches_and_heads()
        batch, heads = map(max, zip(*pairs, strict=True))
        shape = batch, heads, query_length, key_length
        check_query_offset(query_offset, batch)
        self._check(shape)
        queries, keys = jnp.arange(query_length)[:, None], jnp.arange(key_length)
        numbers = _per_example(jnp.arange(batch)), jnp.arange(heads)[:, None, None]
        places = Places(*numbers, queries, keys, _per_example(offset))
        return jnp.broadcast_to(self._visible(places), shape)

    def classify(
        self,
        query_length: int,
        key_length: int | None = None,
        *,
        batch: int | None = None,
        heads: int | None = None,
    ) -> "Mask":
        """The same mask, with a record of which 64 x 64 blocks its functions show or hide.

        Calls that share it need not find that out again. It covers query positions, which include
        `query_offset`, from 0 to `query_length`, and as many keys by default. Elsewhere the mask is
        still right. `batch` and `heads` are needed if a function reads that index.
        """
        shape = self._sizes(batch, heads, query_length, key_length)
        return jax.tree.map(
            lambda part: part.classified(shape) if isinstance(part, Function) else part,
            self,
            is_leaf=lambda x: not isinstance(x, Combined),
        )

    def _sizes(self, batch: Any, heads: Any, query_length: Any, key_length: Any) -> ScoreShape:
        programs = [x.traced.program for x in self._leaves() if isinstance(x, Function)]
        for name, size, index in (("batch", batch, "batch"), ("heads", heads, "head")):
            if size is None and any(program.uses(index) for program in programs):
                raise ValueError(
                    f"`{name}` is None, but a function in the mask reads its `{index}` index. Pass "
                    f"the size of that axis as `{name}=`."
                )
        return (
            1 if batch is None else _check_size("batch", batch, unit="an example"),
            1 if heads is None else _check_size("heads", heads, unit="a head"),
            _check_size("query_length", query_length, least=0),
            _check_size("key_length", query_length if key_length is None else key_length, least=0),
        )

    def _visible(self, at: Places) -> Any:
        raise NotImplementedError

    def _check(self, shape: ScoreShape) -> None:
        """Raises unless the mask's arrays fit scores of this shape."""

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return []

    def _leaves(self) -> list["Mask"]:
        return [self]


def _per_example(x: Any) -> jax.Array:
    return jnp.reshape(x, (-1, 1, 1, 1))


@dataclass_transform()
def _mask_type(cls: type) -> Any:
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))


def _static() -> Any:
    return field(metadata={"static": True})


class Combined(Mask):
    first: Mask
    second: Mask

    def _leaves(self) -> list[Mask]:
        return self.first._leaves() + self.second._leaves()

    def _check(self, shape: ScoreShape) -> None:
        for leaf in self._leaves():
            leaf._check(shape)

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return [pair for leaf in self._leaves() for pair in leaf._batches_and_heads()]


@_mask_type
class Both(Combined):
    first: Mask
    second: Mask

    def _visible(self, at: Places) -> Any:
        return self.first._visible(at) & self.second._visible(at)


@_mask_type
class Either(Combined):
    first: Mask
    second: Mask

    def _visible(self, at: Places) -> Any:
        return self.first._visible(at) | self.second._visible(at)


@_mask_type
class Window(Mask):
    left: Any
    right: Any

    def diagonals(self, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest visible key - query."""
        limit = _values.MAX_SHIFT
        low = jnp.full_like(offset, -limit) if self.left is None else offset - self.left
        high = jnp.full_like(offset, limit) if self.right is None else offset + self.right
        return low.clip(-limit, limit), high.clip(-limit, limit)

    def _visible(self, at: Places) -> Any:
        low, high = self.diagonals(at.offset)
        return (low <= at.keys - at.queries) & (at.keys - at.queries <= high)


@_mask_type
class Chunks(Mask):
    size: int = _static()

    def _visible(self, at: Places) -> Any:
        return (at.queries + at.offset) // self.size == at.keys // self.size


@_mask_type
class Prefix(Mask):
    lengths: Any

    def _visible(self, at: Places) -> Any:
        return at.keys < _per_example(self.lengths)

    def _check(self, shape: ScoreShape) -> None:
        _values.check_broadcast("lengths", np.shape(self.lengths), shape[:1], "batch,")

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return [(np.size(self.lengths), 1)]


@_mask_type
class Segments(Mask):
    query_ids: Any
    key_ids: Any
    name: str = _static()  # of the argument, for errors

    def _visible(self, at: Places) -> Any:
        query_ids = with_rank(self.query_ids, 2)[:, None, :, None]
        return (query_ids == with_rank(self.key_ids, 2)[:, None, None]) & (query_ids >= 0)

    def _check(self, shape: ScoreShape) -> None:
        batch, _, *lengths = shape
        for ids, length in zip((self.query_ids, self.key_ids), lengths, strict=True):
            if ids.shape not in ((length,), (1, length), (batch, length)):
                raise ValueError(
                    f"`{self.name}` has shape {ids.shape}, but must have {(batch, length)} or "
                    f"{(length,)}. Where queries and keys differ, pass a (query, key) pair of ids."
                )

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return [(with_rank(ids, 2).shape[0], 1) for ids in (self.query_ids, self.key_ids)]


@_mask_type
class Blocks(Mask):
    layout: Any
    sizes: tuple[int, int] = _static()

    def _visible(self, at: Places) -> Any:
        rows, cols = at.queries // self.sizes[0], at.keys // self.sizes[1]
        return with_rank(jnp.asarray(self.layout), 4)[:, :, rows, cols]

    def _check(self, shape: ScoreShape) -> None:
        counts = tuple(
            ceil_div(length, size) for length, size in zip(shape[2:], self.sizes, strict=True)
        )
        if self.layout.shape[-2:] != counts:
            raise ValueError(
                f"`layout` has shape {self.layout.shape}, but lengths {shape[2:]} in blocks of "
                f"{self.sizes} need {counts} as its last two axes. Count a partial block too."
            )
        axes = "batch, heads, query blocks, key blocks"
        _values.check_broadcast("layout", self.layout.shape, shape[:2] + counts, axes)

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return [with_rank(self.layout, 4).shape[:2]]


@_mask_type
class Dense(Mask):
    values: Any

    def _visible(self, at: Places) -> Any:
        return jnp.asarray(self.values)

    def _check(self, shape: ScoreShape) -> None:
        _values.check_broadcast("mask", self.values.shape, shape, SCORE_AXES)

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return [with_rank(self.values, 4).shape[:2]]


@_mask_type
class NewTokens(Mask):
    """What an array means to `paged_attention`. It never reaches the caller."""

    values: Any
    size: int = _static()

    def _check(self, shape: ScoreShape) -> None:
        full = *shape[:2], self.size, self.size
        _values.check_broadcast("mask", self.values.shape, full, "batch, heads, new, new")


@_mask_type
class Function(Mask):
    traced: Traced
    classes: Any = None  # see classify.py. It has batch and head axes if the function reads them.

    def classified(self, shape: ScoreShape) -> "Function":
        program = self.traced.program
        batch = shape[0] if program.uses("batch") else 1
        heads = shape[1] if program.uses("head") else 1
        rows, cols = (max(ceil_div(length, classify.BLOCK), 1) for length in shape[2:])
        return Function(self.traced, classify.classify(self.traced, (batch, heads, rows, cols)))

    def _visible(self, at: Places) -> Any:
        given = dict(batch=at.examples, head=at.heads, query=at.queries + at.offset, key=at.keys)
        arguments = {name: x.astype(jnp.int32) for name, x in given.items()}
        return evaluate.evaluate(
            self.traced.program, arguments, evaluate.reader(self.traced.arrays)
        )


BY_POSITION = Window, Chunks, Prefix, Function


def as_mask(mask: Any) -> Mask:
    if isinstance(mask, Mask):
        return mask
    mask = as_array(mask)
    if not _values.is_array(mask) or mask.dtype != bool:
        raise TypeError(
            f"`mask` is {describe(mask)}, but must be a boolean array or come from "
            "`jaxflash.masks`. Pass `mask != 0` for ones and zeros, or an additive mask as `bias`."
        )
    return Dense(mask)


def all_of(masks: list[Mask]) -> Mask | None:
    return functools.reduce(operator.and_, masks) if masks else None


def check_query_offset(offset: Any, examples: int | None) -> Any:
    """Returns it as positions, or None for "end"."""
    remedy = "Pass an int, an integer array with one for each example, or 'end'."
    if not isinstance(offset, str):
        return _values.check_integers("query_offset", offset, examples, remedy)
    if offset != "end":
        raise ValueError(f"`query_offset` is {offset!r}, which names no alignment. {remedy}")
    return None


def _check_size(name: str, size: Any, least: int = 1, unit: str = "a token") -> int:
    if not isinstance(size, int | np.integer) or isinstance(size, bool):
        raise TypeError(
            f"`{name}` is {describe(size)}, but must be a Python int. Under `jax.jit`, list it in "
            "`static_argnames`."
        )
    if size < least:
        raise ValueError(f"`{name}` is {size}, but must be at least {least}. Pass {unit} count.")
    return min(int(size), _values.MAX_SHIFT)


def check_side(name: str, side: Any) -> Any:
    """Returns one side of a window as a position."""
    if side is None:
        return None
    if not _values.is_integer(side) or np.ndim(side) > 0:
        raise TypeError(
            f"`{name}` holds {describe(side)}, but each side of a window must be one integer. "
            "Pass a number of keys, or None for no limit."
        )
    return _values.as_position(side)


def make_segments(name: str, ids: Any) -> Mask:
    is_pair = isinstance(ids, tuple | list) and len(ids) == 2
    is_pair = is_pair and all(_values.is_array(x) and x.ndim > 0 for x in ids)
    pair = list(ids) if is_pair else [as_array(ids)] * 2
    for x in pair:
        if not _values.is_integer(x) or np.ndim(x) not in (1, 2):
            raise TypeError(
                f"`{name}` is {describe(x)}, but must be integers shaped (batch, length) or "
                "(length,). Pass one such array, or a (query, key) pair of them."
            )
    return Segments(pair[0], pair[1], name)


def causal() -> Mask:
    """A query sees the keys up to its own position, which counts from `query_offset`."""
    return window(None, 0)


def window(left: ArrayLike | None, right: ArrayLike | None) -> Mask:
    """A query at position p sees keys p - left to p + right, both included.

    None leaves that side open. Either side may be traced.
    """
    return Window(check_side("left", left), check_side("right", right))


def chunks(size: int) -> Mask:
    """A query at position p sees key k if p // size == k // size. `size` is static."""
    return Chunks(_check_size("size", size))


def prefix(lengths: ArrayLike) -> Mask:
    """Every query sees the first `lengths` keys: an int, or a (batch,) array.

    `causal() | prefix(lengths)` is a prefix language model.
    """
    remedy = "Pass an int, or an integer array with one for each example."
    return Prefix(_values.check_integers("lengths", lengths, None, remedy))


def segments(ids: ArrayLike | tuple[ArrayLike, ArrayLike]) -> Mask:
    """A query sees the keys with its own id. Negative ids are padding, and see nothing.

    `ids` is (batch, length) or (length,), or a (query, key) pair of such. They need no order.
    """
    return make_segments("ids", ids)


def blocks(layout: ArrayLike, size: int | tuple[int, int]) -> Mask:
    """Query i sees key j if `layout[..., i // size, j // size]`.

    `layout` is boolean, and broadcasts to (batch, heads, query blocks, key blocks). `size` is
    static, and may be a (query, key) pair.
    """
    array = as_array(layout)
    if not _values.is_array(array) or array.dtype != bool or not 2 <= array.ndim <= 4:
        raise TypeError(
            f"`layout` is {describe(array)}, but must be a boolean array with 2 to 4 axes. "
            "For ones and zeros, pass `layout != 0`."
        )
    pair = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return Blocks(array, (_check_size("size", pair[0]), _check_size("size", pair[1])))


def from_function(function: Callable[..., ArrayLike]) -> Mask:
    """A query at position p sees key j if `function(batch, head, p, j)`.

    The function is traced now, in `jax.numpy` on int32 scalars, and returns one boolean. It may
    index arrays that it closes over. They become the mask's leaves, so new values compile nothing.
    """
    return Function(trace.mask_function(function))
