"""Trains a small vision transformer in Equinox to name shapes, with jaxflash's attention.

    python examples/vit_equinox.py

Nothing is downloaded. The pictures are drawn as training goes: a disc, a ring, a triangle or a
cross, at a random place, size and angle, under noise. No picture is shown twice.
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxflash.equinox import MultiheadAttention

SHAPES = ("disc", "ring", "triangle", "cross")
SIDE, PATCH = 20, 5  # in pixels
WIDTH, HEADS, KEY_HEADS = 64, 4, 2
BATCH, TEST_PICTURES = 64, 1024


def draw_shapes(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns pictures shaped (count, SIDE, SIDE), and each one's index in SHAPES."""

    def uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1))

    # Pixels are complex numbers, in a frame in which the shape is upright and has radius 1.
    axis = np.linspace(-1, 1, SIDE)
    centre = uniform(-0.25, 0.25) + 1j * uniform(-0.25, 0.25)
    z = (axis + 1j * axis[:, None] - centre) * np.exp(2j * np.pi * uniform(0, 1))
    z /= uniform(0.5, 0.75)
    disc = abs(z) < 0.9
    ring = disc & (abs(z) > 0.55)
    triangle = (z.real < 0.5) & (np.sqrt(3) * abs(z.imag) < z.real + 1)
    cross = (abs(z) < 1) & (np.minimum(abs(z.real), abs(z.imag)) < 0.2)
    labels = rng.integers(len(SHAPES), size=count)
    pictures = np.choose(labels[:, None, None], [disc, ring, triangle, cross])
    return (pictures + rng.normal(0, 0.1, pictures.shape)).astype(np.float32), labels


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention: MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    attention_dtype: Any = eqx.field(static=True)

    def __init__(self, attention_dtype: Any, key: jax.Array) -> None:
        for_attention, for_mlp = jax.random.split(key)
        self.attention_norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = MultiheadAttention(HEADS, WIDTH, num_kv_heads=KEY_HEADS, key=for_attention)
        self.mlp_norm = eqx.nn.LayerNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, depth=1, key=for_mlp)
        self.attention_dtype = attention_dtype

    def __call__(self, tokens: jax.Array) -> jax.Array:
        def cast(*heads: jax.Array) -> Any:
            return tuple(x.astype(self.attention_dtype) for x in heads)

        normed = jax.vmap(self.attention_norm)(tokens)
        tokens += self.attention(normed, normed, normed, process_heads=cast)
        return tokens + jax.vmap(self.mlp)(jax.vmap(self.mlp_norm)(tokens))


class VisionTransformer(eqx.Module):
    """Maps one picture to a logit for each shape. All but the attention is float32."""

    embed: eqx.nn.Linear
    positions: jax.Array
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    to_logits: eqx.nn.Linear

    def __init__(self, layers: int, attention_dtype: Any, key: jax.Array) -> None:
        for_embed, for_positions, for_logits, *for_blocks = jax.random.split(key, 3 + layers)
        self.embed = eqx.nn.Linear(PATCH**2, WIDTH, key=for_embed)
        self.positions = 0.1 * jax.random.normal(for_positions, ((SIDE // PATCH) ** 2, WIDTH))
        self.blocks = [Block(attention_dtype, for_block) for for_block in for_blocks]
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.to_logits = eqx.nn.Linear(WIDTH, len(SHAPES), key=for_logits)

    def __call__(self, picture: jax.Array) -> jax.Array:
        patches = picture.reshape(SIDE // PATCH, PATCH, SIDE // PATCH, PATCH).swapaxes(1, 2)
        tokens = jax.vmap(self.embed)(patches.reshape(-1, PATCH**2)) + self.positions
        for block in self.blocks:
            tokens = block(tokens)
        return self.to_logits(self.norm(tokens.mean(0)))


def mean_loss(model: VisionTransformer, pictures: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jax.vmap(model)(pictures)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train(model: VisionTransformer, rng: np.random.Generator, steps: int) -> VisionTransformer:
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0.0, 3e-3, steps // 10, steps))
    moments = eqx.filter_jit(optimizer.init)(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def train_step(model: VisionTransformer, moments: Any, batch: Any) -> Any:
        loss, gradients = eqx.filter_value_and_grad(mean_loss)(model, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return eqx.apply_updates(model, updates), moments, loss

    started = time.perf_counter()
    for step in range(1, steps + 1):
        model, moments, loss = train_step(model, moments, draw_shapes(rng, BATCH))
        if step % 100 == 0 or step == steps:
            print(f"step {step}/{steps}  loss {loss:.4f}  {time.perf_counter() - started:.1f} s")
    return model


def main(arguments: Sequence[str] | None = None) -> float:
    """Returns the share of new pictures that the trained model names rightly."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=800, help="training steps (default: 800)")
    parser.add_argument("--layers", type=int, default=2, help="transformer blocks (default: 2)")
    options = parser.parse_args(arguments)
    for name, count in vars(options).items():
        if count < 1:
            parser.error(f"--{name} must be at least 1, not {count}")

    (device,) = jnp.zeros(()).devices()
    dtype = "bfloat16" if device.platform == "gpu" else "float32"
    print(f"Attention: {dtype} on {device.device_kind}")
    rng = np.random.default_rng(0)
    model = eqx.filter_jit(VisionTransformer)(options.layers, dtype, jax.random.key(0))
    model = train(model, rng, options.steps)

    pictures, labels = draw_shapes(rng, TEST_PICTURES)
    logits = eqx.filter_jit(lambda model, x: jax.vmap(model)(x))(model, pictures)
    accuracy = float(np.mean(np.asarray(logits).argmax(-1) == labels))
    print(f"Accuracy on {TEST_PICTURES} new pictures: {accuracy:.1%} (chance is 25%)")
    return accuracy


if __name__ == "__main__":
    main()
