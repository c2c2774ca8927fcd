"""Hopper's forward in 16-bit products, for prefill and decoding.

The output has the same bits with and without a remainder, so neither tiles nor kHopes depend on it.
"""

from dataclasses import dataclass, replace

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.plans import ForwardPlan, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family, forward_tiles, stages
from jaxflash._backends.cuda.sm90.forward_tiles import padded, suits_three_groups
from jaxflash._backends.cuda.sm90.stages import Pipeline, Stages
from jaxflash._backends.cuda.work import forward_pass
from jaxflash._backends.protocol import names
from jaxflash._values import ceil_div

_TEMPLATE = family.template("forward", "ForwardParams")
_WIDEST_LATENT = 896  # of which 64 queries and the stages of 16 keys fill shared memory
_MANY_ITEMS = 512
_LEAST_HOPEFUL_STEPS = 32  # for each block, or fetching their longer code costs more than they save
_SHORT_BAND = 4096  # keys, up to which tiles that follow a diagonal closely beat larger ones


@dataclass(frozen=True, kw_only=True)
class Config:
    pipeline: Pipeline
    kTrimsFirstTile: bool  # see forward/group.cuh
    kRunsOn: bool
    kHopes: bool  # see forward/hopeful_steps.cuh
    kHoldsSettled: bool  # see fine_output.cuh


def _pairs(request: Request) -> bool:
    """One block's instructions bound many short items, where memory bounds long ones."""
    spec, sizes = request.spec, request.sizes
    is_many = sizes.batch * sizes.kv_heads >= _MANY_ITEMS and decoding.fits(request, 64)
    is_listed = spec.page_size > 0 and spec.num_splits == 1 and is_many
    is_brief = is_many and decoding.is_brief(request) and spec.num_splits <= 1
    return spec.has_fine_tiles or ((is_listed or is_brief) and family.may_pair(request))


def _suits(request: Request) -> bool:
    spec, features, width = request.spec, request.features, request.sizes.value_dim
    if spec.has_fine_tiles and not family.may_pair(request):
        return False
    if spec.value_dim and spec.keeps_remainder:
        return False
    if features.terms > 1:  # only the portable kernels split a cache into terms themselves
        return family.suits(request) and not (spec.page_size or features.has_8_bit_keys)
    is_latent = spec.value_dim > 0 and width <= 256 and request.widest <= _WIDEST_LATENT
    return family.suits(request) or (is_latent and request.card.runs_hopper_kernels)


def _keys_of_three_groups(request: Request) -> int:
    if request.widest <= 64:
        return 128
    if request.widest > 80:
        return 96
    return family.cheapest_tile(request.sizes.key_length, (96, 112))


def _tiles(request: Request) -> tuple[int, int]:
    """The largest that the registers hold."""
    sizes, features, widest = request.sizes, request.features, request.widest
    if features.terms > 1:
        return 128, 128 if widest <= 64 and features.count <= 1 else 64
    # Other patterns have edges or blocks that a third group would cross.
    has_no_blocks = features.count == 1 and (
        request.spec.mask_functions or features.has_only_segments
    )
    is_plain = features.count == 0 or (has_no_blocks and widest <= 64)
    if widest <= 96 and is_plain and suits_three_groups(request):
        return 192, _keys_of_three_groups(request)
    if widest <= 64 and features.count == features.has_dropout == 1:
        return 192, 64
    # Two groups would wait on their own instructions, which four groups hide.
    is_light = features.count == 0 or (features.count == 1 and features.bias_bytes == 2)
    is_filled = padded(request, 256) == padded(request, 128) and not request.spec.is_banded
    if widest <= 64 and is_light and is_filled:
        return 256, 64
    if sizes.value_dim <= 128 and sizes.head_dim <= 192 and features.count <= 3:
        return 128, 128
    if features.needs_round_tiles or features.count > 3:
        return 128, 64
    is_short_band = request.spec.is_banded and sizes.key_length <= _SHORT_BAND
    if widest <= 192:
        return 128, 96 if is_short_band and widest > 160 else 112
    return 128, 64 if features.drops_in_block or is_short_band else 80


def _fitted_keys(request: Request, tile_kv: int) -> int:
    """A few tiles shrink to what a short row needs."""
    tiles = ceil_div(request.sizes.key_length, tile_kv)
    if tiles > 2 or request.features.needs_round_tiles:
        return tile_kv
    return max(16 * ceil_div(request.sizes.key_length, 16 * tiles), 64)


def _cache_keys(request: Request) -> int:
    """Powers of two, which line up with pages."""
    is_light = request.features.count <= (1 if request.features.has_8_bit_keys else 2)
    return 128 if request.sizes.value_dim <= 128 and is_light else 64


