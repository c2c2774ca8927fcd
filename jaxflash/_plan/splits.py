"""How the backward pass divides and orders its work, so that it fills the card and fits L2."""

import math

from jaxflash._plan.plans import Tiling
from jaxflash._plan.request import Bias, Request
from jaxflash._values import ceil_div
from jaxflash._variant import Variant

_L2_SHARE = 12 * 2**20  # of an H100's 50 MB, which holds two copies and several heads at once


def _has_documents(variant: Variant) -> bool:
    """Then items are short, and in no order of length."""
    return variant.sequences > 1 or any(node.kind == "Segments" for node in variant.pattern)


def shared_query_bytes(request: Request, sums_dq: bool) -> int:
    """What a head's key tiles all use: its queries, output gradients and float32 sums."""
    sizes, variant = request.sizes, request.variant
    # Little is in use at once within documents, or where turns hold blocks together.
    if _has_documents(variant) or (variant.reproducible and sums_dq and not variant.is_windowed):
        return 0
    operands = 2 * request.features.terms * (sizes.head_dim + sizes.value_dim)
    return sizes.query_length * (operands + 4 * sums_dq * sizes.head_dim)


def group_splits(request: Request, tiling: Tiling, head_bytes: int = 0) -> int:
    """A block sums a GQA group itself, unless blocks would be too few, or L2 too small for them."""
    sizes, partition, group = request.sizes, request.partition, request.group
    key_tiles = ceil_div(sizes.key_length, tiling.tile_kv)
    items = ceil_div(sizes.batch * sizes.kv_heads * key_tiles, partition.devices)
    for splits in range(1, group):
        fills_gpu = splits * items >= 1.9 * request.card.multiprocessors
        if group % splits == 0 and fills_gpu and group // splits * head_bytes <= _L2_SHARE:
            return splits
    return group


def section(request: Request, tiling: Tiling, splits: int, takes_turns: bool = False) -> int:
    """How many heads' key tiles are claimed side by side; see schedule.cuh."""
    sizes, variant, blocks = request.sizes, request.variant, request.card.multiprocessors
    # Four waves give a long document that comes late some company.
    key_tiles = ceil_div(sizes.key_length, tiling.tile_kv)
    heads = ceil_div(4 * blocks, key_tiles) if _has_documents(variant) else 1
    if not takes_turns:
        return heads
    # Key tiles that take turns should start two steps apart, or they spend that time waiting.
    steps = ceil_div(sizes.query_length, tiling.tile_q) * (sizes.heads // sizes.kv_heads // splits)
    mean_steps = steps / 2 if variant.is_banded else steps
    return max(heads, math.ceil(2 * blocks / mean_steps))


def bias_splits(request: Request, tiling: Tiling, gradient_shape: tuple[int, ...]) -> int:
    """Parts into which the tiles that share one tile of the bias gradient are divided."""
    sizes, kind = request.sizes, request.features.bias
    query_tiles = ceil_div(sizes.query_length, tiling.tile_q)
    key_tiles = ceil_div(sizes.key_length, tiling.tile_kv)
    items = math.prod(gradient_shape[:-2])
    items *= 1 if kind is Bias.KEYS else query_tiles
    items *= 1 if kind is Bias.QUERIES else key_tiles
    sharers = sizes.batch * sizes.heads * query_tiles * key_tiles // items
    return min(ceil_div(2 * request.card.multiprocessors, items), ceil_div(sharers, 8))
