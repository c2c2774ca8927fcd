"""Hopper's backward, with the step of narrow.cuh, relay.cuh or wide.cuh in backward/."""

from dataclasses import dataclass, replace

from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import splits
from jaxflash._backends.cuda.plan.plans import BackwardPlan, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._backends.cuda.sm90 import family
from jaxflash._backends.cuda.sm90.family import ROOM
from jaxflash._backends.cuda.work import key_pass
from jaxflash._backends.protocol import names
from jaxflash._values import ceil_div

_LEAST_WIDE_KEYS = 2048  # from which backward/wide.cuh gains by finding dq


@dataclass(frozen=True, kw_only=True)
class Config:
    Step: str  # how the two warpgroups divide a tile
    kKeyStages: int = 1
    kOutStages: int = 2
    kExchanges: int = 2
    kFetchesSums: bool = False  # see sum_turns.cuh
    kHoldsTerms: bool = False  # see backward/narrow.cuh
    kSpreadsStarts: bool = False  # see backward/pipeline.cuh
    kOrdersDq: bool = False  # likewise
    kWalksUp: bool = False  # likewise
    kLoaderRegisters: int = 24
    kBlocks: int | None = None  # that share a multiprocessor, if several do


def tiling(tile_q: int, tile_kv: int, config: Config) -> Tiling:
    resident = config.kBlocks or 1
    return Tiling(
        template=family.template("backward", "BackwardParams"),
        config=config,
        tile_q=tile_q,
        tile_kv=tile_kv,
        threads=128 + 256 // resident,
        shared_bytes=family.shared_bytes(resident),
        resident=resident,
    )


def _fitted_queries(request: Request, most: int) -> int:
    """The tile that pads a short sequence least."""
    if request.features.count or request.spec.sequences > 1:
        return most
    return family.cheapest_tile(request.sizes.query_length, range(most, 63, -16))


def _narrow_queries(request: Request) -> int:
    """The most that the registers hold beside dk and dv in backward/narrow.cuh, or 0."""
    sizes, features, widest = request.sizes, request.features, request.widest
    if features.terms > 1:
        return 64 if widest <= 64 and features.count <= 2 else 32
    if widest <= 64:
        is_light = features.count <= 1 and not features.works_per_score and features.bias_bytes < 4
        return _fitted_queries(request, 128) if is_light else 64
    if widest <= 80 and features.count == 0:
        return _fitted_queries(request, 96)
    if widest <= 128:
        if features.count >= (3 if widest > 96 else 4):
            return 32
        has_more_sums = widest > 96 and (request.call.wanted.slopes or request.call.wanted.arrays)
        return 64 if not has_more_sums else 32 if features.needs_round_tiles else 48
    return 48 if sizes.head_dim + sizes.value_dim <= 320 and features.count == 0 else 0


def _sums_dq(request: Request, tile_kv: int, finds_dq: bool) -> bool:
    """A single tile of keys writes dq straight away."""
    return finds_dq and request.sizes.key_length > tile_kv


def _ordered_tiling(
    request: Request, tile_q: int, tile_kv: int, config: Config, finds_dq: bool
) -> Tiling:
    """With the order in which key tiles add to dq."""
    sums_dq = _sums_dq(request, tile_kv, finds_dq)
    config = replace(
        config,
        kSpreadsStarts=sums_dq and splits.spreads_starts(request),
        kWalksUp=sums_dq and splits.walks_up(request),
        kOrdersDq=sums_dq and request.spec.reproducible,
    )
    return tiling(tile_q, tile_kv, config)


