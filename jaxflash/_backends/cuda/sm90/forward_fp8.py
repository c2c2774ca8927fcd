"""Hopper's forward in FP8 products."""

from dataclasses import dataclass, replace

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan.plans import ForwardPlan, Template, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family, forward_tiles, stages
from jaxflash._backends.cuda.sm90.forward_tiles import suits_three_groups
from jaxflash._backends.cuda.sm90.stages import Pipeline, Stages
from jaxflash._backends.cuda.work import forward_pass
from jaxflash._backends.protocol import dtypes, names

_TEMPLATE = family.template("forward_fp8", "ForwardParams")
_STAGES = [Stages(query=q, key=k, value=2, value_arrivals=2) for q, k in ((2, 4), (2, 2), (1, 2))]


@dataclass(frozen=True, kw_only=True)
class Config:
    pipeline: Pipeline
    kRunChannels: int  # of the output, that one product takes


def _tiles(request: Request) -> tuple[int, int]:
    """Keys come in powers of two, which line up with pages."""
    count, tile_q = request.features.count, forward_tiles.cache_queries(request)
    is_light = request.widest <= 128 and count == 0 and request.spec.page_size % 8 == 0
    if is_light and tile_q == 128 and suits_three_groups(request):
        return 192, 128
    return tile_q, 128 if count <= (2 if request.sizes.value_dim <= 128 else 0) else 64


def _run_channels(channels: int) -> int:
    """Two runs are in flight, and together take no more registers than the scores."""
    return channels if channels <= 128 else max(n for n in range(8, 65, 8) if channels % n == 0)


def tiling(request: Request, template: Template) -> Tiling:
    """Its config is a `Pipeline`."""
    return stages.fit(request, template, *_tiles(request), _STAGES)


def _plan(request: Request) -> ForwardPlan:
    fitted = tiling(request, _TEMPLATE)
    config = Config(pipeline=fitted.config, kRunChannels=_run_channels(request.sizes.value_dim))
    return forward_tiles.plan(request, replace(fitted, config=config))


KERNEL = Kernel(
    name="sm90/forward_fp8",
    supports=forward_pass.SUPPORTS - names("key:int8 token_scales")
    | forward_pass.PEAKS
    | dtypes("float8_e4m3fn"),
    suits=family.suits,
    plan=_plan,
    launch=forward_pass.launch,
)
