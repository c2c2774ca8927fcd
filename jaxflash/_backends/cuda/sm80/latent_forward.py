"""The forward for latent attention with at most 16 rows to a sequence, on every card."""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.plans import ForwardPlan, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm80 import family
from jaxflash._backends.cuda.work import forward_pass
from jaxflash._backends.protocol import dtypes, names

_TEMPLATE = family.template("latent_forward", "ForwardParams")
_ROWS, _TEAM_WARPS = 16, 4
_STAGE_BYTES, _WORK_BYTES = 4736, 2048  # the first is a KeySlice's; the kernel asserts the total
_SHAPES = (2, 4), (2, 3), (1, 4)  # teams, and their stages


@dataclass(frozen=True, kw_only=True)
class Config:
    kKeyStages: int


def _suits(request: Request) -> bool:
    """A token's scale multiplies its weight, which would take that out of float16's range."""
    spec, sizes, features = request.spec, request.sizes, request.features
    fits = spec.value_dim == 512 and sizes.head_dim in (512, 576) and features.count <= 1
    is_few = sizes.query_length * request.group <= _ROWS * spec.sequences and request.group <= _ROWS
    has_range = request.call.operands.query.dtype == jnp.bfloat16 or not features.has_token_scales
    return fits and is_few and has_range and not request.is_batch_invariant


def _plan(request: Request) -> ForwardPlan:
    keys = 32 if request.features.has_8_bit_keys else 16

    def room(teams: int, stages: int) -> int:
        return teams * _TEAM_WARPS * (stages * _STAGE_BYTES + 2 * 4 * _ROWS * keys) + _WORK_BYTES

    teams, stages = next(x for x in _SHAPES if room(*x) <= request.card.shared_limit)
    tiling = Tiling(
        template=_TEMPLATE,
        config=Config(kKeyStages=stages),
        tile_q=_ROWS,
        tile_kv=keys,
        threads=32 * _TEAM_WARPS * teams,
        shared_bytes=room(teams, stages),
        packed_heads=decoding.packed_heads(request, _ROWS),
        takes_shares=True,
    )
    return ForwardPlan((tiling,), splits=decoding.key_splits(request, tiling))


KERNEL = Kernel(
    name="sm80/latent_forward",
    supports=forward_pass.SUPPORTS - names("bias dropout_rate seeds score_function")
    | dtypes("bfloat16", "float16"),
    suits=_suits,
    plan=_plan,
    launch=forward_pass.launch,
)
