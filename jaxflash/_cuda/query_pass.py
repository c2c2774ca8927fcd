"""Launches the kernels that keep a tile of queries while keys go by: the forward, and dq's pass."""

from jaxflash._cuda import launch_list, tile_table
from jaxflash._cuda.launch_list import Buffer, Int32, Op, Params, apply
from jaxflash._cuda.params import Call, Config
from jaxflash._jit.source import Kernel
from jaxflash._plan import SHARED_LIMIT, QueryPlan


def launch(
    call: Call,
    plan: QueryPlan,
    name: str,
    config: Config,
    own_params: Params,
    d_out: Buffer | None = None,
) -> None:
    tiles = dict(
        kTileQ=plan.tile_q,
        kTileKv=plan.tile_kv,
        kQueryStages=plan.query_stages,
        kKeyStages=plan.key_stages,
        kValueStages=plan.value_stages,
    )
    kernel = Kernel(
        header=f"sm90/{name}.cuh",
        function=f"sm90::{name}",
        params_type=name.title().replace("_", "") + "Params",
        dtype=call.dtype,
        threads=128 + 2 * plan.tile_q,
        shared_bytes=SHARED_LIMIT,
        config=call.dims() | call.scoring() | tiles | config,
    )
    slots = call.slots(call.sizes.query_length, plan.tile_q)
    items = call.batch * call.heads(call.operands.query) * slots
    blocks, work_counter = launch_list.persistent_grid(items), call.counter()
    call.launches.zero(work_counter, condition=apply(Op.LESS, blocks, items))
    params: Params = dict(
        **call.operand_maps(plan.tile_q, plan.tile_kv, d_out),
        **own_params,
        work_counter=work_counter.address,
        by_queries=tile_table.classify(call, plan.tile_q, plan.tile_kv),
        query_shift=Int32(plan.query_shift),
        problem=call.problem(),
    )
    call.launches.launch(kernel, blocks, params)


def add_forward(call: Call, plan: QueryPlan) -> tuple[Buffer, Buffer]:
    """Gives out and stats."""
    out = call.tokens_like(call.operands.query, channels=call.sizes.value_dim)
    stats = call.per_head(call.sizes.query_length, 2)
    launch(call, plan, "forward", {}, dict(out=call.tensor(out), stats=stats.address))
    return out, stats
