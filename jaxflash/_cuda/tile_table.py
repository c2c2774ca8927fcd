"""Launches the pass that classifies a pattern's tiles; see tile_table.cuh."""

import math

import numpy as np

from jaxflash._cuda.launch_list import Params, Unset
from jaxflash._cuda.params import UNSET_SIDE, Call
from jaxflash._jit.source import Kernel
from jaxflash._values import ceil_div


def classify(call: Call, tile_q: int, tile_kv: int, *, by_keys: bool = False) -> Params | Unset:
    """Gives the table as a kernel's parameter."""
    if not call.features.has_pattern:
        return UNSET_SIDE
    sides, sizes = call.operands.sides, call.sizes
    axes = (sizes.query_length, tile_q), (sizes.key_length, tile_kv)
    lines, (length, tile) = reversed(axes) if by_keys else axes
    is_shared = all(x.shape[0] == 1 for x in (sides.sequences, *sides.patterns))
    heads = max(x.shape[1] for x in sides.patterns)
    shape = 1 if is_shared else sizes.batch, heads, call.slots(*lines), ceil_div(length, 32 * tile)
    table = call.launches.result((*shape, 2), np.uint32)
    kernel = Kernel(
        header="classify.cuh",
        function="classify",
        params_type="ClassifyParams",
        dtype=call.dtype,
        threads=2 * tile_q,
        shared_bytes=0,
        config=dict(**call.pattern(), kTileQ=tile_q, kTileKv=tile_kv, kByKeys=by_keys),
    )
    words = math.prod(map(table.size, range(1, 4)), start=table.size(0))
    call.launches.launch(kernel, words, dict(table=call.side(table), problem=call.problem()))
    return call.side(table)
