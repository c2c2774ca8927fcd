"""Trains a small GPT on the bytes of a text file, with jaxflash's attention.

    python examples/train_gpt.py [FILE]

`--attention jax` repeats the same seeded run with jax.nn.dot_product_attention.
"""

import argparse
import codecs
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxflash

Attention = Callable[..., jax.Array]

# The two take the same arguments, so nothing else in this file depends on the choice.
ATTENTIONS: dict[str, Attention] = {
    "jaxflash": jaxflash.dot_product_attention,
    "jax": jax.nn.dot_product_attention,
}

VOCABULARY = 256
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


def rotate_by_position(x: jax.Array) -> jax.Array:
    """Rotary position embedding of a (batch, length, heads, dim) array."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 10_000 ** (-np.arange(half) / half)
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    first, second = x[..., :half], x[..., half:]
    rotated = jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
    return rotated.astype(x.dtype)


def linear(inputs: int, outputs: int, dtype: str, rngs: nnx.Rngs) -> nnx.Linear:
    init = nnx.initializers.normal(0.02)
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, dtype=dtype, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, options: argparse.Namespace, rngs: nnx.Rngs) -> None:
        width, dtype = options.heads * options.head_size, options.dtype
        self.heads = options.heads
        self.attention = ATTENTIONS[options.attention]
        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.to_qkv = linear(width, 3 * width, dtype, rngs)
        self.from_heads = linear(width, width, dtype, rngs)
        self.mlp_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.mlp_up = linear(width, 4 * width, dtype, rngs)
        self.mlp_down = linear(4 * width, width, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.to_qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        query, key, value = jnp.unstack(qkv, axis=2)
        query, key = rotate_by_position(query), rotate_by_position(key)
        attended = self.attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.reshape(x.shape))
        return x + self.mlp_down(nnx.gelu(self.mlp_up(self.mlp_norm(x))))


class GPT(nnx.Module):
    """Weights and the residual stream are float32; products are in `options.dtype`."""

    def __init__(self, options: argparse.Namespace, rngs: nnx.Rngs) -> None:
        width = options.heads * options.head_size
        self.embed = nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(options, rngs) for _ in range(options.layers)))
        self.norm = nnx.RMSNorm(width, dtype=options.dtype, rngs=rngs)
        self.to_logits = linear(width, VOCABULARY, options.dtype, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.to_logits(self.norm(self.blocks(self.embed(tokens)))).astype(jnp.float32)


def read_tokens(path: Path | None, length: int) -> np.ndarray:
    """The text's bytes. Exits with a message unless they fill a sequence and its next byte."""
    if path is None:
        library = Path(sysconfig.get_path("stdlib"))
        name = f"Python's library in {library}"
        text = b"".join(source.read_bytes() for source in sorted(library.glob("*.py")))
    else:
        name = str(path)
        try:
            text = narrow_wide_unicode(path.read_bytes())
        except OSError as error:
            sys.exit(f"Cannot read {name}: {error.strerror}. Name a text file, or none at all.")
    if not text:
        sys.exit(f"{name} is empty. Name a file with more than {length} bytes of text.")
    if len(text) <= length:
        sys.exit(
            f"{name} has only {len(text)} bytes, but --length {length} needs {length + 1}. "
            "Name a longer file, or lower --length."
        )
    print(f"Text: {name}, {len(text):,} bytes")
    return np.frombuffer(text, np.uint8)


def narrow_wide_unicode(text: bytes) -> bytes:
    """Turns UTF-16 and UTF-32, whose bytes are largely zeros, into UTF-8, and drops its mark."""
    # UTF-32 goes first, since its little-endian mark starts with that of UTF-16.
    if text.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return text.decode("utf-32", "replace").encode()
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return text.decode("utf-16", "replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)


def random_windows(
    tokens: np.ndarray, count: int, size: int, rng: np.random.Generator
) -> np.ndarray:
    starts = rng.integers(len(tokens) - size + 1, size=count)
    return tokens[starts[:, None] + np.arange(size)].astype(np.int32)


def make_optimizer(options: argparse.Namespace) -> optax.GradientTransformation:
    peak, warmup = options.learning_rate, options.steps // 5
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, warmup, options.steps, peak / 10)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


