"""What a plan holds."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Template(NamedTuple):
    """A kernel's C++ side."""

    name: str  # such as "sm90/forward": its header, and its namespace and function
    params_type: str
    is_persistent: bool  # blocks claim work from a counter, rather than take one item
    uses_tma: bool  # and so takes its inputs as tensor maps
    has_table: bool = True  # of the tiles that a pattern hides, shows or cuts


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """One launch of an attention kernel."""

    template: Template
    config: Any  # the kernel's own `Config`. The pass adds the members that shared headers read.
    tile_q: int
    tile_kv: int
    threads: int
    shared_bytes: int
    packed_heads: int = 1  # see Packing in rows.h
    key_box_rows: int = 0  # that one TMA copy takes, if fewer than a tile's
    query_box_rows: int = 0  # likewise
    resident: int = 1  # persistent blocks on each multiprocessor
    examples_in_turn: int = 1  # that a block takes, if it is not persistent
    takes_shares: bool = False  # of split keys, if it may; see share.cuh
    clears_padding: bool = False  # in its output, and need not mask it

    @property
    def tile_queries(self) -> int:
        return self.tile_q // self.packed_heads


class KeySplits(NamedTuple):
    """How split_keys.cuh divides a forward's keys. See SplitKeysParams."""

    first_share: int
    least_share: int
    least_tiles: int
    most_parts: int
    most_queries: int
    halves_last_wave: bool = False  # of tiles that are sure to see as many keys each
    equal_shares: int = 0  # over all heads, at most; or 0 if blocks claim the pieces
    has_equal_parts: bool = False  # see EqualPieces

    @property
    def has_list(self) -> bool:
        return not (self.has_equal_parts or self.equal_shares)

    @property
    def most_partials(self) -> int:
        """Over all heads, where the parts follow the work: the integral of 1 / part size."""
        if self.equal_shares:
            return 2 * self.equal_shares
        if self.halves_last_wave:  # equal tiles stay whole until half a share of them is left
            return self.first_share + 1
        return math.ceil(self.first_share * (1 + math.log(self.least_share / self.first_share))) + 1


@dataclass(frozen=True)
class ForwardPlan:
    launches: tuple[Tiling, ...]  # each writes some of the channels
    query_shift: int = 0  # how far before the first query the first tile starts
    splits: KeySplits | None = None


class QuerySplits(NamedTuple):
    """How several blocks share the queries that meet one tile of keys."""

    group_splits: int  # parts into which the query heads of one key head are divided
    query_splits: int  # and into which each head's queries are

    @property
    def parts(self) -> int:
        return self.group_splits * self.query_splits


class DividedItems(NamedTuple):
    """Of the backward kernel; see sm90/backward/divided_items.cuh. By default they are the last."""

    items: int = 0
    runs: int = 1
    first: int = 2**31 - 1
    claimed_after: int = 2**31 - 1


@dataclass(frozen=True)
class BackwardPlan:
    tiling: Tiling
    splits: QuerySplits
    section: int  # see schedule.cuh
    finds_dq: bool  # or leaves it to a kernel of its own
    sums_dq: bool  # in float32 scratch
    takes_turns: bool = False  # and so needs no zeroing and no finish; see sum_turns.cuh
    sums_by_channel: bool = True  # or by query; see query_sums.cuh
    divided: DividedItems = field(default_factory=DividedItems)
    ranks_keys: bool = False  # see rank_keys.cuh
    reads_output: bool = True  # for delta, unless the kernel sees whole rows
    keeps_parts_apart: bool = False  # where otherwise they add to one sum
    has_panels: bool = False  # that divide a group, and so each add their part to dk and dv

    @property
    def parts_apart(self) -> int:
        return self.splits.parts if self.keeps_parts_apart else 1

    @property
    def shares_sums(self) -> bool:
        return self.has_panels or self.splits.parts > self.parts_apart
