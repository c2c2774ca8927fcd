"""The kinds of mask whose array covers something other than all the scores, one by one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash import _values
from jaxflash._masks.kind import Encoded, Kind, static
from jaxflash._masks.mask import Mask
from jaxflash._masks.operands import bits, entries, pack_bits
from jaxflash._masks.places import Frame, Places, ScoreShape, Step
from jaxflash._masks.seeking import QueryBlock, Seek, in_layout
from jaxflash._values import ceil_div, with_rank

_ALL_BITS = ~np.uint32(0)


class Blocks(Kind, Mask, node="Blocks"):
    layout: Any
    sizes: tuple[int, int] = static()

    _reads_offset = False

    def __invert__(self) -> Self:
        return dataclasses.replace(self, layout=~self.layout)

    def _check(self, shape: ScoreShape) -> None:
        counts = tuple(
            ceil_div(length, size) for length, size in zip(shape[2:], self.sizes, strict=True)
        )
        if self.layout.shape[-2:] != counts:
            raise ValueError(
                f"`layout` has shape {self.layout.shape}, but lengths {shape[2:]} in blocks of "
                f"{self.sizes} need {counts} as its last two axes. Count a partial block too."
            )
        axes = "batch, heads or key heads, query blocks, key blocks"
        batch, heads = shape[:2]
        own_heads = (1, *self.layout.shape)[-3]
        heads = own_heads if own_heads and heads % own_heads == 0 else heads
        _values.check_broadcast("layout", self.layout.shape, (batch, heads, *counts), axes)

    def _batches_and_heads(self) -> list[tuple[int, int]]:
        return [with_rank(self.layout, 4).shape[:2]]

    def _encode(self, frame: Frame) -> Encoded:
        return self._node(*self.sizes), [self._for_query_heads(frame.examples_and_heads[1])]

    def _for_query_heads(self, heads: int) -> Any:
        """The layout with four axes, of which the second has size `heads` or 1."""
        layout = with_rank(self.layout, 4)
        is_by_runs = 1 < layout.shape[1] < heads
        return jnp.repeat(layout, heads // layout.shape[1], 1) if is_by_runs else layout

    @staticmethod
    def _visible(sizes: tuple[int, ...], at: Places, operands: Sequence[jax.Array]) -> jax.Array:
        return entries(operands[0], at.queries // sizes[0], at.keys // sizes[1])

    def _at_step(self, step: Step) -> Self:
        size = self.sizes[0]
        layout = step.row(self.layout, step.position // size, ceil_div(step.length, size))
        return dataclasses.replace(self, layout=layout)

    @staticmethod
    def _seek(sizes: tuple[int, ...], block: QueryBlock, guides: Sequence[jax.Array]) -> Seek:
        return in_layout(guides[0], block, *sizes)


class NewTokens(Kind, Mask, node="NewTokens"):
    """What an array means to `paged_attention`. It never reaches the caller."""

    values: Any
    new: int = static()
    cached: int = static()  # columns before the first new token's

    _reads_offset = False

    def _check(self, shape: ScoreShape) -> None:
        full = *shape[:2], self.new, self.cached + self.new
        axes = "batch, heads, new tokens, at least as many"
        _values.check_broadcast("mask", self.values.shape, full, axes)

    def _encode(self, frame: Frame) -> Encoded:
        words = pack_bits(with_rank(self.values, 4))
        if self.cached and words.shape[2] > 1:  # the node is square, and repeats its last row
            words = jnp.pad(words, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=_ALL_BITS)
        first = (frame.first_new - self.cached).astype(jnp.uint32)[:, None, None, None]
        rows = jnp.broadcast_shapes(first.shape[:3], words.shape[:3])
        columns = [jnp.broadcast_to(x, rows + x.shape[3:]) for x in (first, words)]
        return self._node(self.cached + self.new), [jnp.concatenate(columns, -1)]

    @staticmethod
    def _visible(sizes: tuple[int, ...], at: Places, operands: Sequence[jax.Array]) -> jax.Array:
        (size,), (rows,) = sizes, operands
        places = at.keys - rows[0, 0, 0].astype(jnp.int32)
        is_outside = (at.queries[:, None] >= size) | (places < 0) | (places >= size)
        return is_outside | bits(rows[..., 1:], at.queries, places)
