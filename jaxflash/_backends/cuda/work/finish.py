"""Launches the kernel that turns a backward's sums into gradients; see backward_finish.cuh."""

from dataclasses import dataclass

from jaxflash._backends.cuda.jit import source
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import UNSET_TENSOR, GpuCall
from jaxflash._backends.cuda.launch.configs import Elements
from jaxflash._backends.cuda.launch.launch_list import Int32, Op, Params, Value, apply, runs_of
from jaxflash._backends.cuda.plan.plans import BackwardPlan
from jaxflash._backends.cuda.work.key_results import KeyPass, QueryGradient
from jaxflash._values import ceil_div

_MOST_AT_ONCE, _MOST_LANES = 4, 16


@dataclass(frozen=True, kw_only=True)
class Config:
    elements: Elements
    dq: QueryGradient
    KeyGradient: str
    kThreads: int
    kSumsByChannel: bool
    kPartsAtOnce: int  # that a thread loads, or 0 if dk and dv are finished already
    kPartLanes: int


def launch(call: GpuCall, plan: BackwardPlan, done: KeyPass) -> None:
    """If there are any sums."""
    sizes, key, parts = call.sizes, call.operands.key, plan.parts_apart
    finishes_dq = plan.sums_dq and not plan.takes_turns
    if not (finishes_dq or done.key_sums):
        return
    rows = sizes.head_dim if plan.sums_by_channel else plan.tiling.tile_q
    config = Config(
        elements=Elements.of(call),
        dq=done.dq_config(call, finds_slopes=False),
        KeyGradient=source.type_name(done.gradients.key.dtype),
        kThreads=32 * ceil_div(rows, 16) if finishes_dq else 256,
        kSumsByChannel=plan.sums_by_channel,
        kPartsAtOnce=min(parts, _MOST_AT_ONCE) if done.key_sums else 0,
        kPartLanes=_MOST_LANES if parts > _MOST_LANES else 1,
    )
    query_blocks: Value = done.scratch.query_slots if finishes_dq else 0
    key_blocks: Value = 0
    of_keys: Params = dict.fromkeys(("dk", "dv", "dk_sums", "dv_sums"), UNSET_TENSOR)
    if done.key_sums:
        buffers = done.gradients.key, done.gradients.value, *done.key_sums
        of_keys = dict(zip(of_keys, map(call.tensor, buffers), strict=True))
        row_threads = (sizes.head_dim + sizes.value_dim) // 4 * config.kPartLanes
        threads = call.batch * call.heads(key) * call.rows(key) * row_threads
        key_blocks = runs_of(config.kThreads, threads)
    params: Params = dict(
        **done.dq_params(call),
        **of_keys,
        parts=Int32(parts),
        query_blocks=Int32(query_blocks),
        problem=call.problem(),
    )
    kernel = configs.helper_kernel("backward_finish", "FinishParams", config)
    call.launches.launch(kernel, apply(Op.ADD, query_blocks, key_blocks), params)
