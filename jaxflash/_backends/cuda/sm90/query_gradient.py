"""Hopper's kernel for dq alone. Its Config is the forward's `Pipeline`."""

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family, stages
from jaxflash._backends.cuda.sm90.stages import Stages
from jaxflash._backends.cuda.work import key_pass
from jaxflash._backends.protocol import names

_TEMPLATE = family.template("query_gradient", "QueryGradientParams")
_STAGES = [Stages(*x) for x in ((2, 3, 2), (1, 3, 2), (1, 2, 2), (1, 2, 1))]


def _plan(request: Request) -> tuple[Tiling, ...]:
    sizes, features = request.sizes, request.features
    if request.spec.has_fine_tiles:
        return (stages.fit(request, _TEMPLATE, 64, 64, _STAGES, is_backward=True, resident=2),)
    is_light = features.terms * sizes.head_dim <= 128 and features.count <= features.has_pattern
    return (
        stages.fit(request, _TEMPLATE, 128, 128 if is_light else 64, _STAGES, is_backward=True),
    )


KERNEL = Kernel(
    name="sm90/query_gradient",
    supports=key_pass.SUPPORTS | family.DTYPES | names("has_fine_tiles"),
    suits=family.suits,
    plan=_plan,
    launch=key_pass.launch_query_gradient,
)
