"""The shapes and the inputs of the sparse benchmark, and the check of its results."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.checks import TOLERANCES
from benchmarks.workloads import FORWARDS_PER_STEP

_MOST_DRAWN = 2**27  # elements of an array; a larger one repeats its tokens


class Case(NamedTuple):
    queries: int
    keys: int
    heads: int
    key_heads: int
    dim: int
    k: int
    block_size: int = 1
    value_dim: int | None = None  # of latent attention
    is_causal: bool = False

    def tflops(self, mode: str, seconds: float) -> float:
        """Of full lists."""
        scores = self.queries * self.heads * self.k * self.block_size
        work = 2 * scores * (self.dim + (self.value_dim or self.dim))
        return FORWARDS_PER_STEP[mode] * work / seconds / 1e12


TOKENS = Case(4096, 16384, 128, 1, 576, 2048, value_dim=512)  # DeepSeek V3.2
NSA = Case(65536, 65536, 64, 4, 128, 16, block_size=64, is_causal=True)
VIDEO = Case(32768, 32768, 12, 12, 128, 51, block_size=64)  # a tenth of the blocks
SHORT = Case(10240, 10240, 64, 1, 576, 2048, value_dim=512)  # GLM-5's heads
LONG = SHORT._replace(queries=131072, keys=131072, is_causal=True)
INDEXER = Case(16384, 16384, 64, 1, 128, 2048, is_causal=True)


class Inputs(NamedTuple):
    operands: tuple[jax.Array, ...]
    indices: jax.Array
    d_output: jax.Array


def noise(seed: int, length: int, *rest: int) -> jax.Array:
    drawn = length if length * math.prod(rest) <= _MOST_DRAWN else math.gcd(length, 2048)
    x = jax.random.normal(jax.random.key(seed), (1, drawn, *rest), jnp.bfloat16)
    return jnp.tile(jax.lax.optimization_barrier(x), (1, length // drawn, *[1] * len(rest)))


def _spread(counts: jax.Array, lists: int, k: int) -> jax.Array:
    """For each count, lists of k distinct numbers below it, shuffled. Short ones are padded."""
    shape = len(counts), lists, k
    for_places, for_order = jax.random.split(jax.random.key(9))
    ranges = jax.random.bits(for_order, shape).argsort()
    low, high = (x * counts[:, None, None] // k for x in (ranges, ranges + 1))
    return jnp.where(low < high, jax.random.randint(for_places, shape, low, high), -1)[None]


@partial(jax.jit, static_argnums=0)
def make_inputs(case: Case) -> Inputs:
    """A causal list starts with its query's own key or block."""
    query = noise(0, case.queries, case.heads, case.dim)
    cache = [noise(x, case.keys, case.key_heads, case.dim) for x in (1, 2)]
    if case.is_causal:
        own = jnp.arange(case.queries) // case.block_size
        earlier = _spread(own, case.key_heads, case.k - 1)
        first = jnp.broadcast_to(own[:, None, None], (*earlier.shape[:3], 1))
        indices = jnp.concatenate([first, earlier], -1)
    else:
        counts = jnp.full(case.queries, case.keys // case.block_size)
        indices = _spread(counts, case.key_heads, case.k)
    d_output = noise(3, case.queries, case.heads, case.value_dim or case.dim)
    return Inputs((query, *cache[: 1 if case.value_dim else 2]), indices, d_output)


def check_close(name: str, found: Any, expected: Any) -> None:
    found, expected = (np.asarray(x, np.float32) for x in (found, expected))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCES["bfloat16"]:
        raise RuntimeError(f"{name} differs by {error:.1%}")


def check_last_query(case: Case, inputs: Inputs, output: jax.Array) -> None:
    """Against NumPy, for the heads of the last key head. No list hides a key from that query."""
    group, blocks = case.heads // case.key_heads, np.asarray(inputs.indices[0, -1, -1])
    keys = (blocks[blocks >= 0, None] * case.block_size + np.arange(case.block_size)).ravel()
    query = np.asarray(inputs.operands[0][0, -1, -group:], np.float32)
    cache = [np.asarray(x[0, :, -1])[keys].astype(np.float32) for x in inputs.operands[1:]]
    terms = np.exp(query @ cache[0].T / case.dim**0.5)
    expected = terms @ cache[-1][:, : case.value_dim] / terms.sum(1, keepdims=True)
    check_close("the last query's output", output[0, -1, -group:], expected)
