"""The launch that finds the bias gradient; see sm90/bias_gradient.cuh."""

import numpy as np

from jaxflash._cuda import launch_list, tile_table
from jaxflash._cuda.backward import Scratch
from jaxflash._cuda.launch_list import Buffer, Int32, Params
from jaxflash._cuda.params import Call, Config
from jaxflash._jit import source
from jaxflash._jit.source import Kernel
from jaxflash._plan import SHARED_LIMIT, Bias, BiasGradientPlan
from jaxflash._values import ceil_div


def add_launches(
    call: Call,
    plan: BiasGradientPlan,
    shape: tuple[int, ...],
    d_out: Buffer,
    scratch: Scratch,
) -> Buffer:
    """Gives sums for a gradient of this shape, with `splits` of them for each of its heads.

    An axis along which the bias does not vary is one tile long, and remains to be summed.
    """
    launches, sizes, bias = call.launches, call.sizes, call.operands.sides.bias
    rows = plan.tile_q if call.features.bias is Bias.KEYS else sizes.query_length
    cols = plan.tile_kv if call.features.bias is Bias.QUERIES else 8 * ceil_div(sizes.key_length, 8)
    is_final = call.features.bias is Bias.MATRIX and plan.splits == 1
    *entries, heads = shape[:-2]
    sums = launches.result(
        (*entries, heads * plan.splits, rows, cols),
        bias.dtype if is_final else np.float32,
        head_axis=-3 if heads > 1 else None,
    )
    work_counter = call.counter()
    launches.zero(work_counter)
    config: Config = dict(
        Sum=source.type_name(sums.dtype),
        kTileQ=plan.tile_q,
        kTileKv=plan.tile_kv,
        kStages=plan.stages,
    )
    kernel = Kernel(
        header="sm90/bias_gradient.cuh",
        function="sm90::bias_gradient",
        params_type="BiasGradientParams",
        dtype=call.dtype,
        threads=384,
        shared_bytes=SHARED_LIMIT,
        config=scratch.config | call.scoring() | config,
    )
    params: Params = dict(
        **call.operand_maps(plan.tile_q, plan.tile_kv, d_out),
        sums=call.side(sums),
        scratch=scratch.params(),
        work_counter=work_counter.address,
        by_queries=tile_table.classify(call, plan.tile_q, plan.tile_kv),
        splits=Int32(plan.splits),
        problem=call.problem(),
    )
    tiles = ceil_div(rows, plan.tile_q) * ceil_div(cols, plan.tile_kv)
    launches.launch(
        kernel, launch_list.persistent_grid(call.entries(sums) * sums.size(-3) * tiles), params
    )
    return sums
