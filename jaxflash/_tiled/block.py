"""The scores of one block of queries against all keys, and their product with the values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._operands import Sides
from jaxflash._tiled import dropout, functions, pattern
from jaxflash._tiled.schedule import Sequence
from jaxflash._variant import Variant


class Tokens(NamedTuple):
    places: jax.Array  # counted from the start of the block's sequence
    is_real: jax.Array  # within that sequence's length

    @classmethod
    def within(cls, length: jax.Array, places: jax.Array) -> "Tokens":
        return cls(places, (places >= 0) & (places < length))

    def clean(self, x: jax.Array) -> jax.Array:
        """Zeroes the other rows, since a probability of 0 would not hide a NaN there."""
        return jnp.where(self.is_real[:, None, None], x, 0)


class Block(NamedTuple):
    """Query, key and value are in the accumulator's dtype, and clean."""

    query: jax.Array  # (queries, heads, dim)
    key: jax.Array  # (keys, key heads, dim)
    value: jax.Array
    queries: Tokens
    keys: Tokens
    sequence: Sequence
    sides: Sides  # the sequence's, as (heads or 1, rows, cols). The bias has this block's rows.
    variant: Variant

    def scores(self) -> jax.Array:
        """(heads, queries, keys), and -inf where a score does not count."""
        sides, (rows, heads, dim) = self.sides, self.query.shape
        grouped = self.query.reshape(rows, self.key.shape[1], -1, dim)
        dots = self._einsum("tkgd,skd->kgts", grouped, self.key).reshape(heads, rows, -1)
        scores = dots * sides.scale
        if cap := self.variant.soft_cap:
            scores = cap * jnp.tanh(scores / cap)
        if sides.bias is not None:
            scores += sides.bias.astype(scores.dtype)
        if sides.slopes is not None:
            scores -= sides.slopes * abs(self._positions() - self.keys.places).astype(scores.dtype)
        visible = self._visible()
        if program := self.variant.score_function:
            scores = functions.new_scores(program, self._indices(), sides.arrays, scores, visible)
        return jnp.where(visible, scores, -jnp.inf)

    def sinks(self) -> jax.Array:
        """Broadcasts to (heads, queries, 1), and is -inf where a row has no sink."""
        if self.sides.sinks is None:
            return jnp.array(-jnp.inf, self.query.dtype)
        return jnp.where(self.queries.is_real[:, None], self.sides.sinks, -jnp.inf)

    def mix_values(self, probs: jax.Array) -> jax.Array:
        """Applies dropout to probabilities shaped like the scores. Gives (queries, heads, dim)."""
        variant, (heads, rows, keys) = self.variant, probs.shape
        if variant.dropout_rate:
            coordinates = self._positions(), self.keys.places
            kept = dropout.kept(self.sides.seeds, *coordinates, variant.dropout_threshold)
            probs = jnp.where(kept, probs * variant.dropout_gain, 0)
        grouped = probs.reshape(self.value.shape[1], -1, rows, keys)
        out = self._einsum("kgts,skd->tkgd", grouped, self.value).reshape(rows, heads, -1)
        return out if self.sides.value_scale is None else out * self.sides.value_scale[:, 0]

    def _positions(self) -> jax.Array:
        return self.queries.places[:, None] + self.sequence.query_offset

    def _indices(self) -> dict[str, jax.Array]:
        numbers = dict(batch=self.sides.example_numbers, head=self.sides.head_numbers)
        return numbers | dict(query=self._positions(), key=self.keys.places)

    def _run_mask_function(self, number: int) -> jax.Array:
        return functions.run(
            self.variant.mask_functions[number], self._indices(), self.sides.arrays
        )

    def _visible(self) -> jax.Array:
        variant, queries, keys = self.variant, self.queries.places, self.keys.places
        visible = self.queries.is_real[:, None] & self.keys.is_real
        if variant.is_banded:
            diagonals = keys - queries[:, None]
            visible &= (diagonals >= self.sequence.low) & (diagonals <= self.sequence.high)
        if variant.pattern:
            visible &= pattern.visible(
                variant.pattern, self.sides.patterns, queries, keys, self._run_mask_function
            )
        return visible

    def _einsum(self, axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
        precision = "highest" if self.variant.highest_precision else None
        return jnp.einsum(axes, left, right, precision=precision)