def _narrow_tiling(request: Request, tile_q: int, finds_dq: bool) -> Tiling:
    sizes, features, tile_kv = request.sizes, request.features, 128
    key_row, value_row = request.row_bytes(sizes.head_dim), request.row_bytes(sizes.value_dim)
    exchange = finds_dq * tile_q * tile_kv * 2 * features.terms
    streamed = tile_q * (2 * (key_row + value_row) + tile_kv * features.bias_bytes) + 2 * exchange
    # ROOM allows for 64 rows' terms, and for no line of bias beside them.
    lines = 24 * max(tile_q - 64, 0) + 4 * tile_kv * (features.bias in (Bias.KEYS, Bias.QUERIES))
    spare = ROOM - tile_kv * (2 * key_row + value_row) - streamed - lines
    # With a pattern, one long item may come last to most of its queries.
    sums = 4 * tile_q * 16 * ceil_div(sizes.head_dim, 16)
    fetches_sums = finds_dq and features.has_pattern and sizes.head_dim > 64 and spare >= sums
    is_plain = features.terms == 1 and features.count <= features.has_only_segments
    config = Config(
        Step="sm90::NarrowStep",
        kKeyStages=2 if spare >= 0 else 1,
        kExchanges=3 if finds_dq and spare >= exchange + fetches_sums * sums else 2,
        kFetchesSums=fetches_sums,
        kHoldsTerms=is_plain and tile_q <= 96,
    )
    return _ordered_tiling(request, tile_q, tile_kv, config, finds_dq)


def _relays(request: Request) -> bool:
    """With these options, both groups of backward/relay.cuh would need to know each score."""
    return not (request.features.has_dropout or request.features.has_function)


def _wide_tiling(request: Request, finds_dq: bool) -> Tiling:
    features, widest = request.features, request.widest
    if not finds_dq and _relays(request):
        return tiling(64, 64, Config(Step="sm90::RelayStep", kExchanges=1))
    if widest > 192 and features.count >= 4:
        tile_kv = 32
    elif features.needs_round_tiles or features.has_dropout or features.count >= 2:
        tile_kv = 64
    else:
        tile_kv = 96 if widest <= 192 else 80
    has_room = widest <= 192 or (tile_kv <= 64 and not features.bias_bytes)
    config = Config(Step="sm90::WideStep", kOutStages=2 if has_room else 1)
    return _ordered_tiling(request, 64, tile_kv, config, finds_dq)


def _keys_find_dq(request: Request) -> bool:
    """Otherwise a pass of its own repeats two products."""
    features = request.features
    if request.widest > 128:  # a group's sums would outgrow L2, and options the registers
        pays = _narrow_queries(request) > 0 or request.sizes.key_length >= _LEAST_WIDE_KEYS
        return pays and request.widest <= 192 and request.group == 1 and features.count == 0
    is_crowded = features.terms * request.widest > 128 and features.bias is not Bias.NONE
    # In a fixed order, a pattern's key tiles would wait for unrelated rows.
    is_chained = features.has_pattern and request.spec.reproducible
    return not (is_crowded or is_chained)


def divide_work(request: Request, tiles: Tiling, finds_dq: bool) -> BackwardPlan:
    sums_dq = _sums_dq(request, tiles.tile_kv, finds_dq)
    parts = splits.query_splits(request, tiles, splits.shared_query_bytes(request, sums_dq))
    return BackwardPlan(
        tiling=tiles,
        splits=parts,
        section=splits.section(request, tiles, parts, sums_dq),
        finds_dq=finds_dq,
        sums_dq=sums_dq,
        takes_turns=finds_dq and (not sums_dq or splits.takes_turns(request, tiles)),
        sums_by_channel=tiles.tile_q <= 64,
        keeps_parts_apart=splits.keeps_parts_apart(request, tiles, parts),
        ranks_keys=splits.ranks_keys(request, tiles, parts, sums_dq),
    )


def _suits(request: Request) -> bool:
    return family.suits(request) and (family.may_pair(request) or not request.spec.has_fine_tiles)


def _plan(request: Request) -> BackwardPlan:
    if request.spec.has_fine_tiles:  # adding to dq for so few keys would outweigh the products
        config = Config(Step="sm90::NarrowStep", kBlocks=2)
        return divide_work(request, tiling(64, 64, config), finds_dq=False)
    finds_dq = _keys_find_dq(request)
    if not (tile_q := _narrow_queries(request)):
        return divide_work(request, _wide_tiling(request, finds_dq), finds_dq)
    plan = divide_work(request, _narrow_tiling(request, tile_q, finds_dq), finds_dq)
    return replace(plan, divided=splits.divided_items(request, plan.tiling, plan.splits))


KERNEL = Kernel(
    name="sm90/backward",
    supports=key_pass.SUPPORTS | family.DTYPES | names("has_fine_tiles"),
    suits=_suits,
    plan=_plan,
    launch=key_pass.launch,
)
