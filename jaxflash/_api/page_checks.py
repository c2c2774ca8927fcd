"""Finds the sequences whose lengths, offsets or page numbers name tokens that a cache lacks.

Values on the host raise an error. Reading a JAX array would wait for the device, so there the
sequence gets NaN.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash import _masks, _values
from jaxflash._masks import reach
from jaxflash._masks.kind import Kind
from jaxflash._masks.places import Run, Runs
from jaxflash._values import is_on_host


class Table(NamedTuple):
    numbers: Any  # an array shaped (batch, columns)
    pages: int
    page_size: int

    @classmethod
    def as_given(cls, page_table: Any, cache_shape: tuple[int, ...]) -> "Table":
        """Numbers on the host stay there, with all their bits."""
        return cls(_values.as_array(page_table, "page_table"), *cache_shape[-4:-2])

    @property
    def span(self) -> int:
        return self.numbers.shape[1] * self.page_size


class Reads(NamedTuple):
    """What the sequences attend to. Integers are scalars or (batch,)."""

    query_lengths: Any
    key_lengths: Any
    query_offset: Any  # None stands for "end"
    mask: _masks.Mask | None


def lacks_keys(table: Table, reads: Reads) -> jax.Array:
    """Shaped like the table. A row has a True if its queries need a key that it does not have."""
    is_outside = (reads.key_lengths < 0) | (reads.key_lengths > table.span)
    is_wrong = _missing_pages(jnp, table, reads, _may_reach) | is_outside.reshape(-1, 1)
    return is_wrong & (reads.query_lengths != 0).reshape(-1, 1)


def has_wrong_offsets(offsets: jax.Array, tokens: int) -> jax.Array:
    """For each sequence. Of two offsets that are out of order, either may be the wrong one."""
    clipped = offsets.clip(0, tokens)
    is_wrong = (offsets != lax.cummax(clipped)) | (offsets != lax.cummin(clipped, reverse=True))
    return is_wrong[:-1] | is_wrong[1:]


def check_query_lengths(lengths: Any, rows: int) -> None:
    if not is_on_host(lengths):
        return
    for n in np.flatnonzero((np.ravel(lengths) < 0) | (np.ravel(lengths) > rows)):
        raise ValueError(
            f"`query_seq_lengths` is {_entry(lengths, n)} for sequence {n}, but must lie between 0 "
            f"and the query's length, {rows}. Pass 0 for a sequence with no queries."
        )


def check_reads(table: Table, reads: Reads) -> None:
    """Takes the caller's own values, and raises if those on the host show a key to be missing."""
    if reads.query_lengths is None or not is_on_host(reads[:2]):
        return
    given, batch = reads.key_lengths, len(table.numbers)
    queries, keys = (_positions(x, batch) for x in reads[:2])
    for n in np.flatnonzero((queries > 0) & (keys < 0)):
        raise ValueError(
            f"`kv_lengths` is {_entry(given, n)} for sequence {n}, but must not be negative. Pass "
            "0 for a sequence with no keys."
        )
    for n in np.flatnonzero((queries > 0) & (keys > table.span)):
        raise ValueError(
            f"`kv_lengths` is {_entry(given, n)} for sequence {n}, but {_describe_span(table)}. "
            "Give the table more columns, or shorten the sequence."
        )
    if not is_on_host((table.numbers, reads.query_offset)):
        return
    offset = None if reads.query_offset is None else _positions(reads.query_offset, batch)
    missing = _missing_pages(np, table, Reads(queries, keys, offset, reads.mask), _surely_reaches)
    for n, column in np.argwhere(missing & (queries > 0)[:, None]):
        raise ValueError(
            f"{_describe_page(table, n, column)}, and sequence {n} attends to keys there. Give it "
            f"a page, or lower its `kv_lengths`, which is {_entry(given, n)}."
        )


def check_writes(table: Table, start: Any, counts: Any) -> None:
    """Likewise for `counts` new tokens of each sequence."""
    if counts is None or not is_on_host(start):
        return
    batch, columns = table.numbers.shape
    first, counts = _positions(start, batch), _positions(counts, batch)
    for n in np.flatnonzero((counts > 0) & (first < 0)):
        raise ValueError(
            f"`start` is {_entry(start, n)} for sequence {n}, but must not be negative. To write "
            "nothing, put -1 in `page_table`; to leave padding out, pack the tokens and pass "
            "`cu_seqlens`."
        )
    for n in np.flatnonzero((counts > 0) & (first + counts > table.span)):
        raise ValueError(
            f"`start` is {_entry(start, n)} for sequence {n}, which has {counts[n]} new tokens, "
            f"but {_describe_span(table)}. Give the table more columns, with -1 where nothing is "
            "to be written."
        )
    if not is_on_host(table.numbers):
        return
    page_starts = np.arange(columns) * table.page_size
    begins = np.maximum(first[:, None], page_starts)
    is_written = begins < np.minimum((first + counts)[:, None], page_starts + table.page_size)
    for n, column in np.argwhere(is_written & (table.numbers >= table.pages)):
        raise ValueError(
            f"{_describe_page(table, n, column)}, and new tokens of sequence {n} go there. Give it "
            "a page, or -1 to write nothing."
        )


def _missing_pages(xp: Any, table: Table, reads: Reads, reaches: Any) -> Any:
    """Shaped like the table. `xp` is NumPy or `jax.numpy`."""
    counts, lengths = (x.reshape(-1, 1) for x in reads[:2])
    offset = lengths - counts if reads.query_offset is None else reads.query_offset.reshape(-1, 1)
    starts = xp.arange(table.numbers.shape[1], dtype=np.int32)[None] * table.page_size
    queries = Run(offset, offset + counts - 1)
    keys = Run(starts, xp.minimum(starts + table.page_size, lengths) - 1)
    runs = Runs(queries, keys, lambda x: x.reshape(-1, 1))
    is_reached = reach.by_parts(reads.mask, partial(reaches, runs=runs))
    return is_reached & (starts < lengths) & ((table.numbers < 0) | (table.numbers >= table.pages))


def _may_reach(part: Kind, runs: Runs) -> Any:
    return part._reaches(runs)


def _surely_reaches(part: Kind, runs: Runs) -> Any:
    is_unknown = part._defines("_reaches") and not is_on_host(part)
    return False if is_unknown else part._reaches(runs)


def _positions(x: Any, batch: int) -> np.ndarray:
    return np.broadcast_to(_values.as_position(x if isinstance(x, int) else np.asarray(x)), batch)


def _entry(given: Any, sequence: Any) -> Any:
    return given[sequence] if np.ndim(given) else given


def _describe_span(table: Table) -> str:
    return f"a row of `page_table` spans only {table.span} tokens in pages of {table.page_size}"


def _describe_page(table: Table, sequence: Any, column: Any) -> str:
    return (
        f"`page_table` has {table.numbers[sequence, column]} in row {sequence}, column {column}, "
        f"but the cache has pages 0 to {table.pages - 1}"
    )
