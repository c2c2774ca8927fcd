"""Trains a one-step picture generator with MeanFlow, and saves a grid of its samples.

    python examples/meanflow.py [PICTURE]

The pictures are discs and squares. A transformer learns the mean velocity between two times on the
path from a picture to noise, so one call takes it all the way back. Its target holds its own
derivative along that path, which is a `jax.jvp` through attention in every step.

`--attention jax` repeats the same seeded run with jax.nn.dot_product_attention.
"""

import argparse
import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from PIL import Image

import jaxflash

if not __package__:  # run as a script
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from examples.training_options import NO_TUNING, add_option, make_parser

ATTENTIONS: dict[str, Any] = {
    "jaxflash": jaxflash.dot_product_attention,
    "jax": jax.nn.dot_product_attention,
}
PATCH, GRID, REPORTS = 2, 8, 10

# Each option's help, and its defaults on a CPU and on a GPU.
SIZES = {
    "steps": ("training steps", 3000, 2000),
    "batch": ("pictures in a step", 32, 64),
    "side": ("pixels along a picture's side", 12, 32),
    "layers": ("transformer blocks", 2, 4),
    "heads": ("attention heads", 2, 4),
    "head-size": ("channels of a head; the model's width is heads times this", 32, 64),
}


def all_pictures(side: int) -> np.ndarray:
    """A disc and a square at every place where they fit. Pixels are -1 or 1."""
    radius = side // 4
    centres = np.mgrid[radius : side - radius + 1, radius : side - radius + 1].reshape(2, -1, 1, 1)
    offsets = np.mgrid[:side, :side][:, None] + 0.5 - centres
    is_inside = [np.hypot(*offsets) < radius, abs(offsets).max(0) < radius]
    return np.where(np.concatenate(is_inside), 1, -1).astype(np.float32)


def waves(x: jax.Array) -> jax.Array:
    angles = x[..., None] * jnp.pi * jnp.arange(1, 5) / 2
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1).reshape(len(x), -1)


class Block(nnx.Module):
    def __init__(self, options: argparse.Namespace, rngs: nnx.Rngs) -> None:
        width = options.heads * options.head_size
        linear = functools.partial(nnx.Linear, dtype=options.dtype, rngs=rngs)
        self.heads, self.attention = options.heads, ATTENTIONS[options.attention]
        self.to_gains = linear(width, 4 * width, kernel_init=nnx.initializers.zeros)
        self.to_qkv = nnx.List([linear(width, width) for _ in range(3)])
        self.from_heads = linear(width, width)
        self.mlp_up, self.mlp_down = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array, times: jax.Array) -> jax.Array:
        gains = jnp.split(1 + self.to_gains(times), 4, -1)
        normal = gains[0] * jax.nn.standardize(x)
        qkv = (to(normal).reshape(*x.shape[:2], self.heads, -1) for to in self.to_qkv)
        x += gains[1] * self.from_heads(self.attention(*qkv).reshape(x.shape))
        return x + gains[3] * self.mlp_down(nnx.gelu(self.mlp_up(gains[2] * jax.nn.standardize(x))))


