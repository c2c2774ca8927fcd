"""Both passes on copies of the listed keys, made for a chunk of queries at a time.

It needs nothing of a back end but dense attention, and JAX can differentiate it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._backends.listed import examples, latent, lists, parts
from jaxflash._backends.listed.lists import Queries, Unique
from jaxflash._backends.protocol import Run
from jaxflash._quantized import Quantized
from jaxflash._spec.call import Call
from jaxflash._spec.dtypes import accumulator_dtype, output_dtype
from jaxflash._spec.operands import Gradients, Operands, Outcome, Results
from jaxflash._values import ceil_div

_CHUNK_ELEMENTS = 2**25  # of copied keys and values


def forward(run: Run, unique: Unique, call: Call, devices: int) -> Results:
    own = parts.apart(call)
    if not call.spec.page_size:  # a gradient sums over the copies in their source's dtype
        key, value = jax.tree.map(lambda x: x.astype(accumulator_dtype(x.dtype)), own.operands[1:3])
        own = replace(own, operands=own.operands._replace(key=key, value=value))

    @jax.checkpoint  # or a gradient would keep every copy
    def of_chunk(carry: None, queries: Queries, query: jax.Array) -> tuple[None, Results]:
        _, chunk = _call_on_copies(own, unique, queries, query)
        return carry, examples.as_queries(run(chunk, devices))

    _, found = _scan(own, of_chunk, None, Queries.of(own), own.operands.query)
    return parts.joined(examples.with_heads_first(found), call)


def backward(run: Run, unique: Unique, call: Call, devices: int) -> Gradients:
    own = parts.apart(call)
    assert own.outcome
    query, *cache, _ = own.operands
    wide, in_order = accumulator_dtype(query.dtype), call.spec.reproducible

    def of_chunk(sums: Any, queries: Queries, query: jax.Array, outcome: Outcome) -> Any:
        keys, chunk = _call_on_copies(own, unique, queries, query)
        per_row = dict(stats=outcome.stats[..., None, :], d_lse=outcome.d_lse)
        outcome = jax.tree.map(lambda x: x[..., None, :, :], outcome)._replace(**per_row)
        dq, dk, dv, *_ = run(replace(chunk, outcome=outcome, wanted=call.wanted), devices)
        terms = (
            [dk, dv] if sums[1] is not None else [latent.key_gradient(dk.astype(wide), dv), None]
        )
        keys = jnp.broadcast_to(keys, dk.shape[:-2])
        return jax.tree.map(partial(_add_copies, in_order, keys), sums, terms), dq[..., 0, :, :]

    zeros = jax.tree.map(lambda x: jnp.zeros((*query.shape[:-3], *x.shape[-3:]), wide), cache)
    outcome = own.outcome._replace(
        stats=own.outcome.stats.swapaxes(-3, -2),
        d_lse=jax.tree.map(lambda x: x.swapaxes(-2, -1)[..., None], own.outcome.d_lse),
    )
    sums, dq = _scan(own, of_chunk, zeros, Queries.of(own), query, outcome)
    dk, dv = jax.tree.map(lambda x: x.astype(query.dtype), sums)
    return parts.joined(Gradients(dq, dk, dv), call)


def _scan(call: Call, body: Callable[..., Any], carry: Any, *per_query: Any) -> tuple[Any, Any]:
    """Over chunks of the queries. Their axis follows the batch axes, and may have size 1."""
    sizes, axis = call.sizes, len(call.sizes.batch_shape)
    copied = math.prod([sizes.batch, lists.longest(call), sizes.kv_heads])
    most = max(_CHUNK_ELEMENTS // (copied * (sizes.head_dim + sizes.value_dim)), 1)
    length = sizes.query_length
    chunks = ceil_div(length, most)
    size = ceil_div(length, chunks)
    if chunks == 1:
        return body(carry, *per_query)

    def split(x: jax.Array) -> jax.Array:
        """Queries past the end have zeros throughout, and so see nothing."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        widths = [(0, (chunks * size - length) * (i == axis)) for i in range(x.ndim)]
        x = jnp.pad(jnp.broadcast_to(x, (*before, length, *after)), widths)
        return jnp.moveaxis(x.reshape(*before, chunks, size, *after), axis, 0)

    def join(x: jax.Array) -> jax.Array:
        x = lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
        return lax.slice_in_dim(x, 0, length, axis=axis)

    carry, found = lax.scan(lambda x, own: body(x, *own), carry, jax.tree.map(split, per_query))
    return carry, jax.tree.map(join, found)


def _call_on_copies(
    call: Call, unique: Unique, queries: Queries, query: jax.Array
) -> tuple[jax.Array, Call]:
    """Gives each query's keys too."""
    keys = queries.blocks(call, unique, 1)[..., : lists.longest(call)]
    copy = partial(_copy, call.spec.reproducible, queries.cache_rows(call, keys))
    key, value = (
        _as_dtype(jax.tree.map(copy, x), output_dtype(query.dtype)) for x in call.operands[1:3]
    )
    sides = examples.sides_of(call, queries, lists.count(keys), keys.shape[-1])
    operands = Operands(query[..., None, :, :].astype(key.dtype), key, value, sides)
    chunk = Call(examples.spec_of(call), operands, reads_stats=call.reads_stats)
    return keys, latent.with_own_values(chunk)


def _as_dtype(x: Any, dtype: Any) -> Any:
    if isinstance(x, Quantized):
        return (x.values.astype(x.scale.dtype) * x.scale).astype(dtype)
    return None if x is None else x.astype(dtype)


def _copy(in_order: bool, rows: jax.Array, x: jax.Array) -> jax.Array:
    """(*batch, queries, n, heads, dim). Copying in order makes the transpose add in order."""

    def of_rows(rows: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x[..., None, :, :, :], rows[..., None, None], -3, mode="clip")

    if not in_order:
        return of_rows(rows)
    copies = lax.map(lambda own: of_rows(own[..., None, :]), jnp.moveaxis(rows, -2, 0))
    return jnp.moveaxis(copies[..., 0, :, :, :], 0, -4)


def _add_copies(in_order: bool, keys: jax.Array, sums: jax.Array, terms: jax.Array) -> jax.Array:
    """A GPU adds to one row in any order, but no clean list names a row twice."""
    terms = terms.astype(sums.dtype)
    if not in_order:
        return lists.add_rows(sums, lax.collapse(keys, -2), lax.collapse(terms, -4, -2))
    by_query = jnp.moveaxis(keys, -2, 0), jnp.moveaxis(terms, -4, 0)
    return lax.scan(lambda x, own: (lists.add_rows(x, *own), None), sums, by_query)[0]
