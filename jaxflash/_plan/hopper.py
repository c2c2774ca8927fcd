"""Plans for the kernels in csrc/kernels/sm90."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from jaxflash._plan import decoding, splits
from jaxflash._plan.plans import BackwardPlan, ForwardPlan, Tiling
from jaxflash._plan.request import Bias, Request
from jaxflash._values import ceil_div

_SHARED_BYTES = 227 * 1024
_ROOM = 224 * 1024  # for tiles; the rest holds barriers, work items and values for each row


class _HopperTiling(Tiling):
    family = "sm90"
    is_persistent = True


class _Stages(NamedTuple):
    query: int
    key: int
    value: int  # 0 where values are read from the keys' stages
    key_arrivals: int = 0  # of FP8 that must be converted; see query_storage.cuh
    value_arrivals: int = 0


@dataclass(frozen=True)
class _QueryTiling(_HopperTiling):
    query_stages: int
    key_stages: int
    value_stages: int
    key_arrivals: int
    value_arrivals: int
    channel_parts: int  # groups that divide the output of the same 64 rows
    converting_warps: int  # a group of their own, or spare ones of the loading group
    loader_registers: int
    run_rows: int  # that the copy engine takes from one page; 0 leaves them to the lanes
    sums_by_product: bool  # see forward_fp8.cuh
    run_channels: int  # of the output, that one FP8 product takes

    @property
    def key_box_rows(self) -> int:
        return self.run_rows or self.tile_kv


@dataclass(frozen=True)
class _KeyTiling(_HopperTiling):
    wide: bool
    out_stages: int


@dataclass(frozen=True)
class _BiasTiling(_HopperTiling):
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


def _sums_by_product(request: Request) -> bool:
    """Then a row's sum is that of its rounded probabilities, which is too rough for a residual."""
    features = request.features
    is_exposed = request.variant.returns_residual or features.has_dropout
    return features.has_fp8_query and request.sizes.value_dim <= 128 and not is_exposed


