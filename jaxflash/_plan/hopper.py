"""Which calls the kernels in csrc/kernels/sm90 serve, and the plans for their backward pass."""

from dataclasses import dataclass

from jaxflash._plan import splits
from jaxflash._plan.hopper_forward import forward as forward
from jaxflash._plan.hopper_stages import (
    ROOM,
    SHARED_BYTES,
    HopperTiling,
    QueryTiling,
    Stages,
    query_tiling,
)
from jaxflash._plan.plans import BackwardPlan, Tiling
from jaxflash._plan.request import Bias, Request


@dataclass(frozen=True)
class _KeyTiling(HopperTiling):
    wide: bool
    out_stages: int


@dataclass(frozen=True)
class _BiasTiling(HopperTiling):
    stages: int


def serves(request: Request) -> bool:
    """Wider rows outgrow shared memory, and exact sums need an addition after every product."""
    features, variant, sizes = request.features, request.variant, request.sizes
    if not request.card.runs_hopper_kernels:
        return False
    if features.terms > 1:  # only the portable kernels split a cache into terms themselves
        is_cache = variant.page_size > 0 or features.has_fp8_keys
        return features.terms == 2 and request.widest <= 128 and not is_cache
    can_divide = sizes.value_dim <= 256 or (sizes.value_dim <= 512 and sizes.value_dim % 128 == 0)
    is_latent = variant.value_dim > 0 and can_divide and not features.has_fp8_query
    return request.widest <= 256 or is_latent


def _query_gradient_tiling(request: Request) -> QueryTiling:
    sizes, features = request.sizes, request.features
    is_light = features.terms * sizes.head_dim <= 128 and features.count <= features.has_pattern
    choices = [Stages(*x) for x in ((2, 3, 2), (1, 3, 2), (1, 2, 2), (1, 2, 1))]
    return query_tiling(request, 128, 128 if is_light else 64, choices, is_backward=True)


def _key_tiles(request: Request) -> tuple[int, int]:
    features, widest = request.features, request.widest
    if features.terms > 1:
        return 64 if widest <= 64 and features.count <= 2 else 32, 128
    if widest <= 64:
        per_score = (
            features.has_cap or features.has_slopes or features.has_dropout or features.has_function
        )
        is_light = features.count <= 1 and not per_score
        return 128 if is_light and features.bias_bytes < 4 else 64, 128
    if widest <= 128:
        return 32 if features.count >= (3 if widest > 96 else 4) else 64, 128
    if widest > 192 and features.count >= 4:
        return 64, 32
    if features.needs_round_tiles or features.has_dropout or features.count >= 2:
        return 64, 64
    return 64, 96 if widest <= 192 else 80


def _key_tiling(request: Request) -> _KeyTiling:
    (tile_q, tile_kv), widest = _key_tiles(request), request.widest
    has_room = widest <= 192 or (tile_kv <= 64 and not request.features.bias_bytes)
    return _KeyTiling(tile_q, tile_kv, 384, SHARED_BYTES, widest > 128, 2 if has_room else 1)


def _keys_can_find_dq(request: Request) -> bool:
    features = request.features
    is_crowded = features.terms * request.widest > 128 and features.bias is not Bias.NONE
    return request.widest <= 128 and not is_crowded


def _prefers_query_pass(request: Request) -> bool:
    """A pass of its own repeats two products, and spares dq's float32 sums and their turns."""
    sizes, variant, features = request.sizes, request.variant, request.features
    if variant.reproducible and features.has_pattern:  # unrelated rows would wait for each other
        return True
    mean_keys = sizes.key_length / 2 if variant.is_banded else sizes.key_length
    break_even = (12 if variant.reproducible else 5.5) * sizes.head_dim / features.terms**2
    return features.count == 0 and variant.sequences == 1 and mean_keys <= break_even


def backward(request: Request) -> BackwardPlan:
    variant, tiling = request.variant, _key_tiling(request)
    # Where one key tile meets every query, its dq is final.
    meets_all = not (variant.is_banded or variant.is_ragged or request.features.has_pattern)
    is_final = meets_all and request.sizes.key_length <= tiling.tile_kv
    finds_dq = _keys_can_find_dq(request) and (is_final or not _prefers_query_pass(request))
    sums_dq = finds_dq and not is_final
    parts = splits.group_splits(request, tiling, splits.shared_query_bytes(request, sums_dq))
    return BackwardPlan(
        key_launch=tiling,
        query_launches=() if finds_dq else (_query_gradient_tiling(request),),
        group_splits=parts,
        section=splits.section(request, tiling, parts, variant.reproducible and sums_dq),
        sums_dq=sums_dq,
    )


def bias_gradient(request: Request) -> Tiling:
    features = request.features
    tile_q, tile_kv = 128, 128 if features.count == 1 and features.bias_bytes < 4 else 64
    stages = (ROOM - tile_q * tile_kv * features.bias_bytes) // (128 * (tile_q + tile_kv))
    return _BiasTiling(tile_q, tile_kv, 384, SHARED_BYTES, stages)
