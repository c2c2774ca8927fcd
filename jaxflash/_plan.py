"""Tiles and stages for the Hopper kernels. Pure arithmetic on sizes."""

from dataclasses import dataclass

from jaxflash._variant import Sizes, Variant

SHARED_LIMIT = 227 * 1024
_BARRIER_BYTES = 1024
_MULTIPROCESSORS = 132  # a hint only: the kernels are right on any number


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _row_bytes(channels: int) -> int:
    """In shared memory, where rows are padded to panels of 64 channels."""
    return 128 * ceil_div(channels, 64)


@dataclass(frozen=True)
class ForwardPlan:
    tile_q: int
    tile_kv: int
    stages: int
    query_stages: int


@dataclass(frozen=True)
class BackwardPlan:
    wide: bool
    tile_q: int
    tile_kv: int
    stages: int
    out_stages: int
    group_splits: int


def plan_forward(sizes: Sizes, variant: Variant) -> ForwardPlan:
    widest = max(sizes.head_dim, sizes.value_dim)
    if widest <= 64:
        tile_q, tile_kv = 192, 128
    elif widest <= 96:
        tile_q, tile_kv = 192, 96
    elif sizes.value_dim <= 128 and sizes.head_dim <= 192:
        tile_q, tile_kv = 128, 128
    elif widest <= 192:
        tile_q, tile_kv = 128, 112
    else:
        tile_q, tile_kv = 128, 80
    query_bytes = tile_q * _row_bytes(sizes.head_dim)
    stage_bytes = tile_kv * (_row_bytes(sizes.head_dim) + _row_bytes(sizes.value_dim))
    room = SHARED_LIMIT - _BARRIER_BYTES
    query_stages = 2 if 2 * query_bytes + 2 * stage_bytes <= room else 1
    return ForwardPlan(tile_q, tile_kv, 2, query_stages)


def _group_splits(sizes: Sizes, variant: Variant, tile_kv: int) -> int:
    """A block sums a GQA group itself, unless that leaves under two waves of blocks."""
    if variant.reproducible:
        return 1
    group = sizes.heads // sizes.kv_heads
    items = sizes.batch * sizes.kv_heads * ceil_div(sizes.key_length, tile_kv)
    divisors = (n for n in range(1, group + 1) if group % n == 0)
    return next((n for n in divisors if n * items >= 1.9 * _MULTIPROCESSORS), group)


def plan_backward(sizes: Sizes, variant: Variant) -> BackwardPlan:
    widest = max(sizes.head_dim, sizes.value_dim)
    if widest <= 128:
        tile_q = 128 if widest <= 64 else 64
        return BackwardPlan(False, tile_q, 128, 2, 2, _group_splits(sizes, variant, 128))
    tile_kv = 96 if widest <= 192 else 80
    out_stages = 2 if widest <= 192 else 1
    return BackwardPlan(True, 64, tile_kv, 2, out_stages, _group_splits(sizes, variant, tile_kv))
