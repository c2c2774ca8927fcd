"""Tiles and stages for the Hopper kernels. Pure arithmetic on sizes."""

import enum
import math
from dataclasses import dataclass

from jaxflash._operands import Sides
from jaxflash._values import ceil_div
from jaxflash._variant import Partition, Sizes, Variant

SHARED_LIMIT = 227 * 1024
_ROOM = 224 * 1024  # for tiles; the rest holds barriers, work items and values for each row
# Hints only: the kernels are right on any card.
_MULTIPROCESSORS = 132
_L2_SHARE = 12 * 2**20  # of 50 MB, which holds two copies and several heads at once


def _row_bytes(channels: int) -> int:
    """In shared memory, where rows are padded to panels of 64 channels."""
    return 128 * ceil_div(channels, 64)


class Bias(enum.Enum):
    """What a bias varies with. The values name the kinds in sm90/bias.cuh."""

    NONE = "NoBias"
    KEYS = "KeyBias"
    QUERIES = "QueryBias"
    MATRIX = "MatrixBias"


def _needs_exact_tanh(variant: Variant) -> bool:
    """The hardware's is off by up to 1e-5, times the cap: too much for a float32 residual."""
    return variant.soft_cap is not None and (variant.returns_residual or variant.soft_cap > 64)


@dataclass(frozen=True)
class Features:
    """The options that are compiled into a kernel."""

    bias: Bias = Bias.NONE
    bias_bytes: int = 0  # for each score, in shared memory
    has_pattern: bool = False
    has_cap: bool = False
    has_exact_cap: bool = False
    has_slopes: bool = False
    has_dropout: bool = False

    @classmethod
    def of(cls, variant: Variant, sides: Sides) -> "Features":
        if sides.bias is None:
            bias = Bias.NONE
        else:
            rows, cols = sides.bias.shape[-2:]
            bias = Bias.KEYS if rows == 1 else Bias.QUERIES if cols == 1 else Bias.MATRIX
        return cls(
            bias=bias,
            bias_bytes=sides.bias.dtype.itemsize if bias is Bias.MATRIX else 0,
            has_pattern=bool(variant.pattern),
            has_cap=variant.soft_cap is not None,
            has_exact_cap=_needs_exact_tanh(variant),
            has_slopes=sides.slopes is not None,
            has_dropout=sides.seeds is not None,
        )

    @property
    def count(self) -> int:
        """Each one takes registers."""
        flags = self.has_pattern, self.has_cap, self.has_slopes, self.has_dropout
        return sum(flags) + (self.bias is not Bias.NONE)

    @property
    def needs_round_tiles(self) -> bool:
        """Tiles of 64 or 128 line up with a mask's blocks and words, and with a bias's panels."""
        return self.has_pattern or self.bias is Bias.MATRIX


@dataclass(frozen=True)
class QueryPlan:
    tile_q: int
    tile_kv: int
    query_stages: int
    key_stages: int
    value_stages: int
    query_shift: int = 0


@dataclass(frozen=True)
class BackwardPlan:
    wide: bool
    tile_q: int
    tile_kv: int
    out_stages: int
    group_splits: int
    section: int
    sums_dq: bool
    query_pass: QueryPlan | None  # if dq has a kernel of its own


@dataclass(frozen=True)
class BiasGradientPlan:
    tile_q: int
    tile_kv: int
    stages: int
    splits: int


def _forward_tiles(sizes: Sizes, variant: Variant, features: Features) -> tuple[int, int]:
    """The largest that the registers hold."""
    widest = max(sizes.head_dim, sizes.value_dim)
    # Three groups are about an eighth faster than two, but pad short sequences more.
    padded = {tile: tile * ceil_div(sizes.query_length, tile) for tile in (128, 192, 256)}
    # Adding a bias leaves two groups waiting on their own instructions, which four groups hide.
    only_bias = features.count == 1 and features.bias_bytes == 2
    if widest <= 64 and only_bias and not variant.is_banded and padded[256] == padded[128]:
        return 256, 64
    if widest <= 96 and features.count == 0 and padded[192] <= 1.13 * padded[128]:
        return 192, 128 if widest <= 64 else 96
    if sizes.value_dim <= 128 and sizes.head_dim <= 192 and features.count <= 3:
        return 128, 128
    if features.needs_round_tiles or features.count > 3:
        return 128, 64
    return 128, 112 if widest <= 192 else 80


