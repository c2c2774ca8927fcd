"""What Python assumes about the kernels' structs and constants.

A kernel's source asserts all of it for each header that it includes, so a struct cannot outgrow the
scratch that is allocated for it. Parameters are checked apart, field by field.
"""

from jaxflash._functions.program import MAX_ARRAYS
from jaxflash._masks.nodes import MAX_PATTERNS, SEGMENT_GROUP
from jaxflash._values import MAX_SHIFT

MOST_RANKED = 1024  # key slots
COPIED_PAGE_SIZE = 128
DIVIDED_WARPS = 8  # that compute one of the DividedItems

_BYTES = {
    "semantics/band.h": dict(Sequence=36),
    "semantics/side.h": dict(Side=32),
    "core/rows.h": dict(Tensor=32),
    "core/params.h": dict(
        TensorMap=128, RowStats=8, StatsAndPeak=12, SplitScratch=72, WorkItem=8, Fours=16
    ),
    "helpers/widen_chosen.cuh": dict(CopiedPage=8),
    "math/array_gradients.cuh": dict(ExactSum=264),
    "sm90/listed/sweeps.cuh": {"sm90::Lead": 16},
    "work/pieces.cuh": dict(Piece=32, SplitQuery=16, PieceCounts=12),
    "work/schedule.cuh": dict(SkippingCounter=12),
    "work/tile_table.cuh": dict(TileBits=8),
}
_CONSTANTS = {
    "semantics/band.h": dict(kMaxShift=MAX_SHIFT),
    "helpers/widen_chosen.cuh": dict(kCopiedPageSize=COPIED_PAGE_SIZE),
    "semantics/pattern.h": {"Segments::kGroup": SEGMENT_GROUP},
    "core/params.h": {
        "kMaxPatterns": MAX_PATTERNS,
        "kMaxArrays": MAX_ARRAYS,
        "kMostRanked": MOST_RANKED,
        "DividedItems::kWarps": DIVIDED_WARPS,
    },
}


def size(struct: str) -> int:
    return next(sizes[struct] for sizes in _BYTES.values() if struct in sizes)


def words(struct: str) -> int:
    """Of 32 bits."""
    return size(struct) // 4


def stats_words(has_peaks: bool) -> int:
    """See WrittenStats in params.h."""
    return words("StatsAndPeak" if has_peaks else "RowStats")


def claims(header: str) -> list[str]:
    return [
        *(f"sizeof({name}) == {x}" for name, x in _BYTES.get(header, {}).items()),
        *(f"{name} == {x}" for name, x in _CONSTANTS.get(header, {}).items()),
    ]
