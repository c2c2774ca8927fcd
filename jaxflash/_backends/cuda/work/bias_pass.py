"""The launch that finds the bias gradient; see bias_work.cuh."""

from dataclasses import dataclass

import numpy as np

from jaxflash._backends.cuda.jit import source
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Buffer, Int32, Params
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._backends.cuda.plan.splits import bias_splits
from jaxflash._backends.cuda.work import counters, tile_table
from jaxflash._backends.cuda.work.key_results import KeyPass
from jaxflash._backends.cuda.work.scratch import ScratchLayout
from jaxflash._values import ceil_div


@dataclass(frozen=True, kw_only=True)
class Config:
    scratch: ScratchLayout
    Sum: str


def launch(call: GpuCall, tiling: Tiling, done: KeyPass) -> Buffer:
    """Gives sums for the gradient, perhaps with several parts for each of its heads.

    An axis along which the bias does not vary is one tile long, and remains to be summed.
    """
    shape = call.wanted.bias_shape(call.sizes.batch_shape, call.request.call.operands.sides.bias)
    sizes, kind, splits = call.sizes, call.features.bias, bias_splits(call.request, tiling, shape)
    rows = tiling.tile_q if kind is Bias.KEYS else sizes.query_length
    cols = tiling.tile_kv if kind is Bias.QUERIES else 8 * ceil_div(sizes.key_length, 8)
    *entries, heads = shape[:-2]
    sums = call.launches.result(
        (*entries, heads * splits, rows, cols),
        call.operands.sides.bias.dtype if kind is Bias.MATRIX and splits == 1 else np.float32,
        head_axis=-3 if heads > 1 else None,
    )
    params: Params = dict(
        **call.inputs(tiling),
        sums=call.side(sums),
        scratch=done.scratch.params(),
        work_counter=counters.zeroed(call, tiling),
        by_queries=tile_table.classify(call, tiling),
        splits=Int32(splits),
        problem=call.problem(),
    )
    config = Config(scratch=done.scratch.layout, Sum=source.type_name(sums.dtype))
    tiles = ceil_div(rows, tiling.tile_q) * ceil_div(cols, tiling.tile_kv)
    blocks = call.grid(tiling, call.entries(sums) * sums.size(-3) * tiles)
    call.launches.launch(configs.attention_kernel(call, tiling, config), blocks, params)
    return sums
