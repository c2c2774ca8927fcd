"""Hopper's forward for `low_precision`, where the softmax would take longer than the products."""

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan.plans import ForwardPlan
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family, forward_fp8, forward_tiles
from jaxflash._backends.cuda.work import forward_pass
from jaxflash._backends.protocol import dtypes, names

_TEMPLATE = family.template("forward_low_precision", "ForwardParams")


def _suits(request: Request) -> bool:
    if not (request.spec.low_precision and family.suits(request)):
        return False
    return bool(forward_fp8.tiling(request, _TEMPLATE).config.kSumsByProduct)


def _plan(request: Request) -> ForwardPlan:
    return forward_tiles.plan(request, forward_fp8.tiling(request, _TEMPLATE))


KERNEL = Kernel(
    name="sm90/forward_low_precision",
    supports=forward_pass.SUPPORTS
    - names("soft_cap bias slopes dropout_rate seeds score_function returns_residual")
    | dtypes("float8_e4m3fn"),
    suits=_suits,
    plan=_plan,
    launch=forward_pass.launch,
)
