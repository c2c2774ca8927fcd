"""Hopper's backward where one tile holds every key; see backward/few_keys.cuh."""

from dataclasses import replace

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import splits
from jaxflash._backends.cuda.plan.plans import BackwardPlan, QuerySplits
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import backward, family
from jaxflash._backends.cuda.work import key_pass
from jaxflash._backends.protocol import dtypes
from jaxflash._values import ceil_div


def _suits(request: Request) -> bool:
    """As few as it has shared memory for."""
    return family.suits(request) and request.widest <= 64 and request.sizes.key_length <= 112


def _plan(request: Request) -> BackwardPlan:
    tile_kv = max(16 * ceil_div(request.sizes.key_length, 16), 64)
    tiling = backward.tiling(128, tile_kv, backward.Config(Step="sm90::FewKeysStep"))
    plan = replace(backward.divide_work(request, tiling, finds_dq=True), reads_output=False)
    divided = splits.divided_rest(request, tiling)
    return replace(plan, splits=QuerySplits(1, 1), divided=divided) if divided.items else plan


KERNEL = Kernel(
    name="sm90/backward_few_keys",
    supports=key_pass.BASICS | dtypes("bfloat16", "float16"),
    suits=_suits,
    plan=_plan,
    launch=key_pass.launch,
    sees_whole_rows=True,
)
