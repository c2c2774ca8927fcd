"""How one batch element's queries divide into blocks, each within one sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._values import ceil_div

# A block's scores then take about as much room as a widened key for each head.
_MOST_QUERIES = 128


class Sequence(NamedTuple):
    """The columns of the table of sequences, as in band.h."""

    query_start: jax.Array
    query_rows: jax.Array
    key_start: jax.Array
    key_rows: jax.Array
    query_length: jax.Array
    key_length: jax.Array
    low: jax.Array
    high: jax.Array
    query_offset: jax.Array

    @classmethod
    def of(cls, table: jax.Array) -> "Sequence":
        return cls(*jnp.unstack(table, axis=-1))


class Schedule(NamedTuple):
    sequence: jax.Array  # (blocks,)
    queries: jax.Array  # (blocks, size), counted from the sequence's start. They may overhang it.
    # For packed tokens: the row that each place in a block holds, and each row's place.
    rows: jax.Array | None = None
    places: jax.Array | None = None

    def split(self, x: jax.Array) -> jax.Array:
        """From (rows, ...) to (blocks, size, ...). What overhangs a sequence is arbitrary."""
        if self.rows is not None:
            return jnp.take(x, self.rows, axis=0, mode="clip")
        x = jnp.pad(x, [(0, self.queries.size - len(x))] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(*self.queries.shape, *x.shape[1:])

    def join(self, x: jax.Array, rows: int) -> jax.Array:
        x = x.reshape(-1, *x.shape[2:])
        return x[:rows] if self.places is None else jnp.take(x, self.places, axis=0, mode="clip")


def plan(rows: int, table: jax.Array) -> Schedule:
    """`table` is shaped (sequences, 9)."""
    # No longer than the mean sequence, or overhanging rows would be most of the work.
    size = ceil_div(rows, max(len(table), ceil_div(rows, _MOST_QUERIES)))
    most_blocks = (rows + len(table) * (size - 1)) // size
    slots = jnp.arange(most_blocks * size, dtype=jnp.int32).reshape(most_blocks, size)
    if len(table) == 1:
        return Schedule(jnp.zeros(most_blocks, jnp.int32), slots)

    sequences = Sequence.of(table)
    padded_rows = (sequences.query_rows + size - 1) // size * size
    first_slots = jnp.cumsum(padded_rows, dtype=jnp.int32) - padded_rows
    sequence = _owners(first_slots, slots[:, 0])
    queries = slots - first_slots[sequence, None]
    every_row = jnp.arange(rows, dtype=jnp.int32)
    shifts = (first_slots - sequences.query_start)[_owners(sequences.query_start, every_row)]
    return Schedule(
        sequence, queries, sequences.query_start[sequence, None] + queries, every_row + shifts
    )


def _owners(starts: jax.Array, indices: jax.Array) -> jax.Array:
    """Of sequences with one start, all but the last are empty."""
    return jnp.searchsorted(starts, indices, side="right") - 1
