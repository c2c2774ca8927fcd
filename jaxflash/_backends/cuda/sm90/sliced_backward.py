"""Hopper's backward for wide heads: sliced_gradients.cuh, and then its namesake."""

from dataclasses import dataclass

from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.launch.launch_list import Params, Unset
from jaxflash._backends.cuda.plan.plans import BackwardPlan, QuerySplits
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family, sliced
from jaxflash._backends.cuda.sm90.sliced import ROWS, Panels
from jaxflash._backends.cuda.work import finish, key_pass, key_results, query_pass, tile_table
from jaxflash._backends.cuda.work.key_results import KeyPass, QueryGradient


@dataclass(frozen=True, kw_only=True)
class Config:
    dq: QueryGradient
    KeyGradient: str
    kSharesKeySums: bool
    kKeepsPartsApart: bool = False


def _plan(request: Request) -> Panels:
    group = request.sizes.heads // request.sizes.kv_heads
    plan = sliced.panels(request, ROWS, 2 * sliced.plane_bytes(request, ROWS), group)
    # Parts would add to a slope's gradient in no fixed order.
    is_ordered = request.spec.reproducible and request.call.wanted.slopes
    return plan._replace(key_parts=1) if is_ordered else plan


def _launch(call: GpuCall, panels: Panels) -> KeyPass:
    tilings = [sliced.tiling(x, "SlicedBackwardParams", panels) for x in ("gradients", "backward")]
    shares_sums = not panels.has_whole_groups
    plan = BackwardPlan(
        tilings[0],
        QuerySplits(1, 1),
        section=1,
        finds_dq=True,
        sums_dq=False,
        has_panels=shares_sums,
    )
    done = key_pass.begin(call, plan)
    config = Config(
        dq=done.dq_config(call, call.wanted.slopes),
        KeyGradient=key_results.sum_type(done.key_targets[0], shares_sums),
        kSharesKeySums=shares_sums,
    )
    params = key_pass.params(call, plan, done)
    last: Params = dict(alignment=Unset(0, 64), by_queries=tile_table.classify(call, tilings[0]))
    sliced.launch(call, panels, tilings, query_pass.config(call, config, tilings[0]), params, last)
    finish.launch(call, plan, done)
    return done


KERNEL = Kernel(
    name="sm90/sliced_backward",
    supports=key_pass.SUPPORTS | family.DTYPES,
    suits=sliced.suits,
    plan=_plan,
    launch=_launch,
)
