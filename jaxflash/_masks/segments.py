"""The kind of mask in which a query sees the keys with its own id."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash import _values
from jaxflash._masks.kind import Encoded, Kind, static
from jaxflash._masks.mask import Mask
from jaxflash._masks.nodes import SEGMENT_GROUP
from jaxflash._masks.places import Frame, Places, ScoreShape, Step
from jaxflash._masks.seeking import NOWHERE, QueryBlock, Seek, between
from jaxflash._values import ceil_div, describe, with_rank


class Segments(Kind, Mask, node="Segments"):
    query_ids: Any
    key_ids: Any
    name: str = static()  # of the argument, for errors

    _has_documents = True
    _reads_offset = False

    def _check_widths(self) -> None:
        for ids in (self.query_ids, self.key_ids):
            is_narrowed = jax.dtypes.canonicalize_dtype(ids.dtype) != ids.dtype
            if is_narrowed and (isinstance(ids, jax.Array) or _values.is_wide(ids)):
                raise ValueError(
                    f"`{self.name}` holds {describe(ids)}, which JAX would wrap to 32 bits. Pass "
                    "the ids of both queries and keys as NumPy arrays, or set `jax_enable_x64`."
                )

    def _check(self, shape: ScoreShape) -> None:
        self._check_widths()
        batch, _, *lengths = shape
        for ids, length in zip((self.query_ids, self.key_ids), lengths, strict=True):
            if ids.shape not in ((length,), (1, length), (batch, length)):
                raise ValueError(
                    f"`{self.name}` has shape {ids.shape}, but must have {(batch, length)} or "
                    f"{(length,)}. Where queries and keys differ, pass a (query, key) pair of ids."
                )

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return [(with_rank(ids, 2).shape[0], 1) for ids in (self.query_ids, self.key_ids)]

    def _encode(self, frame: Frame) -> Encoded:
        return self._node(), [_groups(self.query_ids, self.key_ids)]

    @staticmethod
    def _visible(sizes: tuple[int, ...], at: Places, operands: Sequence[jax.Array]) -> jax.Array:
        query_ids, key_ids = _ids(operands[0], at.queries, at.keys)
        return _sees(query_ids[:, None], key_ids)

    @staticmethod
    def _token_ids(operand: jax.Array) -> list[jax.Array]:
        """Of the queries and of the keys, which see each other if they are equal. Each has one axis
        in place of the operand's last three, and may go on past its tokens."""
        halves = jnp.split(operand, 2, -1)
        return [x[..., :SEGMENT_GROUP].reshape(*operand.shape[:-3], -1) for x in halves]

    def _written_out(self, shape: ScoreShape, offset: jax.Array) -> Any:
        """Ids that are sharded along their length could not be grouped where they are."""
        query_ids, key_ids = (with_rank(x, 2) for x in (self.query_ids, self.key_ids))
        return _sees(query_ids[:, None, :, None], key_ids[:, None, None])

    def _at_step(self, step: Step) -> Self:
        if self.query_ids.shape[-1] != step.length:
            return self
        self._check((step.batch, 1, step.length, step.length))
        ids = step.row(with_rank(self.query_ids, 2)[:, None, :, None], step.position, step.length)
        return dataclasses.replace(self, query_ids=ids[:, 0, 0])

    @staticmethod
    def _guides(operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return [jax.vmap(_spans)(*operands)]

    @staticmethod
    def _seek(sizes: tuple[int, ...], block: QueryBlock, guides: Sequence[jax.Array]) -> Seek:
        firsts, lasts = jnp.take(guides[0], block.groups(1), axis=1, mode="clip")
        return between(firsts.min(), lasts.max())

    def _live_tokens(self, axis: int) -> Any:
        return with_rank(self.query_ids if axis == 2 else self.key_ids, 2) >= 0


def _sees(query_ids: Any, key_ids: Any) -> Any:
    if query_ids.dtype == key_ids.dtype:
        return (query_ids == key_ids) & (query_ids >= 0)
    wide = jax.dtypes.canonicalize_dtype(np.uint64)  # promotion would wrap or round a mixed pair
    return _sees(query_ids.astype(wide), key_ids.astype(wide)) & (query_ids >= 0) & (key_ids >= 0)


def _groups(query_ids: jax.Array, key_ids: jax.Array) -> jax.Array:
    pair = _as_int32_ids([with_rank(ids, 2) for ids in (query_ids, key_ids)])
    batch = max(ids.shape[0] for ids in pair)
    groups = ceil_div(max(ids.shape[1] for ids in pair), SEGMENT_GROUP)
    widths = ([(0, 0), (0, groups * SEGMENT_GROUP - ids.shape[1])] for ids in pair)
    of_queries, of_keys = (
        jnp.pad(ids, own, mode="edge").reshape(-1, groups, 1, SEGMENT_GROUP)
        for ids, own in zip(pair, widths, strict=True)
    )
    # On a GPU, stacking the two would take a launch of its own.
    side = jax.lax.broadcasted_iota(jnp.int32, (batch, groups, 2, SEGMENT_GROUP), 2)
    ids = jnp.where(side == 0, of_queries, of_keys)
    ids = jnp.where(ids < 0, -1 - side, ids)
    return jnp.concatenate([ids, _summaries(ids)], -1).reshape(batch, 1, groups, -1)


def _summaries(groups: jax.Array) -> jax.Array:
    """See Segments::Summary in pattern.h. One expression gives all four, since a GPU would
    evaluate separate ones in turn."""
    ids = jnp.broadcast_to(groups[..., None, :], (*groups.shape[:-1], 4, SEGMENT_GROUP))
    field = jax.lax.broadcasted_iota(jnp.int32, (*ids.shape[:-1], 1), ids.ndim - 2)
    is_greatest, is_hashes = field == 2, field == 3
    ids = jnp.where((field == 0) & (ids < 0), np.iinfo(np.int32).max, ids)
    hashes = jnp.where(ids < 0, 0, jnp.int32(1) << (ids % 31))

    def join(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(is_hashes, a | b, jnp.where((a > b) == is_greatest, a, b))

    return _by_halves(join, jnp.where(is_hashes, hashes, ids))[..., 0]


def _by_halves(join: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """A reduction would take a launch of its own, and no all-reduce could OR sharded ids."""
    return x if x.shape[-1] == 1 else _by_halves(join, join(*jnp.split(x, 2, -1)))


def _as_int32_ids(pair: list[jax.Array]) -> list[jax.Array]:
    """Ids too wide for int32 are replaced with their ranks, since a cast could make two equal."""
    if all(np.can_cast(ids.dtype, np.int32) for ids in pair):
        return [ids.astype(jnp.int32) for ids in pair]
    batch, wide_dtype = max(map(len, pair)), jax.dtypes.canonicalize_dtype(np.uint64)
    # Each example is ranked by itself, so that a sharded batch stays where it is.
    wide = [jnp.broadcast_to(ids.astype(wide_dtype), (batch, ids.shape[1])) for ids in pair]
    ordered = jnp.sort(jnp.concatenate(wide, 1))
    return [
        jnp.where(ids < 0, -1, jax.vmap(jnp.searchsorted)(ordered, x).astype(jnp.int32))
        for ids, x in zip(pair, wide, strict=True)
    ]


def _ids(side: jax.Array, queries: jax.Array, keys: jax.Array) -> list[jax.Array]:
    return [
        side.at[0, places // SEGMENT_GROUP, first + places % SEGMENT_GROUP].get(mode="clip")
        for first, places in ((0, queries), (side.shape[-1] // 2, keys))
    ]


def _spans(side: jax.Array) -> jax.Array:
    """The first and the last key with each query's id, shaped (2, queries). Ids need no order."""
    places = jnp.arange(side.shape[1] * SEGMENT_GROUP, dtype=jnp.int32)
    query_ids, key_ids = _ids(side, places, places)
    ordered, keys = jax.lax.sort_key_val(key_ids, places)
    begin, end = (jnp.searchsorted(ordered, query_ids, side=x) for x in ("left", "right"))
    first, last = (jnp.take(keys, x, mode="clip") for x in (begin, end - 1))
    return jnp.stack([jnp.where(begin < end, first, NOWHERE), jnp.where(begin < end, last, -1)])
