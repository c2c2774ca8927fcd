"""Launches a backward's first kernel; see backward_prepare.cuh."""

from dataclasses import dataclass
from itertools import zip_longest

from jaxflash._backends.cuda.jit import source, structs
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.configs import Elements
from jaxflash._backends.cuda.launch.launch_list import Buffer, Params, Unset, address_or_null
from jaxflash._backends.cuda.plan.plans import BackwardPlan
from jaxflash._backends.cuda.work import tile_table
from jaxflash._backends.cuda.work.scratch import Scratch, ScratchLayout


@dataclass(frozen=True, kw_only=True)
class Turns:
    """For a backward that takes turns, it writes the dq of queries that no key tile meets."""

    QueryGradient: str
    kTileKv: int
    kHasPattern: bool


@dataclass(frozen=True, kw_only=True)
class Config:
    elements: Elements
    scratch: ScratchLayout
    turns: Turns | None
    kThreads: int
    kFindsSlopes: bool
    kReadsOutput: bool
    kReadsRemainder: bool
    kZeroesKeySums: bool


def launch(
    call: GpuCall, plan: BackwardPlan, scratch: Scratch, dq: Buffer, shared_sums: tuple[Buffer, ...]
) -> None:
    """It zeroes the `shared_sums` of dk and dv, if there are any."""
    assert call.outcome
    outcome, tiling = call.outcome, plan.tiling
    # Small blocks, so that many are resident: each spends most of its time waiting for one load.
    row_lanes = (2 if call.sizes.value_dim <= 64 else 4) if plan.reads_output else 1
    turns = Turns(
        QueryGradient=source.type_name(dq.dtype),
        kTileKv=tiling.tile_kv,
        kHasPattern=call.features.has_pattern,
    )
    config = Config(
        elements=Elements.of(call),
        scratch=scratch.layout,
        turns=turns if plan.takes_turns else None,
        kThreads=row_lanes * tiling.tile_q,
        kFindsSlopes=call.wanted.slopes,
        kReadsOutput=plan.reads_output,
        kReadsRemainder=outcome.remainder is not None,
        kZeroesKeySums=bool(shared_sums),
    )
    zeroed: Params = {
        name: dict(start=x.address, count=x.bytes // 16) if x else Unset(structs.size("Fours"))
        for name, x in zip_longest(("dk_sums", "dv_sums"), shared_sums)
    }
    params: Params = dict(
        out=call.tensor(outcome.out),
        remainder=call.tensor(outcome.remainder),
        d_out=call.tensor(outcome.d_out),
        stats=outcome.stats.address,
        d_lse=address_or_null(outcome.d_lse),
        dq=call.tensor(dq),
        **zeroed,
        scratch=scratch.params(),
        by_keys=tile_table.classify(call, tiling, by_keys=True),
        problem=call.problem(),
    )
    kernel = configs.helper_kernel("backward_prepare", "PrepareParams", config)
    call.launches.launch(kernel, scratch.query_slots, params)
