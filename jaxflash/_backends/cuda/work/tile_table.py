"""Launches the pass that classifies a pattern's tiles; see tile_table.cuh."""

import math
from dataclasses import dataclass

import numpy as np

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import UNSET_SIDE, GpuCall
from jaxflash._backends.cuda.launch.launch_list import (
    Buffer,
    Int32,
    Params,
    Unset,
    Value,
    runs_of,
)
from jaxflash._backends.cuda.plan import masking
from jaxflash._backends.cuda.plan.masking import Masking
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._values import ceil_div

_TILE_BITS = np.dtype(f"c{structs.size('TileBits')}")  # JAX has it even without 64-bit types
_MOST_WORDS = 2**31 - 1
_WARPS = 8  # in a block, unless one word needs more


@dataclass(frozen=True, kw_only=True)
class Config:
    masking: Masking
    kThreads: int
    kWarpQueries: int
    kTileQ: int
    kTileKv: int
    kByKeys: bool


def is_needed(call: GpuCall, tiling: Tiling) -> bool:
    return call.features.has_pattern and tiling.template.has_table


def classify(
    call: GpuCall,
    tiling: Tiling,
    *,
    by_keys: bool = False,
    query_shift: int = 0,
    counter: Value = 0,
) -> Params | Unset:
    """Gives the table as a kernel's parameter. The launch also zeroes `counter`, an address."""
    if not is_needed(call, tiling):
        return UNSET_SIDE
    kind = tiling.tile_queries, tiling.tile_kv, by_keys, query_shift
    if counter or kind not in call.tile_tables:
        call.tile_tables[kind] = _fill(call, *kind, counter)
    return call.side(call.tile_tables[kind])


def _warp_queries(call: GpuCall, tile_q: int) -> int:
    """Ids come with summaries, and one entry of a layout answers for a whole block."""
    first, *others = call.spec.pattern
    if first.kind == "Blocks" and first.sizes[0] % 64 == 0 and not others:
        return 64
    return tile_q if call.features.has_only_segments else 16


def _fill(
    call: GpuCall, tile_q: int, tile_kv: int, by_keys: bool, query_shift: int, counter: Value
) -> Buffer:
    sides, sizes = call.operands.sides, call.sizes
    axes = (sizes.query_length, tile_q), (sizes.key_length, tile_kv)
    lines, (length, tile) = reversed(axes) if by_keys else axes
    read = [sides.sequences, *sides.patterns]
    for program in call.spec.mask_functions:
        read += [sides.arrays[node.number] for node in program.nodes if node.op == "read"]
        read += [sides.example_numbers] if program.uses("batch") else []
    is_shared = all(math.prod(x.shape[:-4]) == 1 for x in read)
    batch_shape = (1,) * len(sizes.batch_shape) if is_shared else sizes.batch_shape
    heads = sizes.heads if call.features.has_head_patterns else 1
    shape = *batch_shape, 1, heads, call.request.slots(*lines), ceil_div(length, 32 * tile)
    if math.prod(shape) > _MOST_WORDS:
        raise ValueError(
            f"`mask` or `segment_ids` makes {32 * math.prod(shape)} tiles over the examples and "
            f"heads that it varies with, but one call takes at most {32 * _MOST_WORDS}. Split the "
            "batch or the sequence."
        )
    table = call.launches.result(shape, _TILE_BITS, -3)
    run = _warp_queries(call, tile_q)
    warps = ceil_div(tile_q, run)
    teams = max(_WARPS // warps, 1)
    config = Config(
        masking=Masking.of(call.request.call),
        kThreads=32 * warps * teams,
        kWarpQueries=run,
        kTileQ=tile_q,
        kTileKv=tile_kv,
        kByKeys=by_keys,
    )
    definitions = masking.definitions(call.spec)
    kernel = configs.helper_kernel("classify", "ClassifyParams", config, definitions=definitions)
    words = table.size(*range(len(shape)))
    call.launches.launch(
        kernel,
        runs_of(teams, words),
        dict(
            table=call.side(table),
            work_counter=counter,
            query_shift=Int32(query_shift),
            words=Int32(words),
            problem=call.problem(),
        ),
    )
    return table
