"""Joins the parts of a kernel's Config. Each part is a dataclass, with the names that C++ reads."""

from dataclasses import dataclass
from typing import Any

from jaxflash._backends.cuda.jit import source
from jaxflash._backends.cuda.jit.source import Instance
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.plan import scoring
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.scoring import Scoring


@dataclass(frozen=True, kw_only=True)
class Elements:
    Element: str
    kHeadDim: int
    kValueDim: int

    @classmethod
    def of(cls, call: GpuCall) -> "Elements":
        count, sizes = call.features.terms, call.sizes
        name = source.type_name(call.operands.query.dtype)
        name = f"Float32Terms<{count}>" if count > 1 else name
        return cls(Element=name, kHeadDim=sizes.head_dim, kValueDim=sizes.value_dim)


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """What lengths.cuh asks of a Config."""

    kReadsLengths: bool = True
    kIsCausal: bool
    kKeysInPage: int

    @classmethod
    def of(cls, call: GpuCall) -> "Lengths | None":
        if call.operands.sides.kv_lengths is None:
            return None
        return cls(kIsCausal=call.spec.is_banded, kKeysInPage=call.spec.page_size)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What every kernel that computes scores has."""

    elements: Elements
    scoring: Scoring
    kTileQ: int
    kTileKv: int
    kThreads: int
    kSharedBytes: int
    kPackedHeads: int


def attention_kernel(
    call: GpuCall, tiling: Tiling, of_pass: Any, wanted_arrays: tuple[int, ...] = ()
) -> Instance:
    common = Attention(
        elements=Elements.of(call),
        scoring=Scoring.of(call.request.call, call.features),
        kTileQ=tiling.tile_q,
        kTileKv=tiling.tile_kv,
        kThreads=tiling.threads,
        kSharedBytes=tiling.shared_bytes,
        kPackedHeads=tiling.packed_heads,
    )
    name, params_type, is_persistent, *_ = tiling.template
    return Instance(
        header=f"{name}.cuh",
        function=name.replace("/", "::"),
        params_type=params_type,
        config=source.members(common, of_pass, tiling.config),
        definitions=scoring.definitions(call.spec, call.features, wanted_arrays),
        waits_itself=is_persistent,  # when it claims work
    )


def helper_kernel(name: str, params_type: str, config: Any, **options: Any) -> Instance:
    return Instance(f"helpers/{name}.cuh", name, params_type, source.members(config), **options)
