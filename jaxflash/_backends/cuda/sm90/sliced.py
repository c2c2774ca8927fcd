"""What Hopper's passes over wide heads share: two launches for each panel of queries.

See sliced/pipeline.cuh and sliced/panel.cuh.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import Int32, Op, Params, Unset, apply
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.sm90 import family
from jaxflash._values import ceil_div

ROWS, DEPTH = 128, 64  # of a product, and of its stages

# The scratch holds 2^15 queries' probs, or half as many with d_scores, within these bytes. But with
# fewer tiles than the least, the second kernel would have too few items.
_QUERIES, _LEAST_BYTES, _MOST_BYTES, _LEAST_TILES = 2**15, 2**27, 2**29, 32
_KEY_PARTS = 8  # twice as many where tiles are few


@dataclass(frozen=True, kw_only=True)
class Config:
    kTileBytes: int
    kSliceChannels: int  # at most


class Panels(NamedTuple):
    tile_kv: int
    tile_bytes: int
    key_tiles: int
    key_parts: int
    heads: int  # in each, counted over the whole batch
    slots: int  # tiles of queries, of each head
    has_whole_groups: bool  # of heads that share keys


def suits(request: Request) -> bool:
    """A stage must not reach into a float32's next term."""
    sizes, terms = request.sizes, request.features.terms
    is_aligned = terms == 1 or sizes.head_dim % DEPTH == sizes.value_dim % DEPTH == 0
    return request.card.runs_hopper_kernels and terms * request.widest > 256 and is_aligned


def plane_bytes(request: Request, tile_kv: int) -> int:
    return 2 * request.features.terms * ROWS * tile_kv


def _all_slots(request: Request) -> int:
    return request.slots(request.sizes.query_length, ROWS)


def _evenly(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, most))


def panels(request: Request, tile_kv: int, tile_bytes: int, group: int) -> Panels:
    """Each has whole runs of `group` heads, if one fits."""
    sizes, slots = request.sizes, _all_slots(request)
    key_tiles = ceil_div(sizes.key_length, tile_kv)
    room = min(max(2 * _QUERIES * sizes.key_length, _LEAST_BYTES), _MOST_BYTES)
    # Room is counted in weights alone, so that the statistics do not cost a panel a whole head.
    weights = tile_bytes - tile_bytes % plane_bytes(request, tile_kv)
    tiles = max(room // (key_tiles * weights), _LEAST_TILES)
    heads = sizes.batch * sizes.heads
    parts = _KEY_PARTS * (2 if min(tiles, heads * slots) <= _LEAST_TILES else 1)
    rows = tile_kv, tile_bytes, key_tiles, min(ceil_div(key_tiles * tile_kv, 256), parts)
    if tiles < slots * group:
        return Panels(*rows, _evenly(heads, max(tiles // slots, 1)), _evenly(slots, tiles), False)
    return Panels(*rows, group * _evenly(heads // group, tiles // (slots * group)), slots, True)


def tiling(name: str, params_type: str, plan: Panels, slice_channels: int = 256) -> Tiling:
    return Tiling(
        template=family.template(f"sliced_{name}", params_type),
        config=Config(kTileBytes=plan.tile_bytes, kSliceChannels=slice_channels),
        tile_q=ROWS,
        tile_kv=plan.tile_kv,
        threads=384,
        shared_bytes=family.SHARED_BYTES,
        key_box_rows=DEPTH,
        query_box_rows=DEPTH,
    )


def launch(
    call: GpuCall, plan: Panels, tilings: list[Tiling], config: Any, before: Params, after: Params
) -> None:
    """The panel's own parameters lie between the others."""
    kernels = [configs.attention_kernel(call, x, config, call.wanted.arrays) for x in tilings]
    heads = range(0, call.sizes.batch * call.sizes.heads, plan.heads)
    launches = list(
        itertools.product(heads, range(0, _all_slots(call.request), plan.slots), kernels)
    )
    counters = call.words(len(launches))
    call.launches.zero(counters)
    weights = call.words(plan.heads * plan.slots * plan.key_tiles * plan.tile_bytes // 4)
    of_all: Params = dict(
        panel_alignment=Unset(0, 64),
        weights=weights.address,
        key_tiles=Int32(plan.key_tiles),
        key_parts=Int32(plan.key_parts),
        head_count=Int32(plan.heads),
        slot_count=Int32(plan.slots),
    )
    blocks = call.grid(tilings[0], call.request.card.multiprocessors)
    for number, (head, slot, kernel) in enumerate(launches):
        counter = apply(Op.ADD, counters.address, 4 * number)
        own: Params = dict(counter=counter, first_head=Int32(head), first_slot=Int32(slot))
        if number == 0:
            call.launches.launch(kernel, blocks, {**before, **of_all, **own, **after})
        else:
            call.launches.launch_alike(kernel, blocks, own)
