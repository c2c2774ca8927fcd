"""Hopper's backward for lists of blocks, which keeps 64 keys and gathers their queries."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.launch.launch_list import Buffer, Int32
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.work import listed_pass
from jaxflash._backends.listed import lists, parts
from jaxflash._backends.listed.lists import Queries, Unique
from jaxflash._spec import remainders
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Gradients, Operands, Outcome
from jaxflash._values import ceil_div

_TILE, _KEY_BAND = 64, 8
_NO_PAIR = 2**31 - 1
_WINDOW_BYTES = 2**24  # of q, d_out and dq's sums, which should stay in L2
_LEAST_PAIRS = 16  # of a block of keys in a window, or adding to dk and dv would take most time
_RUN_STEPS, _MOST_RUN = 32, 512


class Lists(NamedTuple):
    pairs: Any
    terms: Any


@dataclass(frozen=True, kw_only=True)
class Config:
    kPairHeads: int
    kRunPairs: int
    kBlocks: int = 2
    kFindsSlopes: bool = False


def _suits(request: Request) -> bool:
    fits = request.spec.list_block % _TILE == 0 and request.widest <= 128
    return fits and request.card.runs_hopper_kernels


def _window(request: Request, heads: int) -> int:
    """A power of two, small enough that a pair's number fits an int."""
    sizes = request.sizes
    blocks = ceil_div(sizes.key_length, _TILE)
    fitting = _WINDOW_BYTES // (heads * (6 * sizes.head_dim + 2 * sizes.value_dim))
    least = _LEAST_PAIRS * sizes.key_length // lists.longest(request.call)
    most = min(max(fitting, least), 2 * sizes.query_length - 1, _NO_PAIR // (blocks + 1))
    return 1 << most.bit_length() - 1


def _pairs(call: Call, unique: Unique, window: int) -> jax.Array:
    own = parts.apart(call)
    blocks = Queries.of(own).blocks(own, unique, _TILE)
    *batch, queries, _ = blocks.shape
    widths = [(0, 0)] * len(batch) + [(0, -queries % window), (0, 0)]
    blocks = jnp.pad(blocks, widths, constant_values=-1)
    blocks = blocks.reshape(*batch, ceil_div(queries, window), window, -1)
    pairs = blocks * window + jnp.arange(window, dtype=np.int32)[:, None]
    return lax.sort(lax.collapse(jnp.where(blocks < 0, _NO_PAIR, pairs), -2), is_stable=False)


def _terms(outcome: Outcome, heads: int) -> jax.Array:
    """(*batch, runs of heads, queries, 4 * heads)."""
    out, stats, d_out, d_lse, remainder = outcome
    delta = (remainders.refine(out, remainder) * d_out.astype(np.float32)).sum(-1).swapaxes(-2, -1)
    minus_delta = (-delta if d_lse is None else d_lse - delta)[..., None]
    terms = jnp.concatenate([stats, minus_delta, minus_delta], -1)
    terms = terms.reshape(*terms.shape[:-3], -1, heads, *terms.shape[-2:])
    return lax.collapse(terms.swapaxes(-3, -2), -2)


def _prepare(heads: int, window: int, call: Call, unique: Unique) -> Call:
    assert call.outcome
    *arrays, sides = call.operands
    own = Lists(_pairs(call, unique, window), _terms(call.outcome, heads))
    own = jax.tree.map(lambda x: x[..., None, :, :, :], own)
    operands = Operands._make([*arrays, sides._replace(lists=own, live_queries=None)])
    return replace(call, operands=operands, outcome=Outcome(None, None, call.outcome.d_out))


def _unbanded(sums: jax.Array) -> jax.Array:
    """From BandedSums to (..., bands, rows, channels)."""
    ordered = jnp.einsum("...grlet->...rgelt", sums.reshape(*sums.shape[:-1], -1, 4, 2, 2))
    return lax.collapse(ordered, -4)


def _finish(call: Call, written: list[jax.Array]) -> Gradients:
    query, key, value, sides = call.operands
    dq, *of_keys = map(_unbanded, written)
    dq = lax.collapse(dq.swapaxes(-4, -3), -3, -1)[..., : query.shape[-1]]
    dk, dv = (
        lax.collapse(x, -3, -1).swapaxes(-3, -2)[..., : like.shape[-3], :, : like.shape[-1]]
        for x, like in zip(of_keys, (key, value), strict=True)
    )
    scale = sides.scale[..., 0]
    dq = dq if call.wanted.scale else (dq * scale).astype(query.dtype)
    return Gradients(dq, (dk * scale).astype(key.dtype), dv.astype(value.dtype))


@dataclass(frozen=True, kw_only=True)
class Plan(listed_pass.Plan):
    window: int


def _plan(request: Request) -> Plan:
    sizes, heads = request.sizes, math.gcd(request.group, _TILE)
    window, run = _window(request, heads), min(_RUN_STEPS * _TILE // heads, _MOST_RUN)
    tiles = 3 * _TILE * request.row_bytes(sizes.head_dim, sizes.value_dim) + 2 * _TILE * _TILE
    tiling = Tiling(
        template=listed_pass.template("listed_block_backward", "ListedBlockParams"),
        config=Config(kPairHeads=heads, kRunPairs=run),
        tile_q=_TILE,
        tile_kv=_TILE,
        threads=128,
        shared_bytes=tiles + 8 * 1024,
    )
    prepare = partial(_prepare, heads, window)
    cost = 2.5 * request.group + 4
    return Plan(tiling=tiling, cost=cost, prepare=prepare, finish=_finish, window=window)


def _launch(call: GpuCall, plan: Plan) -> list[Buffer]:
    (query, key, value, sides), sizes, config = call.operands, call.sizes, plan.tiling.config
    assert call.outcome

    def banded(matrices: int, bands: int, rows: int, channels: int) -> Buffer:
        shape = *sizes.batch_shape, matrices, bands, ceil_div(channels, 16), 16 * rows
        sums = call.launches.result(shape, np.float32, -4)
        call.launches.zero(sums)
        return sums

    heads, key_bands = config.kPairHeads, _TILE // _KEY_BAND * ceil_div(sizes.key_length, _TILE)
    sums = dict(
        dq_sums=banded(sizes.heads // heads, sizes.query_length, heads, sizes.head_dim),
        dk_sums=banded(sizes.kv_heads, key_bands, _KEY_BAND, sizes.head_dim),
        dv_sums=banded(sizes.kv_heads, key_bands, _KEY_BAND, sizes.value_dim),
    )
    tensors = dict(q=query, k=key, v=value, d_out=call.outcome.d_out)
    windows, pairs = sides.lists.pairs.shape[-2:]
    call.launches.launch(
        configs.attention_kernel(call, plan.tiling, None),
        call.batch * (call.heads(query) // heads) * windows * ceil_div(pairs, config.kRunPairs),
        dict(
            **{name: call.tensor(x) for name, x in tensors.items()},
            **{name: x.address for name, x in sums.items()},
            **{name: call.side(x) for name, x in sides.lists._asdict().items()},
            window=Int32(plan.window),
            problem=call.problem(),
        ),
    )
    return [*sums.values()]


KERNEL = Kernel(
    name="sm90/listed_block_backward",
    supports=listed_pass.SUPPORTS,
    suits=_suits,
    plan=_plan,
    launch=_launch,
)
