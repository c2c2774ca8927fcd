"""The backward for short sequences, on every card. Its one launch finds every gradient."""

import math
from dataclasses import dataclass

import numpy as np

from jaxflash._backends.cuda.jit import source
from jaxflash._backends.cuda.launch import arrays, configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.launch.launch_list import Buffer, Params, address_or_null
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._backends.cuda.sm80 import family, short
from jaxflash._backends.cuda.work import bias_sums, key_pass, key_results
from jaxflash._backends.cuda.work.key_results import KeyPass
from jaxflash._values import ceil_div

_TEMPLATE = short.template("short_backward", "ShortBackwardParams")
_MOST_REGISTERS = 255


@dataclass(frozen=True, kw_only=True)
class Config:
    kIsOneStep: bool
    kBlocks: int
    kExamples: int
    kQueryStages: int


@dataclass(frozen=True, kw_only=True)
class Results:
    QueryGradient: str
    kAppliesScale: bool
    kFindsSlopes: bool
    kFindsBias: bool
    kAddsVectors: bool
    BiasSum: str


def _registers(request: Request, rows: int, keys: int, warps: int, is_one_step: bool) -> float:
    def share(tokens: int, channels: int) -> int:
        return 8 * ceil_div(tokens // 16 * ceil_div(channels, 16), 2 ** int(math.log2(warps)))

    sizes, terms = request.sizes, request.features.terms
    dq, dk, dv = (
        share(rows, sizes.head_dim),
        *(share(keys, x) for x in (sizes.head_dim, sizes.value_dim)),
    )
    scores = family.score_registers(request, keys / 2, 1, 2)
    held = short.bias_registers(request, keys) + keys // 2 * bias_sums.are_shared(request)
    live = max(scores, dq, dk, dv) if is_one_step else dk + dv + max(scores, dq) + 8
    return 68 + 20 * (terms - 1) + family.extra_registers(request) + held + live


def _plan(request: Request) -> Tiling:
    sizes = request.sizes
    tiles = ceil_div(sizes.query_length, 128)
    rows, keys = short.padded(ceil_div(sizes.query_length, tiles)), short.padded(sizes.key_length)
    is_one_step = tiles == 1 and sizes.heads == sizes.kv_heads
    of_queries, of_keys = (
        short.tile_bytes(request, n, sizes.head_dim, sizes.value_dim) for n in (rows, keys)
    )
    examples = short.examples_in_turn(request, sizes.kv_heads, of_queries + of_keys)
    room = 4 * request.features.terms * rows * keys + short.work_bytes(examples)
    room += of_queries + min(examples, 2) * of_keys
    has_room = 2 * (room + of_queries) < request.card.shared_limit
    stages = 2 if examples > 1 or (has_room and not is_one_step) else 1
    room += (stages - 1) * of_queries

    def registers(warps: int) -> float:
        return _registers(request, rows, keys, warps, is_one_step)

    choices = [rows // 16, *(n for n in (2, 4, 8) if n > rows // 16)]
    warps = next((n for n in choices if registers(n) <= max(168, registers(8))), choices[-1])
    resident = short.resident_blocks(request, 32 * warps, room, registers(warps))
    resident *= registers(warps) <= _MOST_REGISTERS
    return Tiling(
        template=_TEMPLATE,
        config=Config(
            kIsOneStep=is_one_step, kBlocks=resident, kExamples=examples, kQueryStages=stages
        ),
        tile_q=rows,
        tile_kv=keys,
        threads=32 * warps,
        shared_bytes=room,
        examples_in_turn=examples,
    )


def _suits(request: Request) -> bool:
    if not short.is_short(request) or (request.spec.reproducible and bias_sums.are_shared(request)):
        return False
    # A block takes the heads of a group one by one, so a few large groups would idle the card.
    blocks = request.sizes.batch * request.sizes.kv_heads // request.partition.devices
    is_spread = request.group <= 4 or blocks >= request.card.multiprocessors
    return is_spread and short.is_busy(request, _plan(request).config.kBlocks)


def _bias_sums(call: GpuCall) -> Buffer:
    is_shared = bias_sums.are_shared(call.request)
    is_final = call.features.bias is Bias.MATRIX and not is_shared
    dtype = call.operands.sides.bias.dtype if is_final else np.float32
    return bias_sums.allocate(call, dtype, is_zeroed=is_shared)


def _launch(call: GpuCall, tiling: Tiling) -> KeyPass:
    assert call.outcome
    key, sizes, wanted = call.operands.key, call.sizes, call.wanted
    tiles = ceil_div(sizes.query_length, tiling.tile_q)
    found = key_results.token_gradients(call)._replace(
        bias=_bias_sums(call) if wanted.bias else None,
        slopes=call.per_head(tiles, tiling.tile_q // 16) if wanted.slopes else None,
        arrays=arrays.zeroed_sums(call),
    )
    is_shared = bias_sums.are_shared(call.request)
    results = Results(
        QueryGradient=source.type_name(found.query.dtype),
        kAppliesScale=not wanted.scale,
        kFindsSlopes=wanted.slopes,
        kFindsBias=wanted.bias,
        kAddsVectors=call.request.card.adds_vectors,
        BiasSum=key_results.sum_type(found.bias, is_shared) if found.bias else "float",
    )
    params: Params = dict(
        **call.inputs(tiling),
        dq=call.tensor(found.query),
        dk=call.tensor(found.key),
        dv=call.tensor(found.value),
        stats=call.outcome.stats.address,
        d_lse=address_or_null(call.outcome.d_lse),
        slope_sums=address_or_null(found.slopes),
        bias_sums=call.side(found.bias),
        **arrays.sum_params(wanted.arrays, found.arrays),
        problem=call.problem(),
    )
    kernel = configs.attention_kernel(call, tiling, results, wanted.arrays)
    call.launches.launch(kernel, call.runs_of_examples(tiling) * call.heads(key), params)
    return KeyPass(found, None, has_dq=True)


KERNEL = Kernel(
    name="sm80/short_backward",
    supports=(key_pass.SUPPORTS | family.DTYPES) - short.LACKS - {"has_partial_rows"},
    suits=_suits,
    plan=_plan,
    launch=_launch,
    sees_whole_rows=True,
    reads_float32=True,
)