def plan_forward(sizes: Sizes, variant: Variant, features: Features) -> QueryPlan:
    tile_q, tile_kv = _forward_tiles(sizes, variant, features)
    query_bytes = tile_q * _row_bytes(sizes.head_dim)
    key_bytes = _row_bytes(sizes.head_dim) + _row_bytes(sizes.value_dim)
    key_bytes += tile_q * features.bias_bytes
    while query_bytes + 2 * tile_kv * key_bytes > _ROOM:
        tile_kv //= 2
    query_stages = 2 if 2 * query_bytes + 2 * tile_kv * key_bytes <= _ROOM else 1
    # Tiles that count from the end leave the partial one first: under a causal mask, the cheapest.
    may_shift = not (variant.is_ragged or features.has_pattern or features.bias is not Bias.NONE)
    shift = -sizes.query_length % tile_q if may_shift else 0
    return QueryPlan(tile_q, tile_kv, query_stages, 2, 2, shift)


def _plan_query_gradient(sizes: Sizes, features: Features) -> QueryPlan:
    tile_q = 128
    tile_kv = 128 if sizes.head_dim <= 128 and features.count <= features.has_pattern else 64
    key_row, value_row = _row_bytes(sizes.head_dim), _row_bytes(sizes.value_dim)

    def room_left(query_stages: int, key_stages: int, value_stages: int) -> int:
        bias = 2 * tile_q * _row_bytes(tile_kv * features.bias_bytes // 2)
        keys = tile_kv * (key_stages * key_row + value_stages * value_row)
        return _ROOM - query_stages * tile_q * (key_row + value_row) - keys - bias

    while room_left(1, 2, 1) < 0:
        tile_kv //= 2
    choices = (2, 3, 2), (1, 3, 2), (1, 2, 2), (1, 2, 1)
    return QueryPlan(tile_q, tile_kv, *next(x for x in choices if room_left(*x) >= 0))


def _backward_tiles(sizes: Sizes, features: Features) -> tuple[int, int]:
    widest = max(sizes.head_dim, sizes.value_dim)
    if widest <= 64:
        per_score = features.has_cap or features.has_slopes or features.has_dropout
        is_light = features.count <= 1 and not per_score
        return 128 if is_light and features.bias_bytes < 4 else 64, 128
    if widest <= 128:
        return 32 if features.count >= (3 if widest > 96 else 4) else 64, 128
    if widest > 192 and features.count >= 4:
        return 64, 32
    if features.needs_round_tiles or features.has_dropout or features.count >= 2:
        return 64, 64
    return 64, 96 if widest <= 192 else 80


def _has_documents(variant: Variant) -> bool:
    """Then items are short, and in no order of length."""
    return variant.sequences > 1 or any(node.kind == "Segments" for node in variant.pattern)


def _prefers_query_pass(sizes: Sizes, variant: Variant, features: Features) -> bool:
    """A pass of its own repeats two products, and spares dq's float32 sums and their turns."""
    if max(sizes.head_dim, sizes.value_dim) > 128:
        return True
    if variant.reproducible and features.has_pattern:  # unrelated rows would wait for each other
        return True
    mean_keys = sizes.key_length / 2 if variant.is_banded else sizes.key_length
    break_even = (12 if variant.reproducible else 5.5) * sizes.head_dim
    return features.count == 0 and variant.sequences == 1 and mean_keys <= break_even


def _group_splits(
    sizes: Sizes, variant: Variant, partition: Partition, key_tiles: int, sums_dq: bool
) -> int:
    """A block sums a GQA group itself, unless blocks would be too few, or L2 too small for them."""
    # The heads of a single key head may themselves be sharded.
    group = sizes.heads // max([sizes.kv_heads, *partition.groups[-1:]])
    items = ceil_div(sizes.batch * sizes.kv_heads * key_tiles, partition.devices)
    # What a head's key tiles share: its queries, output gradients and float32 sums. Little of it is
    # in use at once within documents, or where turns hold blocks with the same queries together.
    head_bytes = sizes.query_length * ((2 + 4 * sums_dq) * sizes.head_dim + 2 * sizes.value_dim)
    if _has_documents(variant) or (variant.reproducible and sums_dq and not variant.is_windowed):
        head_bytes = 0
    for splits in range(1, group):
        fills_gpu = splits * items >= 1.9 * _MULTIPROCESSORS
        if group % splits == 0 and fills_gpu and group // splits * head_bytes <= _L2_SHARE:
            return splits
    return group


def _section(variant: Variant, key_tiles: int, steps: int, takes_turns: bool) -> int:
    """How many heads' key tiles are claimed side by side; see schedule.cuh."""
    # Four waves give a long document that comes late some company.
    section = ceil_div(4 * _MULTIPROCESSORS, key_tiles) if _has_documents(variant) else 1
    if not takes_turns:
        return section
    # Key tiles that take turns should start two steps apart, or they spend that time waiting.
    mean_steps = steps / 2 if variant.is_banded else steps
    return max(section, math.ceil(2 * _MULTIPROCESSORS / mean_steps))


def plan_backward(
    sizes: Sizes, variant: Variant, features: Features, partition: Partition
) -> BackwardPlan:
    tile_q, tile_kv = _backward_tiles(sizes, features)
    widest = max(sizes.head_dim, sizes.value_dim)
    key_tiles = ceil_div(sizes.key_length, tile_kv)
    # Where one key tile meets every query, its dq is final.
    meets_all = not (variant.is_banded or variant.is_ragged or features.has_pattern)
    is_final = meets_all and key_tiles == 1 and widest <= 128
    has_query_pass = not is_final and _prefers_query_pass(sizes, variant, features)
    sums_dq = not (is_final or has_query_pass)
    splits = _group_splits(sizes, variant, partition, key_tiles, sums_dq)
    steps = ceil_div(sizes.query_length, tile_q) * (sizes.heads // sizes.kv_heads // splits)
    return BackwardPlan(
        wide=widest > 128,
        tile_q=tile_q,
        tile_kv=tile_kv,
        out_stages=2 if widest <= 192 or (tile_kv <= 64 and not features.bias_bytes) else 1,
        group_splits=splits,
        section=_section(variant, key_tiles, steps, variant.reproducible and sums_dq),
        sums_dq=sums_dq,
        query_pass=_plan_query_gradient(sizes, features) if has_query_pass else None,
    )


def plan_bias_gradient(
    sizes: Sizes, features: Features, bias_shape: tuple[int, ...]
) -> BiasGradientPlan:
    is_light = features.count == 1 and features.bias_bytes < 4
    tile_q, tile_kv = 128, 128 if is_light else 64
    stages = (_ROOM - tile_q * tile_kv * features.bias_bytes) // (128 * (tile_q + tile_kv))
    query_tiles = ceil_div(sizes.query_length, tile_q)
    key_tiles = ceil_div(sizes.key_length, tile_kv)
    items = math.prod(bias_shape[:-2])
    items *= 1 if features.bias is Bias.KEYS else query_tiles
    items *= 1 if features.bias is Bias.QUERIES else key_tiles
    sharers = sizes.batch * sizes.heads * query_tiles * key_tiles // items
    splits = min(ceil_div(2 * _MULTIPROCESSORS, items), ceil_div(sharers, 8))
    return BiasGradientPlan(tile_q, tile_kv, stages, splits)
