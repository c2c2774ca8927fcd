"""Which scores of a block a pattern lets count. It follows pattern.h."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxflash._functions.classify import ALL, ANY, BLOCK
from jaxflash._patterns import SEGMENT_GROUP
from jaxflash._variant import PatternNode


def visible(
    nodes: Sequence[PatternNode],
    sides: Sequence[jax.Array],
    queries: jax.Array,
    keys: jax.Array,
    run_function: Callable[[int], jax.Array],
) -> jax.Array:
    """Broadcasts to (heads, queries, keys).

    `queries` and `keys` are vectors of places in one sequence, and `sides` are that sequence's,
    shaped (heads or 1, rows, cols). `run_function` takes a mask function's number.
    """
    stack: list[jax.Array] = []
    unread = iter(sides)
    for node in nodes:
        if node.kind == "Both":
            stack.append(stack.pop() & stack.pop())
        elif node.kind == "Either":
            stack.append(stack.pop() | stack.pop())
        elif node.kind in ("Function", "ClassifiedFunction"):
            positions, shown = queries + next(unread)[0, 0, 0], run_function(*node.sizes)
            if node.kind == "ClassifiedFunction":
                classes = _classes(next(unread), positions // BLOCK, keys // BLOCK)
                shown = (classes & ALL != 0) | ((classes & ANY != 0) & shown)
            stack.append(shown)
        else:
            stack.append(_leaf(node, next(unread), queries, keys))
    return stack.pop()


def _leaf(node: PatternNode, side: jax.Array, queries: jax.Array, keys: jax.Array) -> jax.Array:
    match node.kind:
        case "Diagonals":
            diagonals = keys - queries[:, None]
            return (diagonals >= side[..., :1]) & (diagonals <= side[..., 1:])
        case "Prefix":
            return keys < side
        case "Chunks":
            (size,) = node.sizes
            return (queries[:, None] + side) // size == keys // size
        case "Segments":
            query_ids, key_ids = (x[:, :SEGMENT_GROUP].ravel() for x in jnp.split(side[0], 2, 1))
            return _take(query_ids, queries[:, None], 0) == _take(key_ids, keys, 0)
        case "Blocks":
            query_size, key_size = node.sizes
            return _take(_take(side, queries // query_size, 1), keys // key_size, 2)
        case "NewTokens":
            (size,) = node.sizes
            places = keys - side[0, 0, 0].astype(jnp.int32)
            is_outside = (queries[:, None] >= size) | (places < 0) | (places >= size)
            return is_outside | _bits(side[..., 1:], queries, places)
        case _:
            return _bits(side, queries, keys)


def _classes(side: jax.Array, rows: jax.Array, cols: jax.Array) -> jax.Array:
    is_known = ((rows >= 0) & (rows < side.shape[1]))[:, None] & (cols < side.shape[2])
    return jnp.where(is_known, _take(_take(side, rows, 1), cols, 2), ANY)


def _bits(rows: jax.Array, queries: jax.Array, keys: jax.Array) -> jax.Array:
    words = _take(_take(rows, queries, 1), keys >> 5, 2)
    return (words >> (keys & 31).astype(jnp.uint32)) & 1 == 1


def _take(values: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """As in side.h, indices past the end repeat the last entry, which broadcasts an axis of 1."""
    return jnp.take(values, indices, axis=axis, mode="clip")
