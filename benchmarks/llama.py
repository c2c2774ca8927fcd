"""A Llama-style model's training step, with the attention left to the caller."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.workloads import Workload

LAYERS, WIDENING, LEARNING_RATE = 4, 2.75, 1e-3

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def make_weights(workload: Workload, vocabulary: int) -> dict[str, Any]:
    hidden, shared = (heads * workload.head_size for heads in (workload.heads, workload.key_heads))
    wide = int(WIDENING * hidden)
    layer = dict(q=(hidden, hidden), k=(hidden, shared), v=(hidden, shared), out=(hidden, hidden))
    layer |= dict(gate=(hidden, wide), up=(hidden, wide), down=(wide, hidden))
    shapes, tree = jax.tree.flatten(
        dict(embedding=(vocabulary, hidden), layers=[layer] * LAYERS),
        is_leaf=lambda x: isinstance(x, tuple),
    )
    arrays = (
        0.02 * jax.random.normal(jax.random.key(seed), shape, workload.dtype)
        for seed, shape in enumerate(shapes)
    )
    return jax.tree.unflatten(tree, arrays)


def _normalise(x: jax.Array) -> jax.Array:
    squares = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(squares + 1e-6)).astype(x.dtype)


def _rotate(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, -1)
    rates = 1e4 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * rates
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(turned, -1).astype(x.dtype)


def _loss(weights: dict[str, Any], tokens: jax.Array, attend: Attend, head_size: int) -> jax.Array:
    x = weights["embedding"][tokens]
    for layer in weights["layers"]:
        normal = _normalise(x)
        q, k, v = ((normal @ layer[name]).reshape(*tokens.shape, -1, head_size) for name in "qkv")
        x += attend(_rotate(q), _rotate(k), v).reshape(x.shape) @ layer["out"]
        normal = _normalise(x)
        x += jax.nn.silu(normal @ layer["gate"]) * (normal @ layer["up"]) @ layer["down"]
    logits = (_normalise(x) @ weights["embedding"].T).astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def step(
    weights: dict[str, Any], tokens: jax.Array, attend: Attend, head_size: int
) -> tuple[jax.Array, Any]:
    """Gives one of the first layer's gradients, as a check on all layers, and the new weights."""
    gradients = jax.grad(_loss)(weights, tokens, attend, head_size)
    updated = jax.tree.map(lambda x, gradient: x - LEARNING_RATE * gradient, weights, gradients)
    return gradients["layers"][0]["q"], updated
