"""What the indexer's functions share: their products and their sharding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxflash._rules import meshes
from jaxflash._rules.placement import Placement
from jaxflash._spec.dtypes import accumulator_dtype
from jaxflash._spec.layout import Layout

CHUNK_ELEMENTS = 2**27  # of a step's temporaries: enough that a GPU's launches cost little


def product(axes: str, query: jax.Array, key: jax.Array) -> jax.Array:
    # XLA's default for float32 on a GPU is TF32, which is coarser than the kernels' products.
    precision = lax.Precision.HIGHEST if query.dtype.itemsize > 2 else lax.Precision.DEFAULT
    wide = accumulator_dtype(query.dtype)
    return jnp.einsum(axes, query, key, precision=precision, preferred_element_type=wide)


def in_groups(x: jax.Array, groups: int) -> jax.Array:
    """Splits the third axis, the heads, into (groups, heads of a group)."""
    return x.reshape(*x.shape[:2], groups, x.shape[2] // groups, *x.shape[3:])


def index_scores(products: jax.Array, weights: jax.Array, lists: int) -> jax.Array:
    """Sums (batch, queries, heads, keys) over the heads that share a list."""
    terms = jax.nn.relu(products) * weights[..., None].astype(products.dtype)
    return in_groups(terms, lists).sum(3)


def on_mesh(function: Callable[..., jax.Array], query: Any, key: Any, *others: Any) -> jax.Array:
    """Calls it with one batch size for query and key. Its result is sharded by batch, like them."""

    def on_whole_batch(query: jax.Array, key: jax.Array, *others: Any) -> jax.Array:
        key = jnp.broadcast_to(key, (len(query), *key.shape[1:]))
        return function(*meshes.vary_alike((query, key, *others)))

    result = meshes.automatically(on_whole_batch, query, key, *others)
    if mesh := meshes.explicit_mesh((query, key, others)):
        at = Placement.of(mesh, [query, key], Layout.BTNH)
        lists = at.heads if result.shape[2] > 1 and at.heads == at.key_heads else None
        spec = PartitionSpec(at.batch, at.query_rows, lists)
        result = jax.reshard(result, NamedSharding(mesh, spec))
    return result