def _stages(request: Request) -> list[Stages]:
    """From the most down."""
    features = request.features
    arrivals = (4, 3, 2) if features.has_8_bit_keys else (0,)
    scales = (3, 1) if features.has_token_scales else (0,)
    if request.spec.value_dim:  # a key tile stays for two steps
        counts = (3,) if features.has_8_bit_keys else (6, 5, 4)
        return [
            Stages(1, keys, 0, n, scales=s) for keys in counts for n in arrivals for s in scales
        ]
    deep = [Stages(2, 3, 3, bias=3)] if features.bias_bytes and not features.has_8_bit_keys else []
    deep += [Stages(2, 3, 3)] if request.widest <= 32 and not features.has_8_bit_keys else []
    return deep + [
        Stages(q, 2, 2, n, n, scales=s) for n in arrivals for s in scales for q in (2, 1)
    ]


def _trims_first_tile(request: Request, tiling: Tiling) -> bool:
    """It pays where the softmax sets the speed, and some warps see few of that tile's keys."""
    spec, features = request.spec, request.features
    is_cut = spec.is_banded or spec.is_ragged or request.sizes.key_length % tiling.tile_kv > 0
    is_simple = features.count <= 1 and not (features.has_function or features.has_pattern)
    has_registers = features.terms == 1 and not request.settled_keys
    is_serialised = tiling.tile_q == 64 and request.widest < 32  # by ptxas, with eight rows
    return request.widest <= 96 and is_cut and is_simple and has_registers and not is_serialised


def _steps_of_a_block(request: Request, tiling: Tiling) -> float:
    queries, keys = request.sizes.query_length, request.sizes.key_length
    seen = keys - request.spec.is_banded * min(queries, keys) / 2
    return decoding.waves(request, tiling) * seen / tiling.tile_kv


def _hopes(request: Request, tiling: Tiling) -> bool:
    """It needs many steps to pay. Memory bounds decoding, and products wide heads."""
    features = request.features
    is_long = request.sizes.key_length > 4 * tiling.tile_kv
    if not request.spec.reproducible:  # whose bits must not depend on the batch
        is_long &= _steps_of_a_block(request, tiling) >= _LEAST_HOPEFUL_STEPS
    is_suited = is_long and tiling.tile_q > 64 and request.widest <= 160
    is_plain = features.terms == 1 and not (features.has_dropout or features.has_8_bit_keys)
    return is_suited and is_plain and not (request.spec.mask_functions and tiling.tile_q > 128)


def _holds_settled(request: Request, tiling: Tiling) -> bool:
    has_registers = tiling.tile_q == 128 and request.sizes.value_dim <= 128
    return request.settled_keys > 0 and has_registers and request.features.count == 0


def _runs_on(request: Request, tiling: Tiling) -> bool:
    """Not if the next queries need the only stage, since they then load while the output is
    written. With a remainder, a second copy of that code pays only on long rows."""
    if request.widest <= 96 or tiling.tile_q == 64 or request.features.count >= 3:
        return True
    if request.spec.keeps_remainder:
        return request.widest <= 128 and _hopes(request, tiling)
    return tiling.config.kQueryStages > 1


def _clears_padding(request: Request, tiling: Tiling) -> bool:
    """Not where a function or a pattern may give padding any score."""
    features = request.features
    is_plain = not (features.has_function or features.has_pattern)
    has_registers = features.count <= 1 and request.widest <= 192
    return request.spec.is_ragged and is_plain and has_registers and tiling.tile_q > 64


def _plan(request: Request) -> ForwardPlan:
    features = request.features
    is_decoding = features.terms == 1 and decoding.fits(request, 64)
    resident = 2 if _pairs(request) else 1
    if resident > 1:
        tile_q = tile_kv = 64
    elif request.spec.page_size or features.has_8_bit_keys or is_decoding:
        tile_q, tile_kv = forward_tiles.cache_queries(request), _cache_keys(request)
    else:
        tile_q, tile_kv = _tiles(request)
        tile_kv = _fitted_keys(request, tile_kv)
    tiling = stages.fit(request, _TEMPLATE, tile_q, tile_kv, _stages(request), resident=resident)
    trims = _trims_first_tile(request, tiling)
    config = Config(
        pipeline=tiling.config,
        kTrimsFirstTile=trims,
        kRunsOn=_runs_on(request, tiling),
        kHopes=_hopes(request, tiling),
        kHoldsSettled=_holds_settled(request, tiling),
    )
    return forward_tiles.plan(
        request, replace(tiling, config=config, clears_padding=_clears_padding(request, tiling))
    )


KERNEL = Kernel(
    name="sm90/forward",
    supports=forward_pass.SUPPORTS | forward_pass.PEAKS | family.DTYPES | names("has_fine_tiles"),
    suits=_suits,
    plan=_plan,
    launch=forward_pass.launch,
)
