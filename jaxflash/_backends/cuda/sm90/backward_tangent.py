"""Hopper's tangent of the backward, in launches for delta, for dq, and for dk and dv."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.launch.launch_list import Params, address_or_null
from jaxflash._backends.cuda.plan.plans import BackwardPlan, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._backends.cuda.sm90 import backward, family, tangents
from jaxflash._backends.cuda.sm90.tangents import KEPT_ROWS, Moves
from jaxflash._backends.cuda.work import bias_sums, key_pass, key_results, query_pass
from jaxflash._backends.cuda.work.key_results import KeyPass, QueryGradient
from jaxflash._backends.cuda.work.scratch import Scratch
from jaxflash._backends.protocol import names
from jaxflash._spec.operands import Gradients

_TERM_BYTES_APART = 1536  # of the rows' terms, which lie outside ROOM


@dataclass(frozen=True, kw_only=True)
class KeySide:
    """Beside what moves, what backward/pipeline.cuh asks of a Config."""

    moves: Moves
    kKeyStages: int
    kOutStages: int
    kLoaderRegisters: int
    kSpreadsStarts: bool = False
    kWalksUp: bool = False


@dataclass(frozen=True, kw_only=True)
class QueryConfig:
    dq: QueryGradient
    kFindsBias: bool
    kEstimatesDeltas: bool  # see query_gradient_tangent.cuh


class Plan(NamedTuple):
    deltas: Tiling | None  # None if the next launch finds them
    queries: Tiling
    keys: BackwardPlan


def _key_tiling(request: Request) -> Tiling:
    query, key, value, d_out = tangents.row_bytes(request)
    channels = request.sizes.head_dim + request.sizes.value_dim
    features, moves = request.features, Moves.of(request)
    choices = (32,) if moves.kMovesOutGradient else (64, 32)  # its weights take registers too
    tiles = [n for n in choices if tangents.fits_registers(request, channels, n)] + [16]

    def room(queries: int, counts: tuple[int, int]) -> int:
        key_stages, streamed = counts
        kept = KEPT_ROWS * (key_stages * key + value)
        terms = max((24 * queries + 16) * streamed - _TERM_BYTES_APART, 0)
        bias = tangents.bias_bytes(request, queries, KEPT_ROWS)
        return kept + streamed * queries * (query + d_out) + terms + bias

    shapes = itertools.product(tiles, [(2, 3), (1, 3), (2, 2), (1, 2)])
    queries, (key_stages, streamed) = next(x for x in shapes if room(*x) <= family.ROOM)
    return Tiling(
        template=family.template("backward_tangent", "BackwardTangentParams"),
        config=KeySide(
            moves=moves,
            kKeyStages=key_stages,
            kOutStages=streamed,
            kLoaderRegisters=40 if features.has_pattern and features.count > 2 else 24,
        ),
        tile_q=queries,
        tile_kv=KEPT_ROWS,
        threads=384,
        shared_bytes=family.SHARED_BYTES,
    )


def estimates_deltas(request: Request) -> bool:
    """That takes as many registers again as dq, and a remainder, which short rows lack."""
    call, sizes = request.call, request.sizes
    if not (call.outcome and call.outcome.remainder is not None and sizes.key_length > KEPT_ROWS):
        return False
    is_plain = request.features.count <= 1 and not (request.spec.soft_cap or call.wanted.bias)
    moves = Moves.of(request).kMovesScores and call.tangents[1].out is not None
    return is_plain and moves and sizes.head_dim <= 64


def _plan(request: Request) -> Plan:
    is_joined, params_type = estimates_deltas(request), "GradientTangentParams"
    channels = (1 + is_joined) * request.sizes.head_dim
    return Plan(
        None if is_joined else tangents.query_tiling(request, "delta_tangent", params_type, 0),
        tangents.query_tiling(request, "query_gradient_tangent", params_type, channels, True),
        backward.divide_work(request, _key_tiling(request), finds_dq=False),
    )


def _suits(request: Request) -> bool:
    """A bias's gradient is added to sums that have every row and column, in no fixed order."""
    is_unordered = request.spec.reproducible and bias_sums.are_shared(request)
    has_sums = request.features.bias is Bias.MATRIX and not is_unordered
    return tangents.suits(request) and (has_sums or not request.call.wanted.bias)


def _launch(call: GpuCall, plan: Plan) -> Gradients:
    assert call.outcome
    scratch, (moved, moved_outcome) = Scratch.of(call, plan.keys), call.tangents
    counter = scratch.buffers["work_counter"]
    assert counter
    sums = key_results.key_sums(call, plan.keys)
    found = key_results.token_gradients(call, bool(sums))
    for buffer in (counter, *(sums if plan.keys.shares_sums else ())):
        call.launches.zero(buffer)
    if call.wanted.bias:
        found = found._replace(bias=bias_sums.allocate(call, np.float32, is_zeroed=True))
    done = KeyPass(found, scratch, has_dq=False, key_sums=sums)
    rows = dict(
        out=call.outcome.out,
        remainder=call.outcome.remainder,
        out_tangent=moved_outcome.out,
        d_out_rows=call.outcome.d_out,
        d_out_tangent_rows=moved_outcome.d_out,
    )
    params: Params = dict(
        stats=call.outcome.stats.address,
        sink_tangents=call.side_or_null(moved.sides.sinks),
        stats_tangent=address_or_null(moved_outcome.stats),
        d_lse=address_or_null(call.outcome.d_lse),
        d_lse_tangent=address_or_null(moved_outcome.d_lse),
        **{name: call.tensor(x) for name, x in rows.items()},
        **done.dq_params(call),
        bias_sums=call.side(found.bias),
    )
    if plan.deltas:
        query_pass.launch(call, plan.deltas, scratch.layout, params)
    config = QueryConfig(
        dq=done.dq_config(call, finds_slopes=False),
        kFindsBias=call.wanted.bias,
        kEstimatesDeltas=plan.deltas is None,
    )
    query_pass.launch(call, plan.queries, config, params)
    key_pass.launch_main(call, plan.keys, done)
    return found


KERNEL = Kernel(
    name="sm90/backward_tangent",
    supports=tangents.SUPPORTS
    | names("d_lse remainder gradient:scale gradient:bias gradient:bias_axes"),
    suits=_suits,
    plan=_plan,
    launch=_launch,
    reads_outputs=estimates_deltas,
)
