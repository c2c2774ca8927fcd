"""Replaces some tokens of a cache, without a copy of it.

The cache keeps its four axes throughout: once it is sharded, XLA copies it to reshape a result.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash import _sharding
from jaxflash._variant import FP8

# To scatter into an array of these, XLA on a CPU widens all of it. jax 0.11 spares bfloat16.
_WIDENED = FP8, jnp.bfloat16


def store(pages: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    """Puts `new[i]` at the page and row `slots[i]`, or drops it if that page is past the last."""
    function = _store_narrow if pages.dtype in _WIDENED else _scatter
    return function(*_sharding.vary_alike((pages, slots, new)))


def _scatter(pages: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    return pages.at[slots[:, 0], slots[:, 1]].set(new, mode="drop")


def _one_by_one(pages: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    is_dropped = slots[:, 0] >= len(pages)
    order = jnp.argsort(is_dropped)

    def store_one(step: jax.Array, pages: jax.Array) -> jax.Array:
        token = order[step]
        corner = jnp.unstack(jnp.pad(slots[token], (0, 2)))
        return lax.dynamic_update_slice(pages, new[token][None, None], corner)

    return lax.fori_loop(0, jnp.sum(~is_dropped), store_one, pages)


# Transformations see the scatter. Under vmap, each step of the loop would be one.
@jax.custom_batching.custom_vmap
def _by_platform(pages: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    return lax.platform_dependent(pages, slots, new, cpu=_one_by_one, default=_scatter)


@_by_platform.def_vmap
def _batch(size: int, is_mapped: list[bool], *arguments: jax.Array) -> tuple[jax.Array, bool]:
    return jax.vmap(_scatter, [0 if x else None for x in is_mapped])(*arguments), True


@jax.custom_jvp
def _store_narrow(pages: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    return _by_platform(pages, slots, new)


@_store_narrow.defjvp
def _jvp(primals: Any, tangents: Any) -> Any:
    return jax.jvp(_scatter, primals, tangents)