def _stage_bytes(request: Request, tile_q: int, tile_kv: int, is_backward: bool) -> _Stages:
    head_dim, value_dim = request.sizes.head_dim, request.sizes.value_dim
    narrow = [request.row_bytes(dim // 2) for dim in (head_dim, value_dim)]
    key_row, value_row = request.row_bytes(head_dim), request.row_bytes(value_dim)
    if request.features.has_fp8_query:
        key_row, value_row = narrow[0], 32 * ceil_div(value_dim + 8 * _sums_by_product(request), 32)
    rows = key_row, value_row, *narrow
    return _Stages(tile_q * (key_row + is_backward * value_row), *(tile_kv * row for row in rows))


def _run_channels(channels: int) -> int:
    """Two runs are in flight, and together take no more registers than the scores."""
    return channels if channels <= 128 else max(n for n in range(8, 65, 8) if channels % n == 0)


def _query_tiling(
    request: Request, tile_q: int, tile_kv: int, choices: list[_Stages], is_backward: bool = False
) -> _QueryTiling:
    """With the first of `choices` that fits, and fewer keys if none does."""
    features, page_size = request.features, request.variant.page_size
    sizes = _stage_bytes(request, tile_q, tile_kv, is_backward)
    room = _ROOM - 2 * tile_q * 128 * ceil_div(tile_kv * features.bias_bytes, 128)
    stages = next((x for x in choices if sum(map(operator.mul, x, sizes)) <= room), None)
    if stages is None:
        fewer = 64 if 64 < tile_kv < 128 else tile_kv // 2
        return _query_tiling(request, tile_q, fewer, choices, is_backward)
    parts, run = ceil_div(request.sizes.value_dim, 256), math.gcd(page_size, tile_kv)
    converting_warps = features.has_fp8_keys * (4 if tile_q < 192 else 2)
    return _QueryTiling(
        tile_q,
        tile_kv,
        128 * (1 + converting_warps // 4) + 2 * tile_q * parts,
        _SHARED_BYTES,
        *stages,
        channel_parts=parts,
        converting_warps=converting_warps,
        loader_registers=40 if (features.has_pattern or run % 8) and tile_q <= 128 else 24,
        run_rows=run if run % 8 == 0 else 0,
        sums_by_product=_sums_by_product(request),
        run_channels=_run_channels(request.sizes.value_dim),
        packed_heads=1 if is_backward else decoding.packed_heads(request, tile_q),
    )


def _padded(request: Request, tile_q: int) -> int:
    return tile_q * ceil_div(request.sizes.query_length, tile_q)


def _suits_three_groups(request: Request) -> bool:
    """They are about an eighth faster than two, but pad short sequences more."""
    return _padded(request, 192) <= 1.13 * _padded(request, 128) and not request.is_batch_invariant


def _forward_tiles(request: Request) -> tuple[int, int]:
    """The largest that the registers hold."""
    sizes, features, widest = request.sizes, request.features, request.widest
    if features.terms > 1:
        return 128, 128 if widest <= 64 and features.count <= 1 else 64
    # Other patterns have edges or blocks that a third group would cross.
    has_only_mask_functions = features.count == 1 and request.variant.mask_functions
    is_plain = features.count == 0 or (has_only_mask_functions and widest <= 64)
    if widest <= 96 and is_plain and _suits_three_groups(request):
        return 192, 128 if widest <= 64 else 96
    # Two groups would wait on their own instructions, which four groups hide.
    is_light = features.count == 0 or (features.count == 1 and features.bias_bytes == 2)
    is_filled = _padded(request, 256) == _padded(request, 128) and not request.variant.is_banded
    if widest <= 64 and is_light and is_filled:
        return 256, 64
    if sizes.value_dim <= 128 and sizes.head_dim <= 192 and features.count <= 3:
        return 128, 128
    if features.needs_round_tiles or features.count > 3:
        return 128, 64
    return 128, 112 if widest <= 192 else 80


def _fitted_keys(request: Request, tile_kv: int) -> int:
    """A few tiles shrink to what a short row needs."""
    tiles = ceil_div(request.sizes.key_length, tile_kv)
    if tiles > 2 or request.features.needs_round_tiles:
        return tile_kv
    return max(16 * ceil_div(request.sizes.key_length, 16 * tiles), 64)


def _cache_tiles(request: Request) -> tuple[int, int]:
    """Keys come in powers of two, which line up with pages."""
    sizes, features = request.sizes, request.features
    tile_q = 64 if request.widest > 256 or decoding.fits(request, 64) else 128
    if features.has_fp8_query:
        is_light = (
            request.widest <= 128 and features.count == 0 and request.variant.page_size % 8 == 0
        )
        if is_light and tile_q == 128 and _suits_three_groups(request):
            return 192, 128
        return tile_q, 128 if features.count <= (2 if sizes.value_dim <= 128 else 0) else 64
    most_features = 1 if features.has_fp8_keys else 2
    return tile_q, 128 if sizes.value_dim <= 128 and features.count <= most_features else 64


def _forward_stages(request: Request) -> list[_Stages]:
    """From the most down."""
    features = request.features
    if features.has_fp8_query:
        return [_Stages(*x) for x in ((2, 3, 3, 0, 3), (2, 2, 2, 0, 2), (1, 2, 2, 0, 2))]
    arrivals = (4, 3, 2) if features.has_fp8_keys else (0,)
    if request.variant.value_dim:  # a key tile stays for two steps
        counts = (3,) if features.has_fp8_keys else (6, 5, 4)
        return [_Stages(1, keys, 0, n) for keys in counts for n in arrivals]
    return [_Stages(q, 2, 2, n, n) for n in arrivals for q in (2, 1)]


def _query_shift(request: Request, tile_q: int) -> int:
    """Tiles that count from the end leave the partial one first, where a causal mask is cheap."""
    if request.variant.is_ragged or request.features.bias is not Bias.NONE:
        return 0
    shift = -request.sizes.query_length % tile_q
    if not request.features.has_pattern:
        return shift
    return shift - shift % 64 if tile_q == 192 else 0  # a mask's blocks stay aligned


def forward(request: Request) -> ForwardPlan:
    variant, features = request.variant, request.features
    is_decoding = features.terms == 1 and decoding.fits(request, 64)
    reads_cache = variant.page_size or features.has_fp8_keys or is_decoding
    tile_q, tile_kv = _cache_tiles(request) if reads_cache else _forward_tiles(request)
    tile_kv = tile_kv if reads_cache else _fitted_keys(request, tile_kv)
    tiling = _query_tiling(request, tile_q, tile_kv, _forward_stages(request))
    key_splits = decoding.key_splits(request, tiling)
    is_shifted = key_splits is None and tiling.packed_heads == 1
    return ForwardPlan(
        launches=(tiling,),
        query_shift=_query_shift(request, tiling.tile_q) if is_shifted else 0,
        splits=key_splits,
        kernel="forward_fp8" if features.has_fp8_query else "forward",
    )


def _query_gradient_tiling(request: Request) -> _QueryTiling:
    sizes, features = request.sizes, request.features
    is_light = features.terms * sizes.head_dim <= 128 and features.count <= features.has_pattern
    choices = [_Stages(*x) for x in ((2, 3, 2), (1, 3, 2), (1, 2, 2), (1, 2, 1))]
    return _query_tiling(request, 128, 128 if is_light else 64, choices, is_backward=True)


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
