"""The launches of the backward pass."""

from dataclasses import dataclass

import numpy as np

from jaxflash._cuda import launch_list, query_pass, tile_table
from jaxflash._cuda.launch_list import Buffer, Expression, Int32, Params
from jaxflash._cuda.params import Call, Config
from jaxflash._jit import source
from jaxflash._jit.source import Kernel
from jaxflash._operands import Gradients, Outcome, Wanted
from jaxflash._plan import SHARED_LIMIT, BackwardPlan
from jaxflash._values import ceil_div


@dataclass(frozen=True)
class Scratch:
    """What the kernels share; see backward_scratch.cuh."""

    buffers: dict[str, Buffer | None]
    config: Config
    query_slots: Expression  # of all examples and heads

    @classmethod
    def of(cls, call: Call, plan: BackwardPlan, wanted: Wanted) -> "Scratch":
        sizes = call.sizes
        slots = call.slots(sizes.query_length, plan.tile_q)
        config: Config = dict(
            **call.dims(),
            kSlotRows=plan.tile_q,
            kTermFloats=3 * plan.tile_q + 4,
            kSumFloats=plan.tile_q * 16 * ceil_div(sizes.head_dim, 16),
            kSlopeSums=8,
            kSumsDq=plan.sums_dq,
        )

        def per_slot(words: int | str, is_needed: bool) -> Buffer | None:
            return call.per_head(slots, int(words)) if is_needed else None

        buffers = dict(
            row_terms=per_slot(config["kTermFloats"], True),
            dq_sums=per_slot(config["kSumFloats"], plan.sums_dq),
            dq_turns=per_slot(1, plan.sums_dq),
            slope_sums=per_slot(config["kSlopeSums"], wanted.slopes),
            work_counter=call.counter(),
        )
        return cls(buffers, config, call.batch * call.heads(call.operands.query) * slots)

    def params(self) -> Params:
        return {name: x.address if x else 0 for name, x in self.buffers.items()}


def add_launches(
    call: Call, outcome: Outcome, plan: BackwardPlan, wanted: Wanted
) -> tuple[Gradients, Scratch]:
    """Gives the gradients, and the scratch for the bias gradient.

    Those of the slopes, and of keys and values whose parts are kept apart, remain to be summed.
    """
    query, key, value, _ = call.operands
    scratch = Scratch.of(call, plan, wanted)
    dq = call.tokens_like(query, np.float32 if wanted.scale else None)
    dk, dv = (_key_gradient(call, plan, x) for x in (key, value))
    _prepare(call, outcome, plan, wanted, scratch)
    gradients = Gradients(dq, dk, dv, slopes=scratch.buffers["slope_sums"])
    _main(call, outcome, plan, wanted, scratch, gradients)
    if plan.query_pass:
        config = scratch.config | _dq_config(dq, wanted) | dict(kFindsSlopes=wanted.slopes)
        params: Params = dict(dq=call.tensor(dq), scratch=scratch.params())
        query_pass.launch(call, plan.query_pass, "query_gradient", config, params, outcome.d_out)
    if plan.sums_dq:
        _finish(call, wanted, scratch, dq)
    return gradients, scratch


def _keeps_parts_apart(call: Call, plan: BackwardPlan) -> bool:
    """Taking turns instead would chain the parts' epilogues, which end together."""
    return plan.group_splits > 1 and call.variant.reproducible


def _key_gradient(call: Call, plan: BackwardPlan, like: Buffer) -> Buffer:
    if plan.group_splits == 1:
        return call.tokens_like(like)
    if _keeps_parts_apart(call, plan):
        shape, axis = [*call.sizes.batch_shape, *like.shape[-3:]], call.variant.head_axis
        shape[axis] *= plan.group_splits
        return call.launches.result(
            tuple(shape), np.float32, axis if like.shape[axis] > 1 else None
        )
    sums = call.tokens_like(like, np.float32)
    call.launches.zero(sums)
    return sums


def _dq_config(dq: Buffer, wanted: Wanted) -> Config:
    return dict(QueryGradient=source.type_name(dq.dtype), kAppliesScale=not wanted.scale)


def _prepare(
    call: Call, outcome: Outcome, plan: BackwardPlan, wanted: Wanted, scratch: Scratch
) -> None:
    kernel = Kernel(
        header="backward_prepare.cuh",
        function="backward_prepare",
        params_type="PrepareParams",
        dtype=call.dtype,
        threads=4 * plan.tile_q,
        shared_bytes=0,
        config=dict(**scratch.config, kFindsSlopes=wanted.slopes),
    )
    params: Params = dict(
        out=call.tensor(outcome.out),
        d_out=call.tensor(outcome.d_out),
        stats=outcome.stats.address,
        d_lse=outcome.d_lse.address if outcome.d_lse else 0,
        scratch=scratch.params(),
        problem=call.problem(),
    )
    call.launches.launch(kernel, scratch.query_slots, params)


def _main(
    call: Call,
    outcome: Outcome,
    plan: BackwardPlan,
    wanted: Wanted,
    scratch: Scratch,
    gradients: Gradients,
) -> None:
    orders_dq = call.variant.reproducible and plan.sums_dq
    shares_sums = plan.group_splits > 1 and not _keeps_parts_apart(call, plan)
    config: Config = dict(
        KeyGradient="SharedSum" if shares_sums else source.type_name(gradients.key.dtype),
        kWide=plan.wide,
        kTileQ=plan.tile_q,
        kTileKv=plan.tile_kv,
        kFindsDq=not plan.query_pass,
        kOutStages=plan.out_stages,
        kOrdersDq=orders_dq,
        kKeepsPartsApart=_keeps_parts_apart(call, plan),
        kFindsSlopes=wanted.slopes and not plan.query_pass,
    )
    if not (plan.sums_dq or plan.query_pass):
        config |= _dq_config(gradients.query, wanted)
    kernel = Kernel(
        header="sm90/backward.cuh",
        function="sm90::backward",
        params_type="BackwardParams",
        dtype=call.dtype,
        threads=384,
        shared_bytes=SHARED_LIMIT,
        config=scratch.config | call.scoring() | config,
    )
    tiles = plan.tile_q, plan.tile_kv
    key_slots = call.slots(call.sizes.key_length, plan.tile_kv)
    params: Params = dict(
        **call.operand_maps(*tiles, outcome.d_out),
        dq=call.tensor(gradients.query),
        dk=call.tensor(gradients.key),
        dv=call.tensor(gradients.value),
        scratch=scratch.params(),
        by_keys=tile_table.classify(call, *tiles, by_keys=True),
        group_splits=Int32(plan.group_splits),
        section=Int32(plan.section),
        problem=call.problem(),
    )
    items = call.batch * call.heads(call.operands.key) * (plan.group_splits * key_slots)
    call.launches.launch(kernel, launch_list.persistent_grid(items), params)


def _finish(call: Call, wanted: Wanted, scratch: Scratch, dq: Buffer) -> None:
    kernel = Kernel(
        header="backward_finish.cuh",
        function="backward_finish",
        params_type="FinishParams",
        dtype=call.dtype,
        threads=32 * ceil_div(call.sizes.head_dim, 16),
        shared_bytes=0,
        config=scratch.config | _dq_config(dq, wanted),
    )
    params: Params = dict(dq=call.tensor(dq), scratch=scratch.params(), problem=call.problem())
    call.launches.launch(kernel, scratch.query_slots, params)
