"""What a plan holds, for either kernel family."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Tiling:
    """One launch. Its fields, a family's own too, become members of the kernel's Config."""

    family: ClassVar[str]  # a folder of csrc/kernels, and its namespace
    is_persistent: ClassVar[bool]  # blocks claim work from a counter, rather than take one item

    tile_q: int
    tile_kv: int
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class ForwardPlan:
    launches: tuple[Tiling, ...]  # each writes some of the channels
    query_shift: int = 0  # how far before the first query the first tile starts


@dataclass(frozen=True)
class BackwardPlan:
    key_launch: Tiling
    query_launches: tuple[Tiling, ...]  # none if the former finds dq too
    group_splits: int  # parts into which the query heads of one key head are divided
    section: int  # see schedule.cuh
    sums_dq: bool = False  # in float32 scratch
