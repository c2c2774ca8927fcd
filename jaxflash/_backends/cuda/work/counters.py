"""The counter from which persistent blocks claim work. Each function gives its address, or 0.

A small kernel that runs first anyway zeroes it, which saves a launch: classify.cuh, split_keys.cuh,
spare_slots.cuh or backward_prepare.cuh.
"""

from dataclasses import dataclass

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Op, Value, apply
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.work import tile_table

_FEW_SEQUENCES = 8  # whose spare slots cost less than finding them


@dataclass(frozen=True, kw_only=True)
class Config:
    kThreads: int = 1


@dataclass(frozen=True, kw_only=True)
class SkippingConfig:
    kThreads: int = 256
    kTileQueries: int


def zeroed(call: GpuCall, tiling: Tiling) -> Value:
    """By a launch of its own; see zero_counter.cuh."""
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


def skips_slots(call: GpuCall, tiling: Tiling) -> bool:
    """A table of a fixed size may end in many empty sequences."""
    is_many = call.spec.sequences > _FEW_SEQUENCES
    return is_many and tiling.template.is_persistent and not tile_table.is_needed(call, tiling)


def skipping(call: GpuCall, tiling: Tiling) -> Value:
    """For a kernel with kSkipsSlots."""
    counter = call.words(structs.words("SkippingCounter")).address
    config = SkippingConfig(kTileQueries=tiling.tile_queries)
    kernel = configs.helper_kernel("spare_slots", "SpareSlotsParams", config)
    call.launches.launch(kernel, 1, dict(counter=counter, problem=call.problem()))
    return counter


def for_query_tiles(
    call: GpuCall, tiling: Tiling, blocks: Value, items: Value, query_shift: int
) -> Value:
    """Zeroed in the cheapest way, for a kernel that does not split its keys."""
    if tiling.template.is_persistent and tile_table.is_needed(call, tiling):
        counter = call.words().address
        tile_table.classify(call, tiling, query_shift=query_shift, counter=counter)
        return counter
    if decoding.has_fixed_order(call.request, tiling):
        return 0
    if decoding.waves(call.request, tiling) > 1:
        return zeroed(call, tiling)
    return zeroed_if_read(call, tiling, blocks, items)
