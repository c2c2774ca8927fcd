"""The launches of a backward that keeps a tile of keys while queries go by."""

from dataclasses import dataclass

from jaxflash._backends.cuda.launch import arrays, configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Int32, Params
from jaxflash._backends.cuda.plan import masking, scoring, splits
from jaxflash._backends.cuda.plan.plans import BackwardPlan, Tiling
from jaxflash._backends.cuda.work import finish, prepare, query_pass, rank_keys, tile_table
from jaxflash._backends.cuda.work.key_results import (
    KeyPass,
    QueryGradient,
    key_sums,
    sum_type,
    token_gradients,
)
from jaxflash._backends.cuda.work.scratch import Scratch
from jaxflash._backends.protocol import names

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
class Config:
    dq: QueryGradient
    KeyGradient: str
    kKeepsPartsApart: bool
    kFindsDq: bool


def begin(call: GpuCall, plan: BackwardPlan) -> KeyPass:
    """Makes the results and the scratch, and launches the kernel that readies them."""
    scratch = Scratch.of(call, plan)
    sums = call.once(("key_sums", plan.parts_apart, plan.shares_sums), lambda: key_sums(call, plan))
    gradients = call.once("results", lambda: token_gradients(call, bool(sums)))._replace(
        slopes=scratch.buffers["slope_sums"], arrays=arrays.zeroed_sums(call)
    )
    prepare.launch(call, plan, scratch, gradients.query, sums if plan.shares_sums else ())
    return KeyPass(gradients, scratch, plan.finds_dq, sums)


def launch(call: GpuCall, plan: BackwardPlan) -> KeyPass:
    done = begin(call, plan)
    launch_main(call, plan, done)
    return done


def launch_query_gradient(call: GpuCall, launches: tuple[Tiling, ...], done: KeyPass) -> None:
    config = done.dq_config(call, call.wanted.slopes)
    for tiling in launches:
        query_pass.launch(call, tiling, config, done.dq_params(call))


def params(call: GpuCall, plan: BackwardPlan, done: KeyPass) -> Params:
    gradients, scratch, tiling, wanted = done.gradients, done.scratch, plan.tiling, call.wanted
    dk, dv = map(call.tensor, done.key_targets)
    return dict(
        **call.inputs(tiling),
        dq=call.tensor(gradients.query),
        dk=dk,
        dv=dv,
        scratch=scratch.params(),
        **arrays.sum_params(wanted.arrays, gradients.arrays),
        by_keys=tile_table.classify(call, tiling, by_keys=True),
        ranked=rank_keys.launch(call, plan) if plan.ranks_keys else 0,
        **{name: Int32(x) for name, x in plan.splits._asdict().items()},
        section=Int32(plan.section),
        last_waves=Int32(splits.last_waves(call.request, plan)),
        problem=call.problem(),
    )


def launch_main(call: GpuCall, plan: BackwardPlan, done: KeyPass) -> None:
    tiling, wanted = plan.tiling, call.wanted
    config = Config(
        dq=done.dq_config(call, wanted.slopes and plan.finds_dq),
        KeyGradient=sum_type(done.key_targets[0], plan.shares_sums),
        kKeepsPartsApart=plan.parts_apart > 1,
        kFindsDq=plan.finds_dq,
    )
    key_slots = call.request.slots(call.sizes.key_length, tiling.tile_kv)
    items = call.batch * call.heads(call.operands.key) * (plan.splits.parts * key_slots)
    kernel = configs.attention_kernel(call, tiling, config, wanted.arrays)
    call.launches.launch(kernel, call.grid(tiling, items), params(call, plan, done))
    finish.launch(call, plan, done)
