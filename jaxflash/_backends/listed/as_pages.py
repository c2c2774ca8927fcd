"""A forward that reads the listed keys in place: each query's list is its page table."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._backends.listed import examples, lists, parts
from jaxflash._backends.listed.lists import Queries, Unique
from jaxflash._backends.partition import Partition
from jaxflash._backends.protocol import Run
from jaxflash._masks.nodes import PatternNode
from jaxflash._masks.operands import pack_bits
from jaxflash._spec import live
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Operands, Results

_MANY_QUERIES = 512  # which fill a GPU without split-KV


def suits(call: Call, devices: int) -> bool:
    """To read one head of a cache, it takes the heads for tokens, which XLA could not shard."""
    heads = call.operands.sides.lists.shape[-3]
    is_whole = Partition.of(call, devices).head_groups == 1
    fits = call.sizes.key_length * heads < 2**30
    return not call.spec.page_size or heads == 1 or (is_whole and fits)


def forward(run: Run, unique: Unique, call: Call, devices: int) -> Results:
    count = _count_parts(call, devices)
    own = parts.apart(call, count)
    queries, block = Queries.of(own), call.spec.list_block
    starts = queries.blocks(own, unique) * block
    page_size, pages, cache = _pages(call, own, queries, starts)
    keys = starts.shape[-1] * block

    # A clean list rises, so only its last block can reach past the end.
    last = starts.max(-1, keepdims=True)
    lengths = lists.count(starts) * block - jnp.clip(last + block - queries.end, 0, block)
    sides = examples.sides_of(own, queries, jnp.maximum(lengths, 0), keys)
    sides = sides._replace(page_table=pages[..., None, None, None, :])
    spec = replace(examples.spec_of(call), page_size=page_size)
    if block > 1 and (call.spec.pattern or call.operands.sides.live_keys is not None):
        is_seen = queries.see(own, lists.runs(starts, block, 1))
        bits = pack_bits(is_seen)[..., None, None, None, :]
        sides = sides._replace(patterns=(bits,), live_keys=live.words(is_seen)[..., None, :, :, :])
        spec = replace(spec, pattern=(PatternNode("Bits"),))
    if not call.spec.page_size:  # otherwise it promises the same bits in any batch
        spec = replace(spec, reproducible=False)
    if own.sizes.batch * own.sizes.query_length >= _MANY_QUERIES or spec.reproducible:
        spec = replace(spec, num_splits=spec.num_splits or 1)

    shared = jax.tree.map(lambda x: x[..., None, :, :, :], cache)
    operands = Operands._make([own.operands.query[..., None, :, :], *shared, sides])
    found = run(Call(spec, operands, reads_stats=call.reads_stats), devices)
    return parts.joined(examples.with_heads_first(examples.as_queries(found)), call)


def _count_parts(call: Call, devices: int) -> int:
    """XLA may shard the query heads of a single key head only if each part has its own copy."""
    if call.sizes.kv_heads == 1 and not call.spec.page_size:
        return Partition.of(call, devices).head_groups
    return call.operands.sides.lists.shape[-3]


def _pages(
    call: Call, own: Call, queries: Queries, starts: jax.Array
) -> tuple[int, jax.Array, Any]:
    """The size of a page, each query's table, and the key and value that they number."""
    block, count = call.spec.list_block, own.sizes.batch_shape[-1]
    if not call.spec.page_size:
        return (
            block,
            starts // block,
            jax.tree.map(partial(_paged, block, count), own.operands[1:3]),
        )
    if count == 1:
        size = math.gcd(block, call.spec.page_size)
        return (
            size,
            queries.cache_rows(own, lists.runs(starts, block, size)) // size,
            own.operands[1:3],
        )
    rows = queries.cache_rows(own, lists.runs(starts, block, 1))
    heads = np.arange(count, dtype=np.int32)[:, None, None]
    merged = jax.tree.map(
        lambda x: x.reshape(*x.shape[:-3], 1, -1, 1, x.shape[-1]), call.operands[1:3]
    )
    return 1, rows * count + heads, merged


def _paged(block: int, count: int, x: jax.Array) -> jax.Array:
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(0, -x.shape[-3] % block), (0, 0), (0, 0)])
    return jnp.broadcast_to(x, (*x.shape[:-4], count, *x.shape[-3:]))
