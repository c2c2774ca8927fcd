"""What the kernels of a backward share; see backward_scratch.cuh."""

import math
from dataclasses import dataclass

from jaxflash._backends.cuda.jit.structs import DIVIDED_WARPS
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import (
    Buffer,
    Expression,
    Int32,
    Params,
    address_or_null,
)
from jaxflash._backends.cuda.plan.plans import BackwardPlan
from jaxflash._values import ceil_div


@dataclass(frozen=True, kw_only=True)
class ScratchLayout:
    """The header asserts the three sizes."""

    kSlotRows: int
    kTermFloats: int
    kSumFloats: int
    kSlopeSums: int = 8
    kSumsDq: bool
    kTakesTurns: bool
    kItemRuns: int
    kAddsVectors: bool


@dataclass(frozen=True)
class Scratch:
    buffers: dict[str, Buffer | None]
    divided: Params
    layout: ScratchLayout
    query_slots: Expression  # of all examples and heads

    @classmethod
    def of(cls, call: GpuCall, plan: BackwardPlan) -> "Scratch":
        sizes, rows = call.sizes, plan.tiling.tile_q
        slots = call.request.slots(sizes.query_length, rows)
        layout = ScratchLayout(
            kSlotRows=rows,
            kTermFloats=6 * rows + 8 if call.tangents else 3 * rows + 4,
            kSumFloats=rows * 16 * ceil_div(sizes.head_dim, 16),
            kSumsDq=plan.sums_dq,
            kTakesTurns=plan.takes_turns,
            kItemRuns=plan.divided.runs,
            kAddsVectors=call.request.card.adds_vectors,
        )

        def per_slot(words: int, is_needed: bool) -> Buffer | None:
            return call.per_head(slots, words) if is_needed else None

        dq_sums = None
        if plan.sums_dq:
            dq_sums = call.once("dq_sums", lambda: call.per_head(slots, layout.kSumFloats))
            assert math.prod(dq_sums.shape[-2:]) >= slots * layout.kSumFloats
        buffers = dict(
            row_terms=per_slot(layout.kTermFloats, True),
            dq_sums=dq_sums,
            dq_turns=per_slot(2, plan.sums_dq and plan.takes_turns),  # one u64
            slope_sums=per_slot(layout.kSlopeSums, call.wanted.slopes),
            work_counter=call.words(),
        )
        query_slots = call.batch * call.heads(call.operands.query) * slots
        return cls(buffers, _divided(call, plan), layout, query_slots)

    def params(self) -> Params:
        addresses = {name: address_or_null(x) for name, x in self.buffers.items()}
        return {**addresses, "divided": self.divided}


def _divided(call: GpuCall, plan: BackwardPlan) -> Params:
    (items, runs, first, claimed_after), sizes, keys = plan.divided, call.sizes, plan.tiling.tile_kv
    # With few keys, each gradient is a whole panel of 64 channels.
    floats = items * runs * keys * max(sizes.head_dim + sizes.value_dim, 128)
    return dict(
        parts=call.words(floats).address if items else 0,
        arrivals=call.words(items * DIVIDED_WARPS).address if items else 0,
        items=Int32(items),
        first=Int32(first),
        claimed_after=Int32(claimed_after),
    )
