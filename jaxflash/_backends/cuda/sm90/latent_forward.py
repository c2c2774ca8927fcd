"""Hopper's forward for latent attention whose output is too wide for one warpgroup."""

from dataclasses import dataclass

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.plans import ForwardPlan, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family
from jaxflash._backends.cuda.work import forward_pass
from jaxflash._backends.protocol import dtypes, names

_TEMPLATE = family.template("latent_forward", "ForwardParams")
_ROWS, _KEYS = 64, 48  # in a tile
_RUN = 16  # keys that one warp loads
_MOST_CHANNELS = 576  # of which shared memory holds three tiles of keys


@dataclass(frozen=True, kw_only=True)
class Config:
    kLoaderRegisters: int
    kLoadsRuns: bool  # by TMA
    kPrefetchesHalves: bool  # see latent/loader.cuh
    kHeldChannels: int  # of the queries, in registers
    kQueryStages: int = 1


def _suits(request: Request) -> bool:
    """Each half of the values, and the rest of the keys, must be whole panels."""
    head_dim = request.sizes.head_dim
    fits = (
        request.spec.value_dim in (384, 512) and head_dim % 64 == 0 and head_dim <= _MOST_CHANNELS
    )
    return fits and request.card.runs_hopper_kernels


def _held_channels(request: Request) -> int:
    """Options need the registers too. At least a panel stays in shared memory."""
    features = request.features
    has_room = features.count <= 1 and not (features.has_pattern or features.has_function)
    return min(384 if has_room else 256, request.sizes.head_dim - 64)


def _prefetches_halves(request: Request) -> bool:
    """Memory bounds a block that has its keys to itself, and products bound more than two."""
    sizes, features = request.sizes, request.features
    is_pair = sizes.heads == 2 * decoding.packed_heads(request, _ROWS) and sizes.kv_heads == 1
    has_runs = request.spec.page_size % _RUN == 0 and not features.has_8_bit_keys
    is_decoding = sizes.query_length * sizes.heads <= 2 * _ROWS * request.spec.sequences
    return is_pair and has_runs and is_decoding and not features.has_pattern


def _plan(request: Request) -> ForwardPlan:
    tiling = Tiling(
        template=_TEMPLATE,
        config=Config(
            kLoaderRegisters=40,
            kHeldChannels=_held_channels(request),
            kLoadsRuns=request.spec.page_size % _RUN == 0,
            kPrefetchesHalves=_prefetches_halves(request),
        ),
        tile_q=_ROWS,
        tile_kv=_KEYS,
        threads=4 * 128,
        shared_bytes=family.SHARED_BYTES,
        packed_heads=decoding.packed_heads(request, _ROWS),
        key_box_rows=_RUN,
        takes_shares=True,
    )
    return ForwardPlan((tiling,), splits=decoding.key_splits(request, tiling))


KERNEL = Kernel(
    name="sm90/latent_forward",
    supports=forward_pass.SUPPORTS - names("bias dropout_rate seeds")
    | dtypes("bfloat16", "float16"),
    suits=_suits,
    plan=_plan,
    launch=forward_pass.launch,
)
