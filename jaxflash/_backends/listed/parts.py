"""Gives each run of heads a place on one more batch axis, so that the heads left share one list."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._spec.call import Call
from jaxflash._spec.operands import Gradients, Operands, Results


def apart(call: Call, parts: int = 0) -> Call:
    """What all the heads share has size 1 along the new axis, which is the last.

    By default there is a part for each of a query's lists.
    """
    parts = parts or call.operands.sides.lists.shape[-3]

    def split(tree: Any, head_axis: int, own_axes: int = 3) -> Any:
        return jax.tree.map(partial(_split, parts, head_axis, own_axes), tree)

    *arrays, sides = call.operands
    operands = Operands._make([*split(arrays, -2), split(sides, -3, 4)])
    if outcome := call.outcome:
        per_row = dict(stats=split(outcome.stats, -3), d_lse=split(outcome.d_lse, -2, 2))
        outcome = split(outcome._replace(stats=None, d_lse=None), -2)._replace(**per_row)
    return replace(call, operands=operands, outcome=outcome)


def joined(found: Results | Gradients, call: Call) -> Any:
    """The results of `call`, from those of its parts."""
    if isinstance(found, Results):
        out, remainder = jax.tree.map(_join_tokens, (found.out, found.remainder))
        stats = jax.lax.collapse(found.stats, -4, -2)
        return Results(out, stats, remainder)

    def of_keys(x: jax.Array) -> jax.Array:
        return x.sum(-4, x.dtype) if call.sizes.kv_heads == 1 else _join_tokens(x)

    return Gradients(_join_tokens(found.query), *jax.tree.map(of_keys, found[1:3]))


def _split(parts: int, head_axis: int, own_axes: int, x: jax.Array) -> jax.Array:
    axis = x.ndim + head_axis
    count = parts if x.shape[axis] > 1 else 1
    shape = *x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]
    return jnp.moveaxis(x.reshape(shape), axis, x.ndim - own_axes)


def _join_tokens(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x.swapaxes(-4, -3), -3, -1)
