"""Trains a small GPT on the bytes of a text file, with jaxflash's attention.

    python examples/train_gpt.py [FILE]

`--packed` takes each paragraph as a document, and packs several into each sequence. Segment ids
keep them from seeing each other, and positions restart with each.

`--attention jax` repeats the same seeded run with jax.nn.dot_product_attention.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

if not __package__:  # run as a script
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from examples import batches
from examples.batches import Batch
from examples.gpt import ATTENTIONS, GPT, mean_loss
from examples.text import paragraphs, printable, read_text
from examples.training_options import NO_TUNING, add_option, make_parser, positive_integer

SMOOTHING_STEPS = 20
SAMPLE_CONTEXT = 128

# Each option's help, and its defaults on a CPU and on a GPU.
SIZES = {
    "steps": ("training steps", 300, 300),
    "batch": ("sequences in a step", 8, 16),
    "length": ("bytes in a sequence", 256, 2048),
    "layers": ("transformer blocks", 2, 4),
    "heads": ("attention heads", 4, 8),
    "head-size": ("channels of a head; the model's width is heads times this", 32, 64),
}


def make_batches(text: bytes, options: argparse.Namespace) -> Iterator[Batch]:
    if not options.packed:
        return batches.windows(text, options.batch, options.length, options.seed)
    documents = paragraphs(text)
    rows = batches.lay_out(batches.pack(documents, options.length), options.length)
    print(
        f"Documents: {len(documents):,}, packed into {len(rows.tokens):,} sequences with "
        f"{np.mean(rows.segment_ids < 0):.1%} padding"
    )
    return batches.random_rows(rows, options.batch, options.seed)


def make_optimizer(options: argparse.Namespace) -> optax.GradientTransformation:
    peak, warmup = options.learning_rate, options.steps // 5
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, warmup, options.steps, peak / 10)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def train(model: GPT, data: Iterator[Batch], options: argparse.Namespace) -> list[float]:
    """Trains the model in place, and returns the smoothed loss at each report."""
    graph, weights = nnx.split(model)
    optimizer = make_optimizer(options)
    state = weights, jax.jit(optimizer.init)(weights)

    def loss_of(weights: Any, batch: Batch) -> jax.Array:
        return mean_loss(nnx.merge(graph, weights), batch)

    @functools.partial(jax.jit, compiler_options=NO_TUNING if options.no_tuning else None)
    def train_step(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    # A step whose result is dropped keeps compilation out of the rate.
    started = time.perf_counter()
    jax.block_until_ready(train_step(state, next(data)))
    print(f"Compiled in {time.perf_counter() - started:.1f} s", flush=True)

    losses, smoothed = [], []
    started = time.perf_counter()
    for step in range(1, options.steps + 1):
        state, loss = train_step(state, next(data))
        losses.append(loss)
        # Reading a loss waits for the device, so only reports do.
        if step % options.report_every == 0 or step == options.steps:
            recent = [float(x) for x in jax.device_get(losses[-SMOOTHING_STEPS:])]
            smoothed.append(statistics.fmean(recent))
            rate = step * options.batch * options.length / (time.perf_counter() - started)
            print(
                f"step {step:{len(str(options.steps))}}/{options.steps}  loss {recent[-1]:.4f}  "
                f"smoothed {smoothed[-1]:.4f}  {rate:,.0f} tokens/s",
                flush=True,
            )
    nnx.update(model, state[0])
    return smoothed


def generate(model: GPT, context: np.ndarray, count: int, seed: int) -> bytes:
    """Continues `context`. The window slides and keeps its size, so this compiles once."""
    graph, weights = nnx.split(model)

    @jax.jit
    def next_window(weights: Any, window: jax.Array, index: int) -> jax.Array:
        logits = nnx.merge(graph, weights)(window[None], jnp.arange(len(window))[None])[0, -1]
        key = jax.random.fold_in(jax.random.key(seed), index)
        return jnp.append(window[1:], jax.random.categorical(key, logits / 0.8))

    window, generated = jnp.asarray(context), bytearray()
    for index in range(count):
        window = next_window(weights, window, index)
        generated.append(np.asarray(window)[-1])
    return bytes(generated)


def parse_options(arguments: Sequence[str] | None, on_gpu: bool) -> argparse.Namespace:
    parser = make_parser(__doc__, ATTENTIONS, SIZES, on_gpu)
    option = functools.partial(add_option, parser)
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's library sources")
    parser.add_argument("--packed", action="store_true", help="train on packed documents")
    option("learning-rate", "at its peak", 5e-4 if on_gpu else 2e-3, type=float)
    option("seed", "of the weights, the batches and the sample", 0, type=int)
    option("report-every", "steps between lines of progress", 20, type=positive_integer)
    option("sample", "bytes to generate at the end; 0 for none", 300, type=int)

    options = parser.parse_args(arguments)
    if options.head_size % 2:
        parser.error(f"--head-size must be even, not {options.head_size}")
    if not options.learning_rate > 0:
        parser.error(f"--learning-rate must be above 0, not {options.learning_rate}")
    if options.seed < 0:
        parser.error(f"--seed must not be negative, but is {options.seed}")
    return options


def main(arguments: Sequence[str] | None = None) -> list[float]:
    (device,) = jnp.zeros(()).devices()
    on_gpu = device.platform == "gpu"
    options = parse_options(arguments, on_gpu)
    text = read_text(options.file, options.length)
    data = make_batches(text, options)

    model = nnx.jit(lambda: GPT(options, nnx.Rngs(options.seed)))()
    weight_count = sum(x.size for x in jax.tree.leaves(nnx.state(model)))
    print(
        f"Model: {weight_count:,} weights, {options.layers} layers, {options.heads} heads of "
        f"{options.head_size}, {options.dtype}; {options.batch} x {options.length} tokens a step"
    )
    if options.attention == "jaxflash":
        back_end = f"jaxflash's {'CUDA' if on_gpu else 'C++'} kernels"
    else:
        back_end = "jax.nn.dot_product_attention (XLA)"
    print(f"Attention: {back_end} on {device.device_kind if on_gpu else 'the CPU'}", flush=True)

    smoothed = train(model, data, options)

    if options.sample > 0:
        size = min(options.length, SAMPLE_CONTEXT)
        (context,) = next(batches.windows(text, 1, size, options.seed)).tokens
        print(f"\nSample:\n{printable(generate(model, context, options.sample, options.seed))}\n")
    print(f"Smoothed loss: {smoothed[-1]:.4f}")
    return smoothed


if __name__ == "__main__":
    main()
