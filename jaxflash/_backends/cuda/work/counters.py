"""The counter from which persistent blocks claim work; see zero_counter.cuh."""

from dataclasses import dataclass

from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Op, Value, apply
from jaxflash._backends.cuda.plan.plans import Tiling


@dataclass(frozen=True, kw_only=True)
class Config:
    kThreads: int = 1


def zeroed(call: GpuCall, tiling: Tiling) -> Value:
    """Its address."""
    if not tiling.template.is_persistent:
        return 0
    counter = call.words().address
    kernel = configs.helper_kernel("zero_counter", "CounterParams", Config())
    call.launches.launch(kernel, 1, dict(counter=counter))
    return counter


def zeroed_if_read(call: GpuCall, tiling: Tiling, blocks: Value, items: Value) -> Value:
    """Where the plan has a block for every item, which a smaller card lacks."""
    if not tiling.template.is_persistent:
        return 0
    counter = call.words()
    call.launches.zero(counter, apply(Op.LESS, blocks, items))
    return counter.address
