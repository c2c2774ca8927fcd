"""Readies a call for compiled kernels: how XLA may divide it, and what its examples may share."""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._quantized import Quantized
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Operands


class Partition(NamedTuple):
    """How XLA may still divide a call over devices after it is lowered; see custom_call.py."""

    devices: int = 1
    groups: tuple[int, ...] = ()  # the most parts of each batch axis, and then of the heads

    @classmethod
    def of(cls, call: Call, devices: int) -> "Partition":
        sizes = call.sizes
        axes = *sizes.batch_shape, sizes.kv_heads if sizes.kv_heads > 1 else sizes.heads
        if call.spec.page_size:  # groups that shared a cache would each get a copy of it
            axes = *call.types[1].shape[:-3], sizes.kv_heads
        if call.spec.fused_kv_heads:  # a group of its heads would lack their keys
            axes = *sizes.batch_shape, 1
        groups = tuple(math.gcd(size, devices) for size in axes)
        parts = min(math.prod(groups), devices)
        return cls(parts, groups) if parts > 1 else cls()

    @property
    def head_groups(self) -> int:
        return self.groups[-1] if self.groups else 1


def with_simple_sharing(call: Call) -> Call:
    batch_shape = call.sizes.batch_shape
    examples = *batch_shape, call.spec.sequences

    def limited(operands: Operands) -> Operands:
        query, key, value, sides = operands
        cache = _with_one_batch(key), _with_one_batch(value)
        key, value = jax.tree.map(lambda x: _limit_sharing(x, batch_shape), cache)
        sides = jax.tree.map(lambda x: _limit_sharing(x, examples), sides)
        return Operands(query, key, value, sides)

    tangents = call.tangents and (limited(call.tangents[0]), call.tangents[1])
    return replace(call, operands=limited(call.operands), tangents=tangents)


def _with_one_batch(cache: Any) -> Any:
    """The kernels find a token's scale by its values' entry, but vmap may map either alone."""
    if not isinstance(cache, Quantized):
        return cache
    rows = jnp.broadcast_shapes(*(x.shape[:-1] for x in cache))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*rows, x.shape[-1])), cache)


def _limit_sharing(x: jax.Array, examples: tuple[int, ...]) -> jax.Array:
    """Copies `x` along leading axes until side.h's Sharing can describe it.

    That allows two runs of axes that are not shared. Only nested vmaps can need more.
    """
    axes = [axis for axis, size in enumerate(examples) if size > 1]
    runs = itertools.groupby(axes, lambda axis: x.shape[axis] > 1)
    own_starts = [next(run) for is_own, run in runs if is_own]
    whole = own_starts[-2] if len(own_starts) > 1 else 0
    return jnp.broadcast_to(x, (*examples[:whole], *x.shape[whole:]))
