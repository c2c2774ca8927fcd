"""Fits the stages of the Hopper kernels that keep a tile of queries into shared memory."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.plans import Template, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._backends.cuda.sm90 import family
from jaxflash._backends.cuda.sm90.family import ROOM
from jaxflash._values import ceil_div


class Stages(NamedTuple):
    query: int
    key: int
    value: int  # 0 where values are read from the keys' stages
    key_arrivals: int = 0  # of 8-bit tiles, which must be converted; see query_storage.cuh
    value_arrivals: int = 0
    bias: int = 2
    scales: int = 0  # of tokens; see token_scales.cuh


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """What query_storage.cuh and query_pipeline.cuh ask of a Config."""

    kQueryStages: int
    kKeyStages: int
    kValueStages: int
    kKeyArrivals: int
    kValueArrivals: int
    kBiasStages: int
    kScaleStages: int
    kLoaderRegisters: int
    kConvertingWarps: int = 0  # a group of their own, or spare ones of the loading group
    kRunRows: int = 0  # that TMA takes from one page; with 0, the loading group gathers
    kSumsByProduct: bool = False  # see forward_fp8.cuh
    kJoinedChannels: int = 0  # see weight_sums.cuh
    kMasksAhead: bool = False  # see segment_masks.cuh
    kBlocks: int | None = None  # that share a multiprocessor, if several do

    @classmethod
    def of(cls, stages: Stages, **others: Any) -> "Pipeline":
        return cls(
            kQueryStages=stages.query,
            kKeyStages=stages.key,
            kValueStages=stages.value,
            kKeyArrivals=stages.key_arrivals,
            kValueArrivals=stages.value_arrivals,
            kBiasStages=stages.bias,
            kScaleStages=stages.scales,
            **others,
        )


def _sums_by_product(request: Request) -> bool:
    """Then a row's sum is that of its rounded probabilities, which is too rough for a residual."""
    features = request.features
    is_exposed = request.spec.returns_residual or features.has_dropout
    return features.has_fp8_query and request.sizes.value_dim <= 128 and not is_exposed


def _stage_bytes(request: Request, tile_q: int, tile_kv: int, is_backward: bool) -> Stages:
    head_dim, value_dim = request.sizes.head_dim, request.sizes.value_dim
    narrow = [request.row_bytes(dim // 2) for dim in (head_dim, value_dim)]
    key_row, value_row = request.row_bytes(head_dim), request.row_bytes(value_dim)
    if request.features.has_fp8_query:
        key_row, value_row = narrow[0], 32 * ceil_div(value_dim + 8 * _sums_by_product(request), 32)
    rows = key_row, value_row, *narrow
    bias = tile_q * 128 * ceil_div(tile_kv * request.features.bias_bytes, 128)
    queries = tile_q * (key_row + is_backward * value_row)
    return Stages._make([queries, *(tile_kv * row for row in rows), bias, 8 * tile_kv])


def _total(stages: Stages, sizes: Stages) -> int:
    """The first stage of scales lies outside `ROOM`."""
    return sum(map(operator.mul, stages, sizes)) - sizes.scales * (stages.scales > 0)


def _unit_bytes(joined: int, stages: Stages, sizes: Stages) -> int:
    """See weight_sums.cuh. Joining more than the first panel takes one more in each stage."""
    return stages.value * sizes.value // 2 if joined > 64 else 2048


def _joined_channels(request: Request, stages: Stages, sizes: Stages, spare: int) -> int:
    features, width = request.features, request.sizes.value_dim
    if not (request.spec.keeps_remainder and features.terms == 1 and width >= 64):
        return 0
    if width == 128 and spare >= _unit_bytes(width, stages, sizes):
        return width
    # Beside full tiles, its 2 KB leave no room for more barriers, nor for lines of bias.
    is_lean = stages[:3] == (1, 2, 2) and features.bias not in (Bias.KEYS, Bias.QUERIES)
    return 64 if is_lean or spare >= _unit_bytes(64, stages, sizes) else 0


def _masks_ahead(request: Request, tile_q: int, stages: Stages, spare: int) -> bool:
    """The warp that would load a bias or widen keys does that."""
    features = request.features
    is_idle = features.bias is Bias.NONE and not (features.has_8_bit_keys or request.spec.page_size)
    is_plain = features.has_only_segments and not features.has_function
    return is_plain and is_idle and tile_q > 64 and spare >= 16 * tile_q * stages.key


def _converting_warps(request: Request, tile_q: int, tile_kv: int) -> int:
    """In decoding, one group would scale tokens more slowly than memory brings them."""
    if request.features.has_token_scales and tile_q == 64 and tile_kv % 32 == 0:
        return 8
    return 4 if tile_q < 192 else 2


def _loader_registers(request: Request, tile_q: int, gathers: bool, resident: int) -> int:
    if resident > 1:  # then one computing group has plenty
        return 56
    has_dead_pages = request.spec.page_size and request.call.operands.sides.live_keys is not None
    is_busy = request.features.has_pattern or gathers or has_dead_pages
    return 40 if is_busy and tile_q <= 128 else 24


def fit(
    request: Request,
    template: Template,
    tile_q: int,
    tile_kv: int,
    choices: list[Stages],
    is_backward: bool = False,
    resident: int = 1,
) -> Tiling:
    """With the first of `choices` that fits, and fewer keys if none does. Its config is a
    `Pipeline`."""
    features, page_size = request.features, request.spec.page_size
    sizes = _stage_bytes(request, tile_q, tile_kv, is_backward)
    shared_bytes = family.shared_bytes(resident)
    room = shared_bytes - (family.SHARED_BYTES - ROOM)
    stages = next((x for x in choices if _total(x, sizes) <= room), None)
    if stages is None:
        fewer = 64 if 64 < tile_kv < 128 else tile_kv // 2
        assert fewer % 16 == 0, "a product takes 16 keys at a time"
        return fit(request, template, tile_q, fewer, choices, is_backward, resident)
    run = math.gcd(page_size, tile_kv)
    heads = 1 if is_backward else decoding.packed_heads(request, tile_q)
    converting_warps = features.has_8_bit_keys * _converting_warps(request, tile_q, tile_kv)
    spare = room - _total(stages, sizes)
    joined = _joined_channels(request, stages, sizes, spare)
    units = _unit_bytes(joined, stages, sizes)
    pipeline = Pipeline.of(
        stages,
        kConvertingWarps=converting_warps,
        kLoaderRegisters=_loader_registers(request, tile_q, run % 8 > 0, resident),
        kRunRows=run if run % 8 == 0 else 0,
        kSumsByProduct=_sums_by_product(request) and (tile_q < 192 or heads == 1),  # for registers
        kJoinedChannels=joined,
        kMasksAhead=not is_backward and _masks_ahead(request, tile_q, stages, spare - units),
        kBlocks=resident if resident > 1 else None,
    )
    return Tiling(
        template=template,
        config=pipeline,
        tile_q=tile_q,
        tile_kv=tile_kv,
        threads=128 * (1 + converting_warps // 4) + 2 * tile_q,
        shared_bytes=shared_bytes,
        resident=resident,
        packed_heads=heads,
        key_box_rows=pipeline.kRunRows,
    )
