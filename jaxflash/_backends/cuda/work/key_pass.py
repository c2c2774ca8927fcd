"""The results and the launches of a backward that keeps a tile of keys while queries go by."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxflash._backends.cuda.jit import source
from jaxflash._backends.cuda.launch import arrays, configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Buffer, Int32, Params
from jaxflash._backends.cuda.plan import masking, scoring
from jaxflash._backends.cuda.plan.plans import BackwardPlan, Tiling
from jaxflash._backends.cuda.work import finish, prepare, query_pass, rank_keys, tile_table
from jaxflash._backends.cuda.work.scratch import Scratch, ScratchLayout
from jaxflash._backends.protocol import names
from jaxflash._spec import fused
from jaxflash._spec.operands import Gradients

# Those that ask nothing of the step that computes a tile.
BASICS = (
    masking.BAND
    | names("layout sinks reproducible num_splits returns_residual fused_kv_heads")
    | names("d_lse remainder gradient:scale returns_max_logit spare_multiprocessors")
)
SUPPORTS = (
    BASICS
    | scoring.SUPPORTS
    | names("has_partial_rows gradient:bias gradient:bias_axes gradient:slopes gradient:arrays")
)


@dataclass(frozen=True, kw_only=True)
class QueryGradient:
    """What a kernel that may write dq asks of a Config."""

    scratch: ScratchLayout
    QueryGradient: str
    kAppliesScale: bool
    kFindsSlopes: bool


@dataclass(frozen=True, kw_only=True)
class Config:
    dq: QueryGradient
    KeyGradient: str
    kKeepsPartsApart: bool
    kFindsDq: bool


class KeyPass(NamedTuple):
    """What it hands on to the kernels that find dq and the bias's gradient.

    The gradients of the slopes, and of keys and values whose parts are kept apart, are not summed.
    """

    gradients: Gradients
    left_scratch: Scratch | None  # None if it leaves them nothing to do
    has_dq: bool

    @property
    def scratch(self) -> Scratch:
        assert self.left_scratch
        return self.left_scratch

    def dq_config(self, call: GpuCall, finds_slopes: bool) -> QueryGradient:
        return QueryGradient(
            scratch=self.scratch.layout,
            QueryGradient=source.type_name(self.gradients.query.dtype),
            kAppliesScale=not call.wanted.scale,
            kFindsSlopes=finds_slopes,
        )

    def dq_params(self, call: GpuCall) -> Params:
        return dict(dq=call.tensor(self.gradients.query), scratch=self.scratch.params())


def begin(call: GpuCall, plan: BackwardPlan, shares_sums: bool) -> KeyPass:
    """Makes the results and the scratch, and launches the kernel that readies them."""
    scratch = Scratch.of(call, plan)
    gradients = token_gradients(call, shares_sums, plan.parts_apart)._replace(
        slopes=scratch.buffers["slope_sums"], arrays=arrays.zeroed_sums(call)
    )
    prepare.launch(call, plan, scratch, gradients.query)
    return KeyPass(gradients, scratch, plan.finds_dq)


def launch(call: GpuCall, plan: BackwardPlan) -> KeyPass:
    done = begin(call, plan, plan.shares_sums)
    launch_main(call, plan, done)
    if plan.sums_dq and not plan.takes_turns:
        dq = done.dq_config(call, finds_slopes=False)
        finish.launch(call, plan, dq, done.dq_params(call), done.scratch.query_slots)
    return done


def sum_type(sums: Buffer, is_shared: bool) -> str:
    """The C++ type of a result's elements. Several blocks add to a shared one."""
    return "SharedSum<kAddsVectors>" if is_shared else source.type_name(sums.dtype)


def launch_query_gradient(call: GpuCall, launches: tuple[Tiling, ...], done: KeyPass) -> None:
    config = done.dq_config(call, call.wanted.slopes)
    for tiling in launches:
        query_pass.launch(call, tiling, config, done.dq_params(call))


def token_gradients(call: GpuCall, shares_sums: bool = False, parts_apart: int = 1) -> Gradients:
    """The results dq, dk and dv. The last two may be float32 sums, or several parts of those."""
    (query, key, value, _), sizes = call.operands, call.sizes
    dq = call.tokens_like(query.whole, sizes.head_dim, np.float32 if call.wanted.scale else None)
    if call.spec.fused_kv_heads:
        dq, dk, dv = dq.split_heads(fused.head_counts(dq, call.spec))
        if not shares_sums and parts_apart == 1:
            return Gradients(dq, dk, dv)

    def of_keys(like: Buffer, channels: int) -> Buffer:
        if parts_apart > 1:
            shape = [*sizes.batch_shape, *like.shape[-3:-1], channels]
            shape[call.spec.layout.head_axis] *= parts_apart
            head_axis = call.spec.layout.head_axis if sizes.kv_heads > 1 else None
            return call.launches.result(tuple(shape), np.float32, head_axis)
        result = call.tokens_like(like, channels, np.float32 if shares_sums else None)
        if shares_sums:
            call.launches.zero(result)
        return result

    return Gradients(dq, of_keys(key, sizes.head_dim), of_keys(value, sizes.value_dim))


def params(call: GpuCall, plan: BackwardPlan, done: KeyPass) -> Params:
    gradients, scratch, tiling, wanted = done.gradients, done.scratch, plan.tiling, call.wanted
    return dict(
        **call.inputs(tiling),
        dq=call.tensor(gradients.query),
        dk=call.tensor(gradients.key),
        dv=call.tensor(gradients.value),
        scratch=scratch.params(),
        **arrays.sum_params(wanted.arrays, gradients.arrays),
        by_keys=tile_table.classify(call, tiling, by_keys=True),
        ranked=rank_keys.launch(call, plan) if plan.ranks_keys else 0,
        **{name: Int32(x) for name, x in plan.splits._asdict().items()},
        section=Int32(plan.section),
        problem=call.problem(),
    )


def launch_main(call: GpuCall, plan: BackwardPlan, done: KeyPass) -> None:
    gradients, tiling, wanted = done.gradients, plan.tiling, call.wanted
    config = Config(
        dq=done.dq_config(call, wanted.slopes and plan.finds_dq),
        KeyGradient=sum_type(gradients.key, plan.shares_sums),
        kKeepsPartsApart=plan.parts_apart > 1,
        kFindsDq=plan.finds_dq,
    )
    key_slots = call.slots(call.sizes.key_length, tiling.tile_kv)
    items = call.batch * call.heads(call.operands.key) * (plan.splits.parts * key_slots)
    kernel = configs.attention_kernel(call, tiling, config, wanted.arrays)
    call.launches.launch(kernel, call.grid(tiling, items), params(call, plan, done))
