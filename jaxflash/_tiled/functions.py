"""Score and mask functions on one block. Arrays are shaped (heads or 1, 1, size)."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._functions.evaluate import evaluate
from jaxflash._functions.program import Node, Program
from jaxflash._values import with_rank


def run(
    program: Program, arguments: Mapping[str, jax.Array], arrays: Sequence[jax.Array]
) -> jax.Array:
    """Broadcasts to (heads, queries, keys)."""
    return evaluate(program, arguments, partial(_read, arrays))


def new_scores(
    program: Program,
    indices: Mapping[str, jax.Array],
    arrays: Sequence[jax.Array],
    scores: jax.Array,
    visible: jax.Array,
) -> jax.Array:
    """A score that is hidden, or that becomes -inf, adds nothing to any derivative."""
    values = run(
        program, {**indices, "score": lax.stop_gradient(scores)}, lax.stop_gradient(arrays)
    )
    counts = jnp.broadcast_to(visible & (values != -jnp.inf), scores.shape)

    # A cotangent of 0 is not enough, since the function's slope may be infinite or NaN.
    def guard(x: jax.Array) -> jax.Array:
        return jnp.where(counts, x, lax.stop_gradient(x))

    def read(node: Node, offsets: jax.Array) -> jax.Array:
        elements = _read(arrays, node, offsets)
        return guard(elements) if node.is_float else elements

    return jnp.where(counts, evaluate(program, {**indices, "score": guard(scores)}, read), -jnp.inf)


def _read(arrays: Sequence[jax.Array], node: Node, offsets: jax.Array) -> jax.Array:
    rows, offsets = arrays[node.number][:, 0], with_rank(offsets, 3)
    take = partial(jnp.take, mode="clip")
    if len(rows) == 1:
        return take(rows[0], offsets).astype(node.dtype)
    # The backward gives each head its own copy, to find that head's gradient.
    offsets = jnp.broadcast_to(offsets, (len(rows), *offsets.shape[1:]))
    return jax.vmap(take)(rows, offsets).astype(node.dtype)
