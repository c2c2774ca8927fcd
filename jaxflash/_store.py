"""Replaces some rows of a large array, without a copy of it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash import _sharding
from jaxflash._variant import FP8

# To scatter into an array of these, XLA on a CPU widens all of it. jax 0.11 spares bfloat16.
_WIDENED = FP8, jnp.bfloat16


def store_rows(rows: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    """Puts `new[i]` at `rows[slots[i]]`, or drops it if that slot is `len(rows)`."""
    store = _store_narrow if rows.dtype in _WIDENED else _scatter
    return store(*_sharding.vary_alike((rows, slots, new)))


def _scatter(rows: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    return rows.at[slots].set(new, mode="drop")


def _one_by_one(rows: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    is_dropped = slots == len(rows)
    order = jnp.argsort(is_dropped)

    def store(step: jax.Array, rows: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(rows, new[order[step]], slots[order[step]], 0)

    return lax.fori_loop(0, jnp.sum(~is_dropped), store, rows)


# Transformations see the scatter. Under vmap, each step of the loop would be one.
@jax.custom_batching.custom_vmap
def _by_platform(rows: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    return lax.platform_dependent(rows, slots, new, cpu=_one_by_one, default=_scatter)


@_by_platform.def_vmap
def _batch(size: int, is_mapped: list[bool], *arguments: jax.Array) -> tuple[jax.Array, bool]:
    return jax.vmap(_scatter, [0 if x else None for x in is_mapped])(*arguments), True


@jax.custom_jvp
def _store_narrow(rows: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    return _by_platform(rows, slots, new)


@_store_narrow.defjvp
def _jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(_scatter, primals, tangents)
