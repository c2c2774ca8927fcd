"""Finds which blocks of scores a mask function shows or hides, one row of blocks at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._functions.evaluate import evaluate, reader
from jaxflash._functions.program import Traced

BLOCK = 64  # query positions, and keys
ANY, ALL = 1, 2  # a block's bits: whether any of its scores count, and whether all do


@partial(jax.jit, static_argnums=1)
def classify(function: Traced, shape: tuple[int, int, int, int]) -> jax.Array:
    """uint8, shaped (batch, heads, rows of blocks, columns of blocks) as given."""
    batch, heads, rows, cols = shape
    sizes = dict(batch=batch, head=heads, query=BLOCK, key=cols * BLOCK)
    ranges = (jnp.arange(size, dtype=jnp.int32) for size in sizes.values())
    arguments = dict(zip(sizes, jnp.ix_(*ranges), strict=True))

    def classify_row(row: jax.Array) -> jax.Array:
        own = arguments | {"query": row * BLOCK + arguments["query"]}
        visible = evaluate(function.program, own, reader(function.arrays))
        visible = jnp.broadcast_to(visible, tuple(sizes.values()))
        blocks = visible.reshape(batch, heads, BLOCK, cols, BLOCK)
        has_any, has_all = (x.astype(jnp.uint8) for x in (blocks.any((2, 4)), blocks.all((2, 4))))
        return ANY * has_any + ALL * has_all

    return jnp.moveaxis(lax.map(classify_row, jnp.arange(rows, dtype=jnp.int32)), 0, 2)
