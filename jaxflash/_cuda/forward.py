"""The launches of the forward pass."""

from jaxflash._cuda import launch_list, tile_table
from jaxflash._cuda.launch_list import Buffer, Int32, Op, Params, apply
from jaxflash._cuda.params import Call
from jaxflash._jit.source import Kernel
from jaxflash._plan import SHARED_LIMIT, ForwardPlan


def add_launches(call: Call, plan: ForwardPlan) -> tuple[Buffer, Buffer]:
    """Gives out and stats."""
    launches, query, sizes = call.launches, call.operands.query, call.sizes
    out = call.tokens_like(query, channels=sizes.value_dim)
    stats = call.per_head(sizes.query_length, 2)
    work_counter = call.counter()
    tiles = dict(kTileQ=plan.tile_q, kTileKv=plan.tile_kv, kQueryStages=plan.query_stages)
    kernel = Kernel(
        header="sm90/forward.cuh",
        function="sm90::forward",
        params_type="ForwardParams",
        dtype=call.dtype,
        threads=128 + 2 * plan.tile_q,
        shared_bytes=SHARED_LIMIT,
        config=call.dims() | call.scoring() | tiles,
    )
    items = call.batch * call.heads(query) * call.slots(sizes.query_length, plan.tile_q)
    blocks = launch_list.persistent_grid(items)
    launches.zero(work_counter, condition=apply(Op.LESS, blocks, items))
    params: Params = dict(
        **call.operand_maps(plan.tile_q, plan.tile_kv),
        out=call.tensor(out),
        stats=stats.address,
        work_counter=work_counter.address,
        by_queries=tile_table.classify(call, plan.tile_q, plan.tile_kv),
        query_shift=Int32(plan.query_shift),
        problem=call.problem(),
    )
    launches.launch(kernel, blocks, params)
    return out, stats
