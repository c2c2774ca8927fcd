"""How the backward pass divides and orders its work, so that it fills the card and fits L2."""

import math

from jaxflash._backends.cuda.plan.plans import BackwardPlan, DividedItems, QuerySplits, Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._masks.kind import kinds_in
from jaxflash._spec.spec import Spec
from jaxflash._values import ceil_div

_L2_SHARE = 12 * 2**20  # of an H100's 50 MB, which holds two copies and several heads at once
_PARTS_IN_L2, _SORTED_IN_L2 = 3 * _L2_SHARE, 45 * 2**20
_ITEM_STEPS = 2  # what starting an item and writing its results cost
_SHARED_SUM_STEPS = 4  # and zeroing and rounding the sums that several items add to
_LEAST_DIVIDED_STEPS, _MOST_WAVES = 32, 32  # otherwise joining the runs costs what is saved
_LEAST_RUN_STEPS, _MOST_RUNS = 4, 4
_FULL_SHARE = 0.88  # an item and a block's work that are this close end at about the same time
_LONG_ROW, _LEAST_REUSED_QUERIES = 4096, 1024
_LEAST_DELAYED_ROW, _LEAST_DELAYED_FULL_ROW = 1536, 1024
_MOST_FINISHED_ELEMENTS = 3 * 128 * 128  # for each block
_PATTERN_QUERIES = 1024  # a guess at how many see a key, which only the device knows
_PACKED_LENGTH = 1024  # likewise for packed sequences, of which many may be empty
_ELEMENTS_APART = 128 * 128  # of dq, that a block computes in 4 µs


def _has_documents(spec: Spec) -> bool:
    """Then items are short, and in no order of length."""
    return spec.sequences > 1 or any(kind._has_documents for kind in kinds_in(spec.pattern))


def _has_level_items(request: Request) -> bool:
    """Whether all the key tiles of an example meet the same queries."""
    spec = request.spec
    return not (spec.is_banded or request.features.has_pattern or spec.sequences > 1)


def _items(request: Request, tiling: Tiling, parts: int = 1) -> int:
    """On one device."""
    sizes = request.sizes
    key_tiles = sizes.batch * sizes.kv_heads * ceil_div(sizes.key_length, tiling.tile_kv)
    return ceil_div(parts * key_tiles, request.partition.devices)


def shared_query_bytes(request: Request, sums_dq: bool) -> int:
    """What a head's key tiles all need in L2: its queries, output gradients and float32 sums."""
    sizes = request.sizes
    if _has_documents(request.spec):  # little is in use at once
        return 0
    operands = sizes.query_length * 2 * request.features.terms * (sizes.head_dim + sizes.value_dim)
    # Without sums, a miss costs no write, and a step lasts long enough to hide some.
    return operands + 4 * sizes.query_length * sizes.head_dim if sums_dq else operands // 2


def query_splits(request: Request, tiling: Tiling, head_bytes: int = 0) -> QuerySplits:
    """A block sums a GQA group itself, unless blocks would be too few, or L2 too small for them."""
    sizes, group, items = request.sizes, request.group, _items(request, tiling)
    key_tiles = ceil_div(sizes.key_length, tiling.tile_kv)
    # One long document's items would otherwise outlast all the others.
    waves = 6 if _has_documents(request.spec) else 1.9
    # Key tiles start at any time, so all the queries of those that run should stay in L2.
    running = request.multiprocessors(tiling) / key_tiles / (2 if request.spec.is_banded else 1)
    is_long = sizes.query_length >= _LEAST_REUSED_QUERIES  # or adding up the parts costs more
    room = _L2_SHARE / (max(running / 2, 1) if is_long else 1)
    for splits in range(1, group):
        fills_gpu = splits * items >= waves * request.multiprocessors(tiling)
        if group % splits == 0 and fills_gpu and group // splits * head_bytes <= room:
            return QuerySplits(splits, 1)
    return QuerySplits(group, _runs_of_queries(request, tiling, group * items))