class Velocity(nnx.Module):
    """The mean velocity from time `start` to `end`, at the noisy picture of the latter."""

    def __init__(self, options: argparse.Namespace, rngs: nnx.Rngs) -> None:
        width = options.heads * options.head_size
        self.from_patches = nnx.Linear(PATCH**2, width, rngs=rngs)
        self.from_places, self.from_times = (nnx.Linear(16, width, rngs=rngs) for _ in range(2))
        self.blocks = nnx.List([Block(options, rngs) for _ in range(options.layers)])
        self.to_patches = nnx.Linear(width, PATCH**2, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, pictures: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
        count, across = len(pictures), pictures.shape[1] // PATCH
        patches = pictures.reshape(count, across, PATCH, across, PATCH).swapaxes(2, 3)
        places = jnp.mgrid[:across, :across].reshape(2, -1).T * 2 / across
        # Slow waves keep the derivative in time, and so the target, small.
        times = self.from_times(waves(jnp.stack([end, end - start], 1) / 4))[:, None]
        x = self.from_patches(patches.reshape(count, across**2, -1)) + times
        x += self.from_places(waves(places))
        for block in self.blocks:
            x = block(x, nnx.silu(times))
        return self.to_patches(x).reshape(patches.shape).swapaxes(2, 3).reshape(pictures.shape)


def mean_flow_loss(model: Velocity, pictures: jax.Array, key: jax.Array) -> jax.Array:
    noise_key, time_key = jax.random.split(key)
    # Clipping gives weight to the one step that sampling takes, from 1 to 0.
    times = jax.random.uniform(time_key, (2, len(pictures)), minval=-0.1, maxval=1.1).clip(0, 1)
    start, end = jnp.sort(times, 0)
    start = jnp.where(jnp.arange(len(pictures)) % 2, start, end)  # half learn the plain velocity
    velocity = jax.random.normal(noise_key, pictures.shape) - pictures
    noisy = pictures + end[:, None, None] * velocity
    mean, change = jax.jvp(
        lambda x, t: model(x, start, t), (noisy, end), (velocity, jnp.ones_like(end))
    )
    target = jax.lax.stop_gradient(velocity - (end - start)[:, None, None] * change)
    return jnp.sqrt(((mean - target) ** 2).mean((1, 2)) + 1e-3).mean()


def train(model: Velocity, pictures: np.ndarray, options: argparse.Namespace) -> None:
    graph, weights = nnx.split(model)
    peak = options.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, options.steps // 20, options.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))

    @functools.partial(jax.jit, compiler_options=NO_TUNING if options.no_tuning else None)
    def train_step(state: Any, number: int) -> tuple[Any, jax.Array]:
        weights, moments = state
        batch_key, key = jax.random.split(jax.random.fold_in(jax.random.key(options.seed), number))
        batch = jax.random.choice(batch_key, pictures, (options.batch,))
        loss, gradients = jax.value_and_grad(
            lambda x: mean_flow_loss(nnx.merge(graph, x), batch, key)
        )(weights)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    state = weights, jax.jit(optimizer.init)(weights)
    jax.block_until_ready(train_step(state, 0))  # which keeps compilation out of the time
    started = time.perf_counter()
    for step in range(1, options.steps + 1):
        state, loss = train_step(state, step)
        if step % -(-options.steps // REPORTS) == 0 or step == options.steps:
            shown, each = float(loss), (time.perf_counter() - started) / step
            print(
                f"step {step}/{options.steps}  loss {shown:.4f}  {1e3 * each:.2f} ms a step",
                flush=True,
            )
    nnx.update(model, state[0])


def generate(model: Velocity, options: argparse.Namespace) -> np.ndarray:
    graph, weights = nnx.split(model)

    @functools.partial(jax.jit, compiler_options=NO_TUNING)
    def one_step(weights: Any) -> jax.Array:
        noise = jax.random.normal(
            jax.random.key(options.seed), (GRID**2, options.side, options.side)
        )
        return noise - nnx.merge(graph, weights)(noise, jnp.zeros(GRID**2), jnp.ones(GRID**2))

    return np.asarray(one_step(weights)).clip(-1, 1)


def distance_to_nearest(samples: np.ndarray, pictures: np.ndarray) -> float:
    """As a mean over pixels and samples, from 0 for a true picture to 1 for its negative."""
    return float(np.mean([abs(pictures - x).mean((1, 2)).min() / 2 for x in samples]))


def save(samples: np.ndarray, path: Path) -> None:
    framed = np.pad(samples, [(0, 0), (1, 1), (1, 1)])
    side = framed.shape[1]
    grid = framed.reshape(GRID, GRID, side, side).swapaxes(1, 2).reshape(GRID * side, -1)
    Image.fromarray((127.5 * (grid + 1)).astype(np.uint8).repeat(3, 0).repeat(3, 1)).save(
        path, "PNG"
    )


def parse_options(arguments: Sequence[str] | None, on_gpu: bool) -> argparse.Namespace:
    parser = make_parser(__doc__, ATTENTIONS, SIZES, on_gpu)
    option = functools.partial(add_option, parser)
    parser.add_argument(
        "picture",
        nargs="?",
        type=Path,
        default="meanflow.png",
        help="a PNG file to write (default: meanflow.png)",
    )
    option("learning-rate", "at its peak", 2e-3 if on_gpu else 5e-3, type=float)
    option("seed", "of the weights, the batches and the samples", 0, type=int)

    options = parser.parse_args(arguments)
    if options.side % PATCH or options.side < 4:
        parser.error(f"--side must be even and at least 4, not {options.side}")
    if not options.learning_rate > 0:
        parser.error(f"--learning-rate must be above 0, not {options.learning_rate}")
    if options.picture.is_dir() or not options.picture.parent.is_dir():
        parser.error(f"{options.picture} must name a file in a folder that exists")
    return options


def main(arguments: Sequence[str] | None = None) -> np.ndarray:
    (device,) = jnp.zeros(()).devices()
    options = parse_options(arguments, device.platform == "gpu")
    pictures = all_pictures(options.side)
    model = nnx.jit(lambda: Velocity(options, nnx.Rngs(options.seed)))()
    print(
        f"{options.attention} on {device.device_kind}: {options.layers} layers, {options.heads} "
        f"heads of {options.head_size}, {options.dtype}; {options.batch} x "
        f"{(options.side // PATCH) ** 2} tokens a step",
        flush=True,
    )
    train(model, pictures, options)
    samples = generate(model, options)
    save(samples, options.picture)
    print(f"Saved {len(samples)} samples in {options.picture}")
    print(f"Distance to the nearest true picture: {distance_to_nearest(samples, pictures):.1%}")
    return samples


if __name__ == "__main__":
    main()
