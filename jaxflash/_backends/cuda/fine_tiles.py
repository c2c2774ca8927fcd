"""Picks a pass's tiles for a layout of blocks that are smaller than those.

Small tiles skip more of a scattered layout, but are slower on a regular one. Only the device knows
which it is, so the program holds both kernels.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._backends.cuda import device, registry
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.protocol import Run
from jaxflash._masks import Blocks
from jaxflash._masks.kind import fold
from jaxflash._spec.call import Call

_FINE = 64
_LEAST_SCORES = 2**27  # or the choice would take about as long as it saves


class Tiles(NamedTuple):
    """Of one pass."""

    pass_name: str
    rows: int  # small tiles of queries in a large one, which is two small ones wide
    cost: float  # of a score in a small tile, over one in a large tile


FORWARD, BACKWARD = Tiles("forward", 2, 1.8), Tiles("backward", 1, 1.45)


def run_with_best(tiles: Tiles, run: Run, call: Call, devices: int) -> Any:
    sizes, fine = call.sizes, replace(call, spec=replace(call.spec, has_fine_tiles=True))
    scores = sizes.batch * sizes.heads * sizes.query_length * sizes.key_length
    layout = _fine_layout(call) if call.spec.pattern and scores >= _LEAST_SCORES * devices else None
    if layout is None:
        return run(call, devices)
    if not registry.find(tiles.pass_name, Request.of(fine, devices, device.card())):
        return run(call, devices)
    branches = (partial(run, x, devices) for x in (fine, call))
    return jax.lax.cond(_is_scattered(layout, tiles), *branches)


def _fine_layout(call: Call) -> jax.Array | None:
    """In small tiles, that of a `Blocks` which hides its scores whatever the rest says."""

    def of_leaf(kind: type, sizes: tuple[int, ...], operands: list[jax.Array]) -> jax.Array | None:
        if kind is not Blocks or math.gcd(*sizes, 2 * _FINE) != _FINE:
            return None
        return operands[0].repeat(sizes[0] // _FINE, -2).repeat(sizes[1] // _FINE, -1)

    joins = lambda x, y: y if x is None else x, lambda *_: None, lambda _: None
    return fold(call.spec.pattern, call.operands.sides.patterns, of_leaf, *joins)


def _is_scattered(layout: jax.Array, tiles: Tiles) -> jax.Array:
    *leading, rows, cols = layout.shape
    layout = jnp.pad(layout, [(0, 0)] * len(leading) + [(0, rows % tiles.rows), (0, cols % 2)])
    large = layout.reshape(*leading, -1, tiles.rows, layout.shape[-1] // 2, 2)
    counts = large.sum((-3, -1), np.float32)
    return jnp.where(counts > 0, 2 * tiles.rows - tiles.cost * counts, 0).sum() > 0