def train(model: GPT, tokens: np.ndarray, options: argparse.Namespace) -> list[float]:
    """Trains the model in place, and returns the smoothed loss at each report."""
    graph, weights = nnx.split(model)
    optimizer = make_optimizer(options)
    state = weights, optimizer.init(weights)

    def loss_of(weights: Any, windows: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, weights)(windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    @jax.jit
    def train_step(state: Any, windows: jax.Array) -> tuple[Any, jax.Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, windows)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    # A step whose result is dropped keeps compilation out of the rate.
    started = time.perf_counter()
    shape = options.batch, options.length + 1
    jax.block_until_ready(train_step(state, np.zeros(shape, np.int32)))
    print(f"Compiled in {time.perf_counter() - started:.1f} s", flush=True)

    rng = np.random.default_rng(options.seed)
    losses, smoothed = [], []
    started = time.perf_counter()
    for step in range(1, options.steps + 1):
        state, loss = train_step(state, random_windows(tokens, *shape, rng))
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
        logits = nnx.merge(graph, weights)(window[None])[0, -1]
        key = jax.random.fold_in(jax.random.key(seed), index)
        return jnp.append(window[1:], jax.random.categorical(key, logits / 0.8))

    window, generated = jnp.asarray(context), bytearray()
    for index in range(count):
        window = next_window(weights, window, index)
        generated.append(np.asarray(window)[-1])
    return bytes(generated)


def printable(text: bytes) -> str:
    """A young model emits broken UTF-8 and control codes, which must not reach the terminal."""
    decoded = text.decode("utf-8", "replace").replace("\r\n", "\n")
    shown = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in decoded)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "replace").decode(encoding)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def parse_options(arguments: Sequence[str] | None, on_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def option(name: str, meaning: str, default: Any, **settings: Any) -> None:
        described = f"{meaning} (default here: {default})"
        parser.add_argument(f"--{name}", default=default, help=described, **settings)

    parser.add_argument("file", nargs="?", type=Path, help="default: Python's library sources")
    option("attention", "whose attention to use", "jaxflash", choices=ATTENTIONS)
    for name, (meaning, cpu_size, gpu_size) in SIZES.items():
        option(name, meaning, gpu_size if on_gpu else cpu_size, type=positive_integer)
    dtypes = ["bfloat16"] if on_gpu else ["float32", "bfloat16"]
    option("dtype", "of the products", dtypes[0], choices=dtypes)
    option("learning-rate", "at its peak", 5e-4 if on_gpu else 2e-3, type=float)
    option("seed", "of the weights, the batches and the sample", 0, type=int)
    option("report-every", "steps between lines of progress", 20, type=positive_integer)
    option("sample", "bytes to generate at the end; 0 for none", 300, type=int)

    options = parser.parse_args(arguments)
    if options.head_size % 2 or options.head_size > 256:
        parser.error(f"--head-size must be even and at most 256, not {options.head_size}")
    if not options.learning_rate > 0:
        parser.error(f"--learning-rate must be above 0, not {options.learning_rate}")
    if options.seed < 0:
        parser.error(f"--seed must not be negative, but is {options.seed}")
    return options


def main(arguments: Sequence[str] | None = None) -> list[float]:
    (device,) = jnp.zeros(()).devices()
    on_gpu = device.platform == "gpu"
    options = parse_options(arguments, on_gpu)
    tokens = read_tokens(options.file, options.length)

    model = GPT(options, nnx.Rngs(options.seed))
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

    smoothed = train(model, tokens, options)

    if options.sample > 0:
        rng = np.random.default_rng(options.seed)
        context = random_windows(tokens, 1, min(options.length, SAMPLE_CONTEXT), rng)[0]
        print(f"\nSample:\n{printable(generate(model, context, options.sample, options.seed))}\n")
    print(f"Smoothed loss: {smoothed[-1]:.4f}")
    return smoothed


if __name__ == "__main__":
    main()
