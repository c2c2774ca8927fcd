"""Launches the kernels that keep a tile of queries while keys go by: the forward, and dq's pass."""

from jaxflash._cuda import kernels, tile_table
from jaxflash._cuda.kernels import Config
from jaxflash._cuda.launch_list import Buffer, Int32, Op, Params, apply
from jaxflash._cuda.params import Call, grid
from jaxflash._plan.plans import ForwardPlan, Tiling


def launch(
    call: Call,
    name: str,
    tiling: Tiling,
    config: Config,
    own_params: Params,
    d_out: Buffer | None = None,
    query_shift: int = 0,
) -> None:
    slots = call.slots(call.sizes.query_length, tiling.tile_q)
    items = call.batch * call.heads(call.operands.query) * slots
    blocks = grid(tiling, items)
    params: Params = dict(
        **call.inputs(tiling, d_out),
        **own_params,
        work_counter=call.zeroed_counter(tiling, condition=apply(Op.LESS, blocks, items)),
        by_queries=tile_table.classify(call, tiling),
        query_shift=Int32(query_shift),
        problem=call.problem(),
    )
    call.launches.launch(kernels.of_family(call, name, tiling, config), blocks, params)


def add_forward(call: Call, plan: ForwardPlan) -> tuple[Buffer, Buffer]:
    """Gives out and stats."""
    out = call.tokens_like(call.operands.query, call.sizes.value_dim)
    stats = call.per_head(call.sizes.query_length, 2)
    params: Params = dict(out=call.tensor(out), stats=stats.address)
    for tiling in plan.launches:
        launch(call, "forward", tiling, {}, params, query_shift=plan.query_shift)
    return out, stats
