"""Hopper's tangent of the forward, which can also take the forward's place."""

from dataclasses import dataclass, replace

from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.launch.launch_list import Params
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import tangents
from jaxflash._backends.cuda.work import query_pass
from jaxflash._backends.protocol import dtypes, names
from jaxflash._spec.operands import Results


@dataclass(frozen=True, kw_only=True)
class Config:
    kIsForward: bool


def _plan(request: Request) -> Tiling:
    sums = 1 + tangents.Moves.of(request).kMovesScores
    return tangents.query_tiling(
        request, "tangent", "TangentParams", sums * request.sizes.value_dim
    )


def _allocate(call: GpuCall) -> Results:
    out = call.tokens_like(call.operands.query, call.sizes.value_dim)
    return Results(out, call.per_head(call.sizes.query_length, 2))


def _launch(call: GpuCall, tiling: Tiling) -> Results | tuple[Results, Results]:
    own = Results(None, call.outcome.stats) if call.outcome else _allocate(call)
    moved = _allocate(call)
    params: Params = dict(
        stats=own.stats.address,
        sink_tangents=call.side_or_null(call.tangents[0].sides.sinks),
        out=call.tensor(own.out),
        out_tangent=call.tensor(moved.out),
        stats_tangent=moved.stats.address,
    )
    query_pass.launch(call, tiling, Config(kIsForward=not call.outcome), params)
    return moved if call.outcome else (own, moved)


KERNEL = Kernel(
    name="sm90/tangent",
    supports=tangents.SUPPORTS | {"has_partial_rows"},
    suits=tangents.suits,
    plan=_plan,
    launch=_launch,
)
# Until a row ends, any key may seem to have all the weight. Its tangent might then overflow: in
# float16, or where it follows a bias that masks. With `reproducible`, the output keeps its bits.
_LEFT_APART = dtypes("float16") | names("tangent:bias reproducible returns_max_logit")
WITH_FORWARD = replace(KERNEL, supports=tangents.SUPPORTS - _LEFT_APART)
