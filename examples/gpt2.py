"""GPT-2 as plain functions of its weights. The caller supplies the attention."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

Weights = dict[str, jax.Array]
# (layer, query, key, value) -> output. Each array is shaped (tokens, heads, dim).
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    context: int  # the most tokens in a sequence
    vocabulary: int
    end_token: int
    norm_epsilon: float = 1e-5


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every weight, by its name in the published checkpoints."""
    width = config.width
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    parts = {f"h.{layer}.{x}": block[x] for layer in range(config.layers) for x in block}
    parts["ln_f"] = (width,)
    return {
        "wte.weight": (config.vocabulary, width),
        "wpe.weight": (config.context, width),
        **{f"{name}.weight": shape for name, shape in parts.items()},
        **{f"{name}.bias": shape[-1:] for name, shape in parts.items()},
    }


def hidden_states(
    config: Config, weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend
) -> jax.Array:
    """A row for each token. Only `attend` mixes rows, so they may be of different sequences."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=config.norm_epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for layer in range(config.layers):
        projected = linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        query, key, value = jnp.unstack(projected.reshape(len(x), 3, config.heads, -1), axis=1)
        x += linear(f"h.{layer}.attn.c_proj", attend(layer, query, key, value).reshape(x.shape))
        expanded = linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        x += linear(f"h.{layer}.mlp.c_proj", jax.nn.gelu(expanded, approximate=True))
    return norm("ln_f", x)


def next_token_logits(weights: Weights, hidden: jax.Array) -> jax.Array:
    return jnp.einsum("tw,vw->tv", hidden, weights["wte.weight"])
