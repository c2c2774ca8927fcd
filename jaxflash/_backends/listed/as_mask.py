"""Both passes as dense attention, under a mask that is made from the lists."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._backends.listed import latent, lists, parts
from jaxflash._backends.listed.lists import Queries, Unique
from jaxflash._backends.protocol import Run
from jaxflash._masks.nodes import PatternNode
from jaxflash._spec import live
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Gradients, Operands, Results
from jaxflash._values import ceil_div


def bytes_for_each_query(call: Call) -> int:
    block, heads = call.spec.list_block, call.operands.sides.lists.shape[-3]
    return heads * ceil_div(call.sizes.key_length, 8 if block == 1 else block)


def run_pass(run: Run, unique: Unique, call: Call, devices: int) -> Any:
    own = parts.apart(call)
    queries = Queries.of(own)
    found = run(_masked(latent.with_own_values(own), queries.blocks(own, unique)), devices)
    if isinstance(found, Results):
        is_wrong = queries.name_missing_keys(own)
        out = jnp.where(is_wrong[..., None], np.nan, found.out)
        stats = jnp.where(is_wrong[..., None, :, :], np.nan, found.stats)
        found = Results(out, stats, found.remainder)
    elif call.spec.value_dim:
        found = Gradients(found.query, latent.key_gradient(found.key, found.value), None)
    return parts.joined(found, call)


def _masked(call: Call, blocks: jax.Array) -> Call:
    (query, key, value, sides), spec = call.operands, call.spec
    block, length = spec.list_block, call.sizes.key_length
    if block == 1:
        bits = jnp.uint32(1) << (blocks & 31).astype(np.uint32)
        node, mask = PatternNode("Bits"), _sums(blocks >> 5, bits, ceil_div(length, 32))
    else:
        node, mask = PatternNode("Blocks", (1, block)), _is_listed(blocks, ceil_div(length, block))
    nodes = (*spec.pattern, node, PatternNode("Both")) if spec.pattern else (node,)

    # As where keys are gathered, a key that no list names may hold NaN, and so may its query.
    is_key = _is_listed(lax.collapse(blocks, -2), ceil_div(length, block))
    is_key = is_key.repeat(block, -1)[..., :length]
    if sides.live_keys is not None:
        is_key &= live.flags(sides.live_keys[..., 0, :, :, :], length)
    live_queries, live_keys = (
        live.words(x)[..., None, :, :, :] for x in (blocks[..., 0] >= 0, is_key)
    )
    sides = sides._replace(
        lists=None,
        patterns=(*sides.patterns, mask[..., None, None, :, :]),
        live_queries=live_queries,
        live_keys=live_keys,
    )
    spec = replace(spec, list_block=0, pattern=nodes)
    return replace(call, spec=spec, operands=Operands(query, key, value, sides))


def _sums(places: jax.Array, terms: jax.Array, size: int) -> jax.Array:
    return lists.add_rows(jnp.zeros((*places.shape[:-1], size), terms.dtype), places, terms)


def _is_listed(places: jax.Array, size: int) -> jax.Array:
    if places.ndim > 1:
        return jax.vmap(lambda own: _is_listed(own, size))(places)
    return jnp.zeros(size, bool).at[places].set(True, mode="drop", wrap_negative_indices=False)
