"""Launches a kernel that keeps a tile of queries while keys go by: a forward, or dq's own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.configs import Elements, Lengths
from jaxflash._backends.cuda.launch.launch_list import Int32, Params
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.work import counters, tile_table
from jaxflash._backends.cuda.work.pieces import Pieces
from jaxflash._masks import Blocks
from jaxflash._masks.kind import kinds_in


@dataclass(frozen=True, kw_only=True)
class Config:
    """What query_work.cuh asks of a Config."""

    of_pass: Any
    lengths: Lengths | None
    Cached: str  # the keys' and values' type in memory. Only a cache is not in the query's terms.
    ValueElement: str
    kPageSize: int
    kScalesTokens: bool
    kMaxMayLag: bool
    kFindsPeaks: bool
    kOnlyNormalises: bool  # as it has no sinks, and writes no statistics
    kSplitsKeys: bool
    kSkipsSlots: bool  # see spare_slots.cuh
    kTakesShare: bool
    kHasEqualParts: bool
    kStreamsKeys: bool  # as no other tile of queries reads them
    kHasEightRows: bool  # at most, in a call that splits its keys; see sm90/forward/group.cuh
    kKeepsRemainder: bool
    kClearsPadding: bool  # see QueryItem


def cached_type(call: GpuCall) -> str:
    dtype = call.operands.key.dtype
    if dtype == np.int8:
        return "Int8"
    if call.features.has_8_bit_keys:
        return "Float8" if call.request.card.converts_fp8 else "EmulatedFloat8"
    return "float" if dtype == np.float32 else "Element"


def _max_may_lag(call: GpuCall, finds_peaks: bool) -> bool:
    request, features = call.request, call.features
    # When it lags depends on the warp's other rows.
    if request.is_batch_invariant or features.is_exact:
        return False
    # The true maximum then takes two more registers, which the fullest tiles lack.
    is_full = request.widest > 192 and (features.count > 0 or request.settled_keys > 0)
    is_full |= request.widest <= 64 and bool(call.spec.mask_functions)
    return not (finds_peaks and is_full)


def _only_normalises(call: GpuCall) -> bool:
    has_sinks = call.request.call.operands.sides.sinks is not None
    return not (call.request.writes_stats or has_sinks or call.spec.keeps_remainder)


def _last_waves(call: GpuCall) -> int:
    """Of items that are sorted by length; see WorkOrder. Under a pattern, only the very first tiles
    are sure to be short. But the keys of many heads stay in L2 only if they are narrow, or if each
    tile reads few of them, and those next to the last tile's."""
    kinds = [*kinds_in(call.spec.pattern)]
    if any(kind._has_documents for kind in kinds):
        return 24
    if kinds and Blocks not in kinds:
        return 4
    if call.spec.sequences > 1:
        return 8
    widest = call.request.widest
    return 0 if call.request.is_even else 1 if widest > 192 else 2 if widest > 32 else 4


def config(
    call: GpuCall,
    of_pass: Any,
    tiling: Tiling,
    pieces: Pieces | None = None,
    skips_slots: bool = False,
) -> Config:
    # On Hopper, FP8 becomes float16 in a quarter of the instructions, and that suits probabilities.
    # A token's scale could take it out of that range.
    widens_values = call.features.has_8_bit_keys and not (
        call.features.has_fp8_query or call.features.has_token_scales or call.spec.value_dim
    )
    finds_peaks = call.spec.returns_max_logit and not (call.outcome or call.tangents)
    rows = call.sizes.query_length * tiling.packed_heads
    return Config(
        of_pass=of_pass,
        lengths=Lengths.of(call),
        Cached=cached_type(call),
        ValueElement="Float16" if widens_values else Elements.of(call).Element,
        kPageSize=call.spec.page_size,
        kScalesTokens=call.features.has_token_scales,
        kMaxMayLag=_max_may_lag(call, finds_peaks),
        kFindsPeaks=finds_peaks,
        kOnlyNormalises=pieces is None and _only_normalises(call),
        kSplitsKeys=pieces is not None,
        kSkipsSlots=skips_slots,
        kTakesShare=bool(pieces and pieces.splits.equal_shares),
        kHasEqualParts=bool(pieces and pieces.splits.has_equal_parts),
        kStreamsKeys=pieces is not None and decoding.fits(call.request, 64),
        kHasEightRows=pieces is not None and rows <= 8 and not call.request.is_batch_invariant,
        kKeepsRemainder=call.spec.keeps_remainder,
        kClearsPadding=tiling.clears_padding,
    )


def launch(
    call: GpuCall,
    tiling: Tiling,
    of_pass: Any,
    own_params: Params,
    query_shift: int = 0,
    pieces: Pieces | None = None,
) -> None:
    skips_slots = not pieces and counters.skips_slots(call, tiling)
    if pieces:
        blocks, counter = pieces.blocks, pieces.work_counter
    else:
        slots = call.request.slots(call.sizes.query_length, tiling.tile_queries)
        items = call.runs_of_examples(tiling) * call.packs(tiling) * slots
        blocks = call.grid(tiling, items)
        if skips_slots:
            counter = counters.skipping(call, tiling)
        else:
            counter = counters.for_query_tiles(call, tiling, blocks, items, query_shift)
    params: Params = dict(
        **call.inputs(tiling),
        **own_params,
        work_counter=counter,
        by_queries=tile_table.classify(call, tiling, query_shift=query_shift),
        query_shift=Int32(query_shift),
        last_waves=Int32(_last_waves(call)),
        problem=call.problem(),
    )
    own = config(call, of_pass, tiling, pieces, skips_slots)
    kernel = configs.attention_kernel(call, tiling, own)
    if own.kTakesShare:
        kernel = replace(kernel, waits_itself=True, has_one_run=call.has_one_run)
    call.launches.launch(kernel, blocks, params)
