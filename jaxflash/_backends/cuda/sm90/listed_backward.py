"""Hopper's backward for lists of single keys, which keeps one query's heads."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._backends.cuda.jit import source, structs
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.launch.launch_list import Buffer, address_or_null, runs_of
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family
from jaxflash._backends.cuda.work import listed_pass
from jaxflash._backends.listed import lists, parts
from jaxflash._backends.listed.lists import Queries, Unique
from jaxflash._backends.protocol import names
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Gradients, Operands, Outcome, Sides
from jaxflash._values import ceil_div

_ROWS, _KEYS, _SLAB = 64, 32, 64
_MOST_CHANNELS = 576  # whose dq the registers hold
# Bytes of a head's keys and sums. With fewer, keeping blocks together costs about 2%.
_FAR_PAST_L2 = 96 * 2**20
_COST = 270  # where values are not the keys' own channels, which halves the additions


class Lists(NamedTuple):
    keys: Any
    counts: Any


@dataclass(frozen=True, kw_only=True)
class Config:
    kIsLatent: bool
    kFollowsLeader: bool  # see listed/sweeps.cuh
    kBlocks: int
    QueryGradient: str
    kAppliesScale: bool
    kFindsSlopes: bool = False


def _slabs(call: Call) -> int:
    of_values = 0 if call.spec.value_dim else ceil_div(call.sizes.value_dim, _SLAB)
    return ceil_div(call.sizes.head_dim, _SLAB) + of_values


def _shared_bytes(request: Request) -> int:
    rows = _ROWS * request.row_bytes(request.sizes.head_dim, request.sizes.value_dim)
    return rows + 2 * _KEYS * 2 * _SLAB * _slabs(request.call) + 8 * _ROWS * _KEYS + 1024


def _suits(request: Request) -> bool:
    fits = _shared_bytes(request) <= family.SHARED_BYTES and request.widest <= _MOST_CHANNELS
    return fits and request.card.runs_hopper_kernels


def _prepare(call: Call, unique: Unique) -> Call:
    """The lists then hold all of the mask."""
    assert call.outcome
    own, (*arrays, sides) = parts.apart(call), call.operands
    keys = Queries.of(own).blocks(own, unique, 1)[..., None, :, :, :]
    sides = Sides(
        sides.scale, sides.sequences, sinks=sides.sinks, lists=Lists(keys, lists.count(keys))
    )
    _, stats, d_out, d_lse, _ = call.outcome
    return replace(
        call,
        spec=replace(call.spec, pattern=()),
        operands=Operands._make([*arrays, sides]),
        outcome=Outcome(None, stats, d_out, d_lse),
    )


def _in_order(sums: jax.Array) -> jax.Array:
    """Undoes the order of add_slabs()."""
    rows, paired = sums.shape[:-1], sums.shape[-1] // (2 * _SLAB) * 2 * _SLAB
    pairs = sums[..., :paired].reshape(*rows, paired // (2 * _SLAB), 4, 8, 2, 2)
    pairs = jnp.einsum("...wrsh->...swhr", pairs).reshape(*rows, paired)
    last = sums[..., paired:].reshape(*rows, (sums.shape[-1] - paired) // 16, 8, 2)
    return jnp.concatenate([pairs, jax.lax.collapse(last.swapaxes(-2, -1), -3)], -1)


def _finish(call: Call, written: tuple[jax.Array, jax.Array]) -> Gradients:
    (dq, sums), sizes = written, call.sizes
    sums = _in_order(sums).astype(call.operands.query.dtype)
    first_value = _SLAB * ceil_div(sizes.head_dim, _SLAB)
    dv = None if call.spec.value_dim else sums[..., first_value : first_value + sizes.value_dim]
    return Gradients(dq[..., : sizes.head_dim], sums[..., : sizes.head_dim], dv)


def _plan(request: Request) -> listed_pass.Plan:
    call = request.call
    config = Config(
        kIsLatent=call.spec.value_dim > 0,
        kFollowsLeader=call.sizes.key_length * _SLAB * _slabs(call) * (2 + 4) > _FAR_PAST_L2,
        kBlocks=2 if request.widest <= 128 else 1,
        QueryGradient=source.type_name("float32" if call.wanted.scale else call.types[0].dtype),
        kAppliesScale=not call.wanted.scale,
    )
    tiling = Tiling(
        template=listed_pass.template("listed_backward", "ListedBackwardParams"),
        config=config,
        tile_q=min(16 * ceil_div(request.group, 16), _ROWS),
        tile_kv=_KEYS,
        threads=256,
        shared_bytes=_shared_bytes(request),
    )
    cost = ceil_div(request.group, _ROWS) * _COST / (1 + config.kIsLatent)
    return listed_pass.Plan(tiling=tiling, cost=cost, prepare=_prepare, finish=_finish)


def _launch(call: GpuCall, plan: listed_pass.Plan) -> tuple[Buffer, Buffer]:
    (query, key, value, sides), outcome, tiling = call.operands, call.outcome, plan.tiling
    assert outcome
    dq = call.tokens_like(query, call.sizes.head_dim, np.float32 if call.wanted.scale else None)
    sums = call.tokens_like(key, _SLAB * _slabs(call.request.call), np.float32)
    call.launches.zero(sums)
    leads = call.words(2 * structs.words("sm90::Lead")) if tiling.config.kFollowsLeader else None
    if leads:
        call.launches.zero(leads)
    tensors = dict(q=query, k=key, v=value, d_out=outcome.d_out, dq=dq, sums=sums)
    packs = runs_of(tiling.tile_q, call.heads(query) // call.heads(key))
    call.launches.launch(
        configs.attention_kernel(call, tiling, None),
        call.batch * call.heads(key) * call.rows(query) * packs,
        dict(
            **{name: call.tensor(x) for name, x in tensors.items()},
            stats=outcome.stats.address,
            d_lse=address_or_null(outcome.d_lse),
            leads=address_or_null(leads),
            **{name: call.side(x) for name, x in sides.lists._asdict().items()},
            problem=call.problem(),
        ),
    )
    return dq, sums


KERNEL = Kernel(
    name="sm90/listed_backward",
    supports=listed_pass.SUPPORTS | names("value_dim"),
    suits=_suits,
    plan=_plan,
    launch=_launch,
    sees_whole_rows=True,
)
