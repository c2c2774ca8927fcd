"""Plans for the kernels in csrc/kernels/sm90."""

from dataclasses import dataclass

from jaxflash._plan import splits
from jaxflash._plan.plans import BackwardPlan, ForwardPlan, Tiling
from jaxflash._plan.request import Bias, Request
from jaxflash._values import ceil_div

_SHARED_BYTES = 227 * 1024
_ROOM = 224 * 1024  # for tiles; the rest holds barriers, work items and values for each row


class _HopperTiling(Tiling):
    family = "sm90"
    is_persistent = True


@dataclass(frozen=True)
class _QueryTiling(_HopperTiling):
    query_stages: int
    key_stages: int
    value_stages: int


@dataclass(frozen=True)
class _KeyTiling(_HopperTiling):
    wide: bool
    out_stages: int


@dataclass(frozen=True)
class _BiasTiling(_HopperTiling):
    stages: int


def serves(request: Request) -> bool:
    """Wider rows outgrow shared memory, and exact sums need an addition after every product."""
    terms = request.features.terms
    return request.card.runs_hopper_kernels and terms <= 2 and terms * request.widest <= 256


def _query_tiling(
    request: Request, tile_q: int, tile_kv: int, kept_bytes: int, stages: list[tuple[int, int, int]]
) -> _QueryTiling:
    """With the first of `stages` that fits, and fewer keys if none does."""
    key_row, value_row = map(request.row_bytes, (request.sizes.head_dim, request.sizes.value_dim))
    bias_row = 128 * ceil_div(tile_kv * request.features.bias_bytes, 128)
    for queries, keys, values in stages:
        used = tile_q * (queries * kept_bytes + 2 * bias_row)
        if used + tile_kv * (keys * key_row + values * value_row) <= _ROOM:
            threads = 128 + 2 * tile_q
            return _QueryTiling(tile_q, tile_kv, threads, _SHARED_BYTES, queries, keys, values)
    return _query_tiling(request, tile_q, tile_kv // 2, kept_bytes, stages)


def _forward_tiles(request: Request) -> tuple[int, int]:
    """The largest that the registers hold."""
    sizes, features, widest = request.sizes, request.features, request.widest
    if features.terms > 1:
        return 128, 128 if widest <= 64 and features.count <= 1 else 64
    # Three groups are about an eighth faster than two, but pad short sequences more.
    padded = {tile: tile * ceil_div(sizes.query_length, tile) for tile in (128, 192, 256)}
    # Adding a bias leaves two groups waiting on their own instructions, which four groups hide.
    only_bias = features.count == 1 and features.bias_bytes == 2
    if widest <= 64 and only_bias and not request.variant.is_banded and padded[256] == padded[128]:
        return 256, 64
    if widest <= 96 and features.count == 0 and padded[192] <= 1.13 * padded[128]:
        return 192, 128 if widest <= 64 else 96
    if sizes.value_dim <= 128 and sizes.head_dim <= 192 and features.count <= 3:
        return 128, 128
    if features.needs_round_tiles or features.count > 3:
        return 128, 64
    return 128, 112 if widest <= 192 else 80


def forward(request: Request) -> ForwardPlan:
    sizes, features = request.sizes, request.features
    query_row = request.row_bytes(sizes.head_dim)
    tiling = _query_tiling(request, *_forward_tiles(request), query_row, [(2, 2, 2), (1, 2, 2)])
    # Tiles that count from the end leave the partial one first: under a causal mask, the cheapest.
    is_fixed = request.variant.is_ragged or features.has_pattern or features.bias is not Bias.NONE
    return ForwardPlan((tiling,), 0 if is_fixed else -sizes.query_length % tiling.tile_q)


def _query_gradient_tiling(request: Request) -> _QueryTiling:
    sizes, features = request.sizes, request.features
    is_light = features.terms * sizes.head_dim <= 128 and features.count <= features.has_pattern
    stages = [(2, 3, 2), (1, 3, 2), (1, 2, 2), (1, 2, 1)]
    kept_bytes = request.row_bytes(sizes.head_dim, sizes.value_dim)
    return _query_tiling(request, 128, 128 if is_light else 64, kept_bytes, stages)


def _key_tiles(request: Request) -> tuple[int, int]:
    features, widest = request.features, request.widest
    if features.terms > 1:
        return 64 if widest <= 64 and features.count <= 2 else 32, 128
    if widest <= 64:
        per_score = features.has_cap or features.has_slopes or features.has_dropout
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
    return _KeyTiling(tile_q, tile_kv, 384, _SHARED_BYTES, widest > 128, 2 if has_room else 1)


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
    stages = (_ROOM - tile_q * tile_kv * features.bias_bytes) // (128 * (tile_q + tile_kv))
    return _BiasTiling(tile_q, tile_kv, 384, _SHARED_BYTES, stages)