def _runs_of_queries(request: Request, tiling: Tiling, items: int) -> int:
    """Where items are few and long, the number of runs that ends the last wave soonest."""
    spec, blocks = request.spec, request.multiprocessors(tiling)
    steps = ceil_div(request.sizes.query_length, tiling.tile_q)
    if spec.is_ragged and _has_level_items(request) and blocks <= items < 4 * blocks:
        # Only the device knows how many items there are, so any last wave must be brief.
        return max(min(ceil_div(6 * blocks, items), steps // _LEAST_DIVIDED_STEPS), 1)
    if spec.sequences > 1 or items >= (4 if request.is_even else 1) * blocks:
        return 1

    def cost(runs: int) -> int:
        shared = _SHARED_SUM_STEPS if runs > 1 else 0
        return ceil_div(items * runs, blocks) * (ceil_div(steps, runs) + _ITEM_STEPS) + shared

    return min(range(1, blocks + 1), key=cost)


def keeps_parts_apart(request: Request, tiling: Tiling, splits: QuerySplits) -> bool:
    """That gives a fixed order. It is also faster than adding, as long as the parts stay in L2."""
    sizes = request.sizes
    keys = (
        sizes.batch * sizes.kv_heads * tiling.tile_kv * ceil_div(sizes.key_length, tiling.tile_kv)
    )
    size = 4 * keys * splits.parts * (sizes.head_dim + sizes.value_dim) // request.partition.devices
    return request.spec.reproducible or size <= _PARTS_IN_L2


def _may_reorder_steps(request: Request) -> bool:
    """float32 leaves no registers for it."""
    return request.features.terms == 1 and not request.spec.reproducible


def divided_items(request: Request, tiling: Tiling, splits: QuerySplits) -> DividedItems:
    sizes, spec, blocks = request.sizes, request.spec, request.multiprocessors(tiling)
    items = _items(request, tiling, splits.parts)
    steps = request.group // splits.group_splits * ceil_div(sizes.query_length, tiling.tile_q)
    if not (_may_reorder_steps(request) and steps >= _LEAST_DIVIDED_STEPS and items > blocks):
        return DividedItems()
    if request.is_even and splits.parts == 1:
        return _last_wave(items, blocks)
    is_triangle = spec.is_banded and sizes.query_length == sizes.key_length
    is_known = not (spec.is_ragged or request.features.has_pattern) and splits.query_splits == 1
    return _longest(items, blocks) if is_triangle and is_known else DividedItems()


def divided_rest(request: Request, tiling: Tiling) -> DividedItems:
    """Where each key head is one item, those past the last whole wave. Their runs fill one more."""
    sizes, blocks = request.sizes, request.multiprocessors(tiling)
    waves, rest = divmod(ceil_div(sizes.batch * sizes.kv_heads, request.partition.devices), blocks)
    is_long = ceil_div(sizes.query_length, tiling.tile_q) >= _LEAST_RUN_STEPS * _MOST_RUNS
    if not (request.is_even and is_long and 0 < waves < _MOST_WAVES and 0 < 2 * rest <= blocks):
        return DividedItems()
    return DividedItems(rest, min(blocks // rest, _MOST_RUNS))


def _last_wave(items: int, blocks: int) -> DividedItems:
    if not (items / blocks < _MOST_WAVES and 0 < items % blocks < 0.6 * blocks):
        return DividedItems()
    # Blocks drift apart, so it takes half a wave to even them out.
    return DividedItems(max(items % blocks, blocks // 2), 3)


def _longest(items: int, blocks: int) -> DividedItems:
    """Lengths fall evenly from 1 to 0. The halves come where the others are as short as they."""
    share = items / blocks / 2
    if share > _FULL_SHARE:
        return DividedItems()
    longest_kept = max(_FULL_SHARE * share, 0.5)
    earlier = longest_kept - (1 + longest_kept) / 4
    return DividedItems(round((1 - longest_kept) * items), 2, 0, round(earlier * items))


def takes_turns(request: Request, tiling: Tiling) -> bool:
    """Key tiles that start together go through the queries side by side. One then comes last to
    nearly all, and writing their dq delays it. For a small dq, a launch of its own costs less."""
    sizes, spec = request.sizes, request.spec
    if spec.reproducible or request.features.has_pattern or spec.sequences > 1:
        return True
    elements = sizes.batch * sizes.heads * sizes.query_length * sizes.head_dim
    blocks = request.multiprocessors(tiling) * request.partition.devices
    least = _LEAST_DELAYED_ROW if spec.is_banded else _LEAST_DELAYED_FULL_ROW
    is_long = min(sizes.query_length, sizes.key_length) >= least
    return not is_long or elements > _MOST_FINISHED_ELEMENTS * blocks


def spreads_starts(request: Request) -> bool:
    """Only long rows have enough key tiles side by side for it to matter."""
    is_long = min(request.sizes.query_length, request.sizes.key_length) >= _LONG_ROW
    return is_long and _may_reorder_steps(request) and _has_level_items(request)


def walks_up(request: Request) -> bool:
    """From the diagonal, so that a short row's key tiles do not all wait for one tile's dq."""
    spec = request.spec
    is_plain = not (request.features.has_pattern or spec.sequences > 1 or spec.reproducible)
    return is_plain and spec.is_banded and request.sizes.query_length <= _LONG_ROW // 2


def ranks_keys(request: Request, tiling: Tiling, splits: QuerySplits, has_turns: bool) -> bool:
    """Worth it where only the device knows how long the items are, and a block gets a few."""
    spec, blocks = request.spec, request.multiprocessors(tiling)
    is_few = 1 < _items(request, tiling, splits.parts) / blocks < 12
    is_uneven = spec.is_ragged or request.features.has_pattern
    return is_few and is_uneven and not (has_turns and spec.reproducible)


def section(request: Request, tiling: Tiling, splits: QuerySplits, has_turns: bool = False) -> int:
    """How many heads' key tiles are claimed side by side; see schedule.cuh."""
    sizes, spec, blocks = request.sizes, request.spec, request.multiprocessors(tiling)
    if not has_turns:
        # Four waves give a long document that comes late some company.
        key_tiles = ceil_div(sizes.key_length, tiling.tile_kv)
        return ceil_div(4 * blocks, key_tiles) if _has_documents(spec) else 1
    # Key tiles that take turns should start a few µs apart. Any closer, they spend that time
    # waiting; much further, their sums leave L2.
    is_cut = spec.is_banded or spec.is_ragged
    length = max(sizes.query_length / spec.sequences, min(sizes.query_length, _PACKED_LENGTH))
    queries = length / (2 if is_cut else 1)
    if request.features.has_pattern:
        if not _has_documents(spec):  # tiles may be scattered, and only L2 matters
            return 1
        queries = min(queries, _PATTERN_QUERIES)
    rows = max(queries, tiling.tile_q) * sizes.heads / sizes.kv_heads / splits.parts
    # In a fixed order each waits for the last, and delays add up along a row.
    is_long = sizes.key_length > 16 * tiling.tile_kv
    spacing = (2.0 if is_long else 1.0) if spec.reproducible else 0.5
    heads = math.ceil(blocks * spacing * _ELEMENTS_APART / (rows * max(sizes.head_dim, 64)))
    # Another example's short sequences would come between the key tiles of a long one.
    is_chained = spec.reproducible and spec.sequences > 1
    return min(heads, sizes.kv_heads * splits.parts) if is_chained else heads


def last_waves(request: Request, plan: BackwardPlan) -> int:
    """Of items that are sorted by length, which mixes whole heads; see WorkOrder."""
    if request.is_even:
        return 0
    key_tiles = ceil_div(request.sizes.key_length, plan.tiling.tile_kv)
    blocks = request.multiprocessors(plan.tiling)
    heads = ceil_div(2 * blocks, key_tiles)
    is_long = 2 * key_tiles > blocks  # or one wave would be too few to even the blocks out
    is_large = heads * shared_query_bytes(request, plan.sums_dq) > _SORTED_IN_L2
    return 1 if is_long and is_large else 2


def bias_splits(request: Request, tiling: Tiling, gradient_shape: tuple[int, ...]) -> int:
    """Parts into which the tiles that share one tile of the bias gradient are divided."""
    sizes, kind = request.sizes, request.features.bias
    query_tiles = ceil_div(sizes.query_length, tiling.tile_q)
    key_tiles = ceil_div(sizes.key_length, tiling.tile_kv)
    items = math.prod(gradient_shape[:-2])
    items *= 1 if kind is Bias.KEYS else query_tiles
    items *= 1 if kind is Bias.QUERIES else key_tiles
    sharers = sizes.batch * sizes.heads * query_tiles * key_tiles // items
    return min(ceil_div(2 * request.multiprocessors(tiling), items), ceil_div(sharers, 8))
