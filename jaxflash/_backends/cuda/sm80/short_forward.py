"""The forward for short sequences, on every card."""

from dataclasses import dataclass

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.plans import ForwardPlan, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm80 import family, short
from jaxflash._backends.cuda.work import forward_pass
from jaxflash._values import ceil_div

_TEMPLATE = short.template("short_forward", "ForwardParams")


@dataclass(frozen=True, kw_only=True)
class Config:
    kRunChannels: int
    kBlocks: int
    kExamples: int


def _rows(request: Request) -> tuple[int, int]:
    """Of a tile, and the heads that it packs."""
    most = 128 if request.sizes.key_length > 64 else 64
    heads = decoding.packed_heads(request, most)
    tiles = ceil_div(request.sizes.query_length, most // heads)
    return short.padded(heads * ceil_div(request.sizes.query_length, tiles)), heads


def _registers(request: Request, keys: int, run: int, heads: int) -> float:
    terms, count = request.features.terms, request.features.count
    count -= request.features.bias_bytes == 2  # which is added straight from where it is held
    scoring = keys / 2 * (1 + 0.3 * count) + 4 * count
    mixing = terms * keys / 4 + run / 2 * (1 + request.spec.keeps_remainder / 2)
    others = (
        48 + 12 * (heads > 1) + 24 * request.features.is_exact + family.extra_registers(request)
    )
    return others + short.bias_registers(request, keys) + max(scoring, mixing)


def _tiling(request: Request) -> Tiling:
    sizes, (rows, heads) = request.sizes, _rows(request)
    keys, channels = short.padded(sizes.key_length), short.padded(sizes.value_dim)
    widest_run = 32 if request.features.terms > 1 else 64
    run = max(n for n in range(16, widest_run + 1, 16) if channels % n == 0)
    room = short.tile_bytes(request, rows, sizes.head_dim)
    room += short.tile_bytes(request, keys, sizes.head_dim, sizes.value_dim)
    blocks = sizes.heads // heads * ceil_div(sizes.query_length, rows // heads)
    examples = short.examples_in_turn(request, blocks, room)
    room = min(examples, 2) * room + short.work_bytes(examples)
    resident = short.resident_blocks(request, 2 * rows, room, _registers(request, keys, run, heads))
    return Tiling(
        template=_TEMPLATE,
        config=Config(kRunChannels=run, kBlocks=resident, kExamples=examples),
        tile_q=rows,
        tile_kv=keys,
        threads=2 * rows,
        shared_bytes=room,
        packed_heads=heads,
        examples_in_turn=examples,
    )


def _suits(request: Request) -> bool:
    return short.is_short(request) and short.is_busy(request, _tiling(request).config.kBlocks)


KERNEL = Kernel(
    name="sm80/short_forward",
    supports=(forward_pass.SUPPORTS | forward_pass.PEAKS | family.DTYPES) - short.LACKS,
    suits=_suits,
    plan=lambda request: ForwardPlan((_tiling(request),)),
    launch=forward_pass.launch,
    reads_float32=True,
)
