"""How a forward fills its tiles, and the card.

A call with few queries only has to read its keys and values once, as fast as memory allows. So the
heads that share them go into one tile, and a long sequence's keys go to several blocks.
"""

from jaxflash._backends.cuda.plan.plans import ForwardPlan, KeySplits, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._values import MAX_SHIFT, ceil_div

_FEW_QUERIES = 16
_MOST_FIXED_WAVES = 8
_LEAST_CHECKED_PAGE, _MOST_CHECKED_PAGES = 16, 16384  # otherwise XLA checks them sooner
_LEAST_KEYS, _BRIEF_KEYS, _MOST_PARTS = 256, 1024, 256
_LEAST_HALVED_TILES, _MOST_WAVES = 20, 24  # otherwise listing and merging cost what is saved
# Fixed parts may not grow with the batch, so there are fewer, and only for the shortest queries.
_FIXED_KEYS, _FIXED_PARTS, _FIXED_QUERIES = 512, 16, 4


def _may_decode(request: Request) -> bool:
    """Whether some sequences may have few queries, however many there are in all."""
    is_mixed = request.spec.page_size > 0 and request.spec.sequences > 1
    return is_mixed or request.is_batch_invariant


def packed_heads(request: Request, tile_q: int) -> int:
    features, length, group = request.features, request.sizes.query_length, request.group
    if features.bias is not Bias.NONE or features.has_dropout or features.has_head_patterns:
        return 1
    most = min(group, tile_q)
    is_draft = request.spec.sequences == 1 and 0 < length <= _FEW_QUERIES
    if is_draft and group * length % tile_q == 0 == tile_q % length:
        most = tile_q // length  # then all a sequence's tiles read its keys at the same time
    heads = max(n for n in range(1, most + 1) if group % n == 0)
    tiles = ceil_div(length, tile_q // heads) * (group // heads)
    is_fuller = tiles < 0.9 * ceil_div(length, tile_q) * group
    # A tile meets all the keys that any of its queries sees, so it should span few queries.
    is_cut = features.has_only_segments or (request.spec.is_banded and not features.count)
    is_cut &= request.card.runs_hopper_kernels and length > tile_q and not features.has_fp8_query
    is_wanted = is_fuller or _may_decode(request) or (is_cut and tile_q % heads == 0)
    return heads if is_wanted and length * heads < MAX_SHIFT else 1


def fits(request: Request, tile_q: int) -> bool:
    """Whether larger tiles of queries would be no fewer."""
    rows = request.sizes.query_length * packed_heads(request, 2 * tile_q)
    return rows <= tile_q and not request.is_batch_invariant


def is_brief(request: Request) -> bool:
    """Whether no item takes as long as the launches that splitting its keys would add."""
    return request.sizes.key_length <= _BRIEF_KEYS and request.spec.sequences == 1


def _tiles(request: Request, tiling: Tiling) -> int:
    """Of queries, over all devices."""
    packs = request.sizes.batch * request.sizes.heads // tiling.packed_heads
    return packs * ceil_div(request.sizes.query_length, tiling.tile_queries)


def waves(request: Request, tiling: Tiling) -> float:
    """Tiles of queries for each block."""
    return _tiles(request, tiling) / (request.multiprocessors(tiling) * request.partition.devices)


def has_fixed_order(request: Request, tiling: Tiling) -> bool:
    """See fixed_item in schedule.cuh. WorkOrder sorts only the last two waves by length."""
    if request.spec.is_ragged or request.features.has_pattern or request.widest > 128:
        return False
    return waves(request, tiling) <= (2 if request.spec.is_banded else _MOST_FIXED_WAVES)


def key_splits(request: Request, tiling: Tiling) -> KeySplits | None:
    splits = _rule(request, tiling)
    if splits is None:
        return None
    key_tiles = ceil_div(request.sizes.key_length, tiling.tile_kv)
    parts = min(splits.most_parts, key_tiles // splits.least_tiles)
    # A share may start anywhere, so the first part and the last may both be short.
    return splits._replace(most_parts=parts + 2 * bool(splits.equal_shares)) if parts > 1 else None


def reads_lengths(request: Request, plan: ForwardPlan) -> bool:
    """Whether the kernels of a decoding call take `Sides.kv_lengths`; see lengths.cuh."""
    splits, sizes, page_size = plan.splits, request.sizes, request.spec.page_size
    if not splits or splits.has_equal_parts or sizes.query_length > plan.launches[0].tile_queries:
        return False
    if splits.equal_shares:  # a warp checks its item's pages before it starts
        return page_size >= _LEAST_CHECKED_PAGE
    return sizes.key_length // page_size <= _MOST_CHECKED_PAGES  # by one block


def _last_wave(request: Request, tiling: Tiling, tiles: int) -> KeySplits | None:
    """Where long, equal items would leave half the card idle at the end, the last are halved."""
    sizes, blocks = request.sizes, request.multiprocessors(tiling)
    key_tiles = ceil_div(sizes.key_length, tiling.tile_kv)
    packs, items = sizes.heads // tiling.packed_heads, ceil_div(tiles, request.partition.devices)
    last = packs * ceil_div(items % blocks, packs)  # all heads are split alike
    is_suited = (
        request.is_even and key_tiles >= _LEAST_HALVED_TILES and tiling.template.is_persistent
    )
    if not (is_suited and 1 < items / blocks < _MOST_WAVES and 0 < last <= blocks / 2):
        return None
    half = key_tiles // 2
    share = ceil_div(last * key_tiles, half)
    return KeySplits(share, 4 * tiles, half, 2, sizes.query_length, halves_last_wave=True)


def _takes_shares(request: Request, tiling: Tiling) -> bool:
    """They give the fewest partial results, but the blocks of a share must divide the card."""
    packs, blocks = request.sizes.heads // tiling.packed_heads, request.multiprocessors(tiling)
    return tiling.takes_shares and blocks // packs * packs >= 0.9 * blocks


def _has_alike_tiles(request: Request, tiling: Tiling) -> bool:
    """Whether the band gives all tiles of queries as many keys."""
    sizes, spec = request.sizes, request.spec
    is_one = sizes.batch == 1 and sizes.query_length <= tiling.tile_queries
    return spec.sequences == 1 and (is_one or not (spec.is_ragged or spec.is_banded))


def _rule(request: Request, tiling: Tiling) -> KeySplits | None:
    sizes, spec, blocks = request.sizes, request.spec, request.multiprocessors(tiling)
    if spec.num_splits:
        return KeySplits(0, 0, 1, spec.num_splits, sizes.query_length)
    if spec.reproducible:
        splits = KeySplits(
            0, 0, ceil_div(_FIXED_KEYS, tiling.tile_kv), _FIXED_PARTS, _FIXED_QUERIES
        )
        return splits if _may_decode(request) or sizes.query_length <= _FIXED_QUERIES else None
    tiles = _tiles(request, tiling)
    all_blocks = blocks * request.partition.devices
    is_scarce = tiles < all_blocks
    is_wide = sizes.key_length >= max(4 * sizes.query_length, 4 * _LEAST_KEYS)
    is_few = _may_decode(request) or sizes.query_length <= _FEW_QUERIES
    gains = _may_decode(request) or (is_wide and (is_few or is_scarce))
    if not gains or (is_brief(request) and not is_scarce):
        return _last_wave(request, tiling, tiles)
    least_tiles = ceil_div(_LEAST_KEYS, tiling.tile_kv)
    if _takes_shares(request, tiling):
        return KeySplits(0, 0, least_tiles, _MOST_PARTS, sizes.query_length, equal_shares=blocks)
    parts = min(all_blocks // tiles, _MOST_PARTS)
    if _has_alike_tiles(request, tiling) and parts * tiles >= 0.9 * all_blocks:  # all run at once
        return KeySplits(0, 0, least_tiles, parts, sizes.query_length, has_equal_parts=True)
    # Prefill gains less from small parts, and its partial results are large.
    shares = (3 * blocks // 2, 32 * blocks) if is_few else (2 * blocks, 2 * blocks)
    return KeySplits(*shares, least_tiles, _MOST_PARTS, sizes.query_length)
