"""A mask over the whole sequence, dealt to the devices and cut into blocks.

Segment ids are a device's own on both axes, and an array has its queries and all keys. Every other
part counts in the whole sequence.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._api.ring import functions
from jaxflash._api.ring.schedules import Schedule, Span
from jaxflash._masks import Blocks, Chunks, Dense, Function, Mask, Prefix, Segments, Window, makers
from jaxflash._masks.places import Run, Runs
from jaxflash._values import as_position, ceil_div, with_rank

KINDS = Window, Chunks, Prefix, Segments, Blocks, Dense, Function
_LEAST_BLOCK = 64  # scores, below which a layout would take memory as a mask array does


class Place(NamedTuple):
    """Where a block lies in the whole sequence."""

    queries: Span
    keys: Span
    offset: jax.Array  # the whole call's, (examples or 1,)

    @property
    def positions(self) -> jax.Array:
        """Of the first query, among all keys."""
        return self.offset + self.queries.start

    @property
    def block_offset(self) -> jax.Array:
        """The same among the block's keys."""
        return as_position(self.positions - self.keys.start)


class Dealt(NamedTuple):
    """For each piece, a list with an array or None for each part of the mask."""

    mask: Mask | None  # without those arrays
    by_query: list[list[Any]]
    by_key: list[list[Any]]  # these travel with the keys

    def piece(self, number: int, by_key: list[Any]) -> Mask | None:
        """The mask for one piece of the queries, and the keys that are visiting."""
        if self.mask is None:
            return None
        arrays = zip(self.by_query[number], by_key, strict=True)
        return self.mask._map(lambda part: _with_arrays(part, *next(arrays)))


def deal(mask: Mask | None, schedule: Schedule) -> Dealt:
    by_query, by_key = [], []
    for part in parts(mask):
        has_ids = isinstance(part, Segments)
        rows = schedule.deal(part.values if _has_rows(part) else None, -2)
        by_query.append(schedule.deal(part.query_ids, -1) if has_ids else rows)
        by_key.append(schedule.deal(part.key_ids if has_ids else None, -1))
    pieces = range(schedule.pieces)
    return Dealt(
        None if mask is None else mask._map(_without_arrays),
        *([[x[piece] for x in arrays] for piece in pieces] for arrays in (by_query, by_key)),
    )


def parts(mask: Mask | None) -> list[Any]:
    return [] if mask is None else mask._leaves()


def _has_rows(part: Any) -> bool:
    return isinstance(part, Dense) and part.values.shape[-2:-1] not in ((), (1,))


def _without_arrays(part: Any) -> Any:
    if isinstance(part, Segments):
        return replace(part, query_ids=None, key_ids=None)
    return Dense(None) if _has_rows(part) else part


def _with_arrays(part: Any, by_query: Any, by_key: Any) -> Any:
    if isinstance(part, Segments):
        return replace(part, query_ids=by_query, key_ids=by_key)
    return part if by_query is None else Dense(by_query)


def columns(array: jax.Array, keys: Span) -> jax.Array:
    """Of a mask array or a bias, whose last axis has all keys or broadcasts."""
    if array.shape[-1] == 1:
        return array
    return lax.dynamic_slice_in_dim(array, keys.start, keys.size, -1)


def in_block(mask: Mask | None, place: Place, query_lengths: jax.Array, heads: int) -> Mask | None:
    """Counted from the block's corner, for a call whose offset is too."""

    def of_part(part: Any) -> Any:
        match part:
            case Prefix():
                return Prefix(part.lengths - place.keys.start)
            case Chunks() if place.keys.alignment % part.size:
                return _as_segments(part, place, query_lengths)
            case Blocks():
                return _layout_in_block(part, place, heads)
            case Dense():
                return Dense(columns(with_rank(part.values, 4), place.keys))
            case Function():
                return Function(functions.in_block(part.traced, place.keys.start))
        return part

    return None if mask is None else mask._map(of_part)


def _as_segments(chunks: Chunks, place: Place, query_lengths: jax.Array) -> Segments:
    """The kernels' chunks start at the first key. Keys that no query sees become padding."""
    first = place.positions[:, None]
    queries = first + jnp.arange(place.queries.size, dtype=jnp.int32)[None]
    keys = place.keys.start + jnp.arange(place.keys.size, dtype=jnp.int32)[None]
    runs = Runs(Run(first, first + query_lengths[:, None] - 1), Run(keys, keys), lambda x: x)
    key_ids = jnp.where(chunks._reaches(runs), keys // chunks.size, -1)
    return Segments(queries // chunks.size, key_ids, "mask")


def _layout_in_block(blocks: Blocks, place: Place, heads: int) -> Mask:
    """Blocks that a shard's edge cuts are divided into smaller ones, which line up with it."""
    layout, spans = with_rank(blocks.layout, 4), (place.queries, place.keys)
    rows, cols = (math.gcd(size, x.alignment) for size, x in zip(blocks.sizes, spans, strict=True))
    if rows * cols < min(_LEAST_BLOCK, math.prod(blocks.sizes)):
        return _layout_as_function(blocks._for_query_heads(heads), blocks.sizes, place)
    for axis, size, step, span in zip((2, 3), blocks.sizes, (rows, cols), spans, strict=True):
        tokens = span.start + step * jnp.arange(ceil_div(span.size, step), dtype=jnp.int32)
        layout = jnp.take(layout, tokens // size, axis, mode="clip")
    return Blocks(layout, (rows, cols))


def _layout_as_function(layout: jax.Array, sizes: tuple[int, int], place: Place) -> Mask:
    # A function is given the query's position in the block, but a layout ignores the offset.
    shifts = jnp.stack(
        jnp.broadcast_arrays(place.queries.start - place.block_offset, place.keys.start), -1
    )

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        own = batch if len(shifts) > 1 else 0
        row, col = (query + shifts[own, 0]) // sizes[0], (key + shifts[own, 1]) // sizes[1]
        return layout[batch if len(layout) > 1 else 0, head if layout.shape[1] > 1 else 0, row, col]

    return makers.from_function(visible)
