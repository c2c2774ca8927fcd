"""Runs a function on every block of queries, so that only one block's scores exist at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._operands import Operands
from jaxflash._tiled import schedule
from jaxflash._tiled.block import Block, Tokens
from jaxflash._variant import Variant, accumulator_dtype

_REVERSE_PASSES = 3


def map_blocks(
    function: Callable[..., Any], operands: Operands, variant: Variant, *per_query: jax.Array
) -> Any:
    """Joins the results of `function(block, *its rows of per_query)`.

    The function's arrays are shaped (queries, heads, any). Out here, they are (*batch, query
    length, heads, any), whatever the layout of the operands is.
    """
    if operands.query.ndim == 3:
        with jax.numpy_rank_promotion("allow"):  # whatever the caller has set
            return _map_element(function, operands, variant, per_query)
    # An operand that the batch shares stays one array.
    batch = operands.query.shape[0]
    axes = jax.tree.map(lambda x: 0 if x.shape[0] == batch else None, operands)
    operands = jax.tree.map(lambda x: x if x.shape[0] == batch else x[0], operands)
    return jax.vmap(lambda element, rows: map_blocks(function, element, variant, *rows), (axes, 0))(
        operands, per_query
    )


def _recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes derivatives compute a block's scores again, rather than keep those of all blocks.

    A reverse pass takes the values that it computes out of one checkpoint, so the next pass over
    them needs another.
    """
    for _ in range(_REVERSE_PASSES):
        function = jax.checkpoint(function, prevent_cse=False)
    return function


def _gather(key: jax.Array, value: Any, table: jax.Array, variant: Variant) -> list[jax.Array]:
    """One sequence's keys and values, in the accumulator's dtype. It follows pages.h."""

    def rows(cache: jax.Array) -> jax.Array:
        pages = cache.reshape(-1, variant.page_size, *cache.shape[1:])
        own = lax.collapse(jnp.take(pages, table, axis=0, mode="clip"), 0, 2)
        return own.astype(accumulator_dtype(cache.dtype))

    keys = rows(key)
    return [keys, keys[..., : variant.value_dim] if value is None else rows(value)]


def _map_element(
    function: Callable[..., Any], operands: Operands, variant: Variant, per_query: Any
) -> Any:
    *arrays, sides = operands
    wide = accumulator_dtype(operands.query.dtype)
    query, key, value = (x.swapaxes(0, 1) if variant.heads_first else x for x in arrays)
    blocks = schedule.plan(len(query), sides.sequences[:, 0, 0])

    # What all blocks share is widened first, so that its gradient is summed in that dtype.
    if not variant.page_size:
        key, value = key.astype(wide), value.astype(wide)
    bias_rows = None
    if sides.bias is not None and sides.bias.shape[2] > 1:  # packed tokens take no bias
        bias_rows, sides = sides.bias[0].swapaxes(0, 1), sides._replace(bias=None)
    elif sides.bias is not None:
        sides = sides._replace(bias=sides.bias.astype(wide))

    @_recomputed
    def run_block(index: jax.Array, places: jax.Array, rows: Any) -> Any:
        own_query, own_bias, others = rows
        own = jax.tree.map(lambda side: side[0 if len(side) == 1 else index], sides)
        if own_bias is not None:
            own = own._replace(bias=own_bias.swapaxes(0, 1))
        sequence = schedule.Sequence.of(own.sequences[0, 0])
        queries = Tokens.within(sequence.query_length, places)
        own_key, own_value = key, value
        if variant.page_size:
            own_key, own_value = _gather(key, value, own.page_table[0, 0], variant)
        key_places = jnp.arange(len(own_key), dtype=jnp.int32) - sequence.key_start
        keys = Tokens.within(sequence.key_length, key_places)
        cleaned = queries.clean(own_query).astype(wide), keys.clean(own_key), keys.clean(own_value)
        block = Block(*cleaned, queries, keys, sequence, own, variant)
        return function(block, *map(queries.clean, others))

    rows = jax.tree.map(blocks.split, (query, bias_rows, per_query))
    results = lax.map(lambda x: run_block(*x), (blocks.sequence, blocks.queries, rows))
    return jax.tree.map(lambda x: blocks.join(x, len(query)), results)
