"""Launches the kernel that lists a backward's items from the longest; see rank_keys.cuh."""

from dataclasses import dataclass

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Expression, Int32, Params
from jaxflash._backends.cuda.plan.plans import BackwardPlan
from jaxflash._backends.cuda.work import tile_table


@dataclass(frozen=True, kw_only=True)
class Config:
    kThreads: int = structs.MOST_RANKED
    kTileQ: int
    kTileKv: int
    kHasPattern: bool


def launch(call: GpuCall, plan: BackwardPlan) -> Expression:
    """Gives the list's address. The kernel before it must not be the tile table's."""
    tiling = plan.tiling
    slots = min(call.request.slots(call.sizes.key_length, tiling.tile_kv), structs.MOST_RANKED)
    ranked = call.per_head(slots, structs.words("WorkItem") * plan.splits.query_splits).address
    config = Config(
        kTileQ=tiling.tile_q,
        kTileKv=tiling.tile_kv,
        kHasPattern=call.features.has_pattern,
    )
    params: Params = dict(
        ranked=ranked,
        by_keys=tile_table.classify(call, tiling, by_keys=True),
        parts=Int32(call.heads(call.operands.key) * plan.splits.parts),
        problem=call.problem(),
    )
    kernel = configs.helper_kernel("rank_keys", "RankKeysParams", config, waits_itself=True)
    call.launches.launch(kernel, 1, params)
    return ranked
