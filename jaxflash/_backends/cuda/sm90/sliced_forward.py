"""Hopper's forward for wide heads: sliced_probs.cuh, and then its namesake."""

from dataclasses import dataclass

from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.launch.launch_list import Int32, Params
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family, sliced
from jaxflash._backends.cuda.sm90.sliced import DEPTH, ROWS, Panels
from jaxflash._backends.cuda.work import forward_pass, query_pass, tile_table
from jaxflash._backends.cuda.work.pieces import NO_SPLIT
from jaxflash._spec.operands import Results
from jaxflash._values import ceil_div

_STATS_BYTES = 16  # of a row; see TileStats


@dataclass(frozen=True, kw_only=True)
class Config:
    kSettlesEvery: int
    kJoinedChannels: int = 0  # see forward/weight_sums.cuh


def _tile_keys(request: Request) -> int:
    """As many as the registers hold, or as a short row needs."""
    features, length = request.features, request.sizes.key_length
    most = 256 if features.count + features.terms <= 2 else 128
    fitted = DEPTH * ceil_div(length, DEPTH * ceil_div(length, most))
    return most if fitted == 192 and features.has_pattern else fitted


def _plan(request: Request) -> Panels:
    tile = _tile_keys(request)
    return sliced.panels(request, tile, sliced.plane_bytes(request, tile) + ROWS * _STATS_BYTES, 1)


def _slice_channels(request: Request, plan: Panels) -> int:
    items = plan.heads * plan.slots * ceil_div(request.sizes.value_dim, 256)
    blocks = request.card.multiprocessors - request.spec.spare_multiprocessors
    return 128 if 2 * items <= blocks * request.partition.devices else 256


def _launch(call: GpuCall, plan: Panels) -> Results:
    results, channels = forward_pass.allocate(call), _slice_channels(call.request, plan)
    tilings = [
        sliced.tiling(x, "SlicedForwardParams", plan, channels) for x in ("probs", "forward")
    ]
    params: Params = dict(
        **call.inputs(tilings[0]),
        **forward_pass.cache_params(call),
        **forward_pass.result_params(call, results),
        split=NO_SPLIT,
        work_counter=0,
        by_queries=tile_table.classify(call, tilings[0]),
        query_shift=Int32(0),
        last_waves=Int32(0),
        problem=call.problem(),
    )
    config = Config(kSettlesEvery=call.request.settled_keys // plan.tile_kv)
    sliced.launch(call, plan, tilings, query_pass.config(call, config, tilings[0]), params, {})
    return results


KERNEL = Kernel(
    name="sm90/sliced_forward",
    supports=(forward_pass.SUPPORTS | forward_pass.PEAKS | family.DTYPES) - forward_pass.CACHES,
    # Fewer rows are bound by memory, and gain from tiles that pack heads.
    suits=lambda request: sliced.suits(request) and not decoding.fits(request, 64),
    plan=_plan,
    launch=_launch,
)
