"""Runs a call with segment ids as packed sequences, where each id is one run of tokens.

Only the device knows whether it is, so the launch list has both ways; see find_documents.cuh.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Buffer, Int32, Op, Value, apply
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.protocol import dtypes, names, patterns

Results = TypeVar("Results")

# None of these depends on where a document starts.
_SUPPORTS = (
    names("layout fused_kv_heads is_banded is_ragged live_queries live_keys")
    | names("soft_cap slopes sinks value_scale reproducible spare_multiprocessors")
    | names("returns_residual returns_max_logit keeps_remainder")
    | names("has_partial_rows d_lse remainder gradient:scale")
    | patterns("Segments")
    | dtypes("bfloat16", "float16", "float32", "float8_e4m3fn")
)
_LEAST_ELEMENTS, _LEAST_LENGTH = 2**24, 1024  # or the added launches cost what is saved
_MEAN_LENGTH = 192  # much shorter documents do better to share their tiles
_THREADS, _MOST_BLOCKS = 1024, 128


@dataclass(frozen=True, kw_only=True)
class Config:
    kThreads: int = _THREADS
    kHasDeadQueries: bool
    kHasDeadKeys: bool


def pays(request: Request) -> bool:
    """Only persistent kernels have few enough blocks to be skipped in no time."""
    sizes, features = request.sizes, request.features
    is_persistent = request.card.runs_hopper_kernels and features.terms * request.widest <= 256
    elements = sizes.batch * sizes.heads * sizes.query_length * request.widest
    # A reproducible output must not depend on the other examples, whose ids pick the branch.
    is_fixed = request.spec.reproducible and not request.call.outcome
    return (
        features.has_only_segments
        and not is_fixed
        and request.call.needs <= _SUPPORTS
        and is_persistent
        and sizes.query_length == sizes.key_length >= _LEAST_LENGTH
        and elements >= _LEAST_ELEMENTS * request.partition.devices
    )


def launch_both_ways(call: GpuCall, launch: Callable[[GpuCall], Results]) -> Results:
    """Both write the same results; see `GpuCall.once`."""
    sequences = min(call.sizes.query_length // _MEAN_LENGTH + 4, _THREADS)
    table = call.for_each_sequence(sequences, structs.words("Sequence"))
    objections = call.words(_MOST_BLOCKS).address
    blocks = apply(Op.MINIMUM, call.batch, _MOST_BLOCKS)
    _find(call, table, objections, blocks)
    call.launches.begin_branch(objections, blocks)
    launch(_as_packed(call, table))
    call.launches.begin_branch(objections, blocks)
    return launch(call)


def _find(call: GpuCall, table: Buffer, objections: Value, blocks: Value) -> None:
    sides = call.operands.sides
    config = Config(
        kHasDeadQueries=sides.live_queries is not None, kHasDeadKeys=sides.live_keys is not None
    )
    call.launches.launch(
        configs.helper_kernel("find_documents", "DocumentsParams", config),
        blocks,
        dict(
            table=table.address,
            objections=objections,
            sequences=Int32(table.shape[-4]),
            problem=call.problem(),
        ),
    )


def _as_packed(call: GpuCall, table: Buffer) -> GpuCall:
    spec = replace(call.spec, pattern=(), sequences=table.shape[-4], is_ragged=True)
    return call.changed(spec, sequences=table, patterns=(), live_queries=None, live_keys=None)
