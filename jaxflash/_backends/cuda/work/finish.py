"""Launches the kernel that turns a backward's sums into dq; see backward_finish.cuh."""

from dataclasses import dataclass
from typing import Any

from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.configs import Elements
from jaxflash._backends.cuda.launch.launch_list import Params, Value
from jaxflash._backends.cuda.plan.plans import BackwardPlan
from jaxflash._values import ceil_div


@dataclass(frozen=True, kw_only=True)
class Config:
    elements: Elements
    dq: Any
    kThreads: int
    kSumsByChannel: bool


def launch(call: GpuCall, plan: BackwardPlan, dq: Any, params: Params, slots: Value) -> None:
    rows = call.sizes.head_dim if plan.sums_by_channel else plan.tiling.tile_q
    config = Config(
        elements=Elements.of(call),
        dq=dq,
        kThreads=32 * ceil_div(rows, 16),
        kSumsByChannel=plan.sums_by_channel,
    )
    kernel = configs.helper_kernel("backward_finish", "FinishParams", config)
    call.launches.launch(kernel, slots, {**params, "problem": call.problem()})
