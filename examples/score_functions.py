"""Six kinds of attention, each written as a score function or a mask function.

python examples/score_functions.py --side 32
"""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash import masks

ScoreFunction = Callable[..., jax.Array]


def t5_buckets(distances: np.ndarray, buckets: int, max_distance: int) -> np.ndarray:
    """Of key - query. Each direction has one bucket for each small distance, then growing ones."""
    half, exact, size = buckets // 2, buckets // 4, abs(distances)
    growth = np.log2(np.maximum(size, exact) / exact) / math.log2(max_distance / exact)
    far = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
    return half * (distances > 0) + np.where(size < exact, size, far)


def t5_bias(table: jax.Array, max_distance: int = 128) -> ScoreFunction:
    """T5's learned relative bias, as in its encoder. `table` is (heads, buckets)."""
    # Buckets are found once for each distance, which leaves one read for each score.
    distances = np.arange(-max_distance, max_distance + 1)
    by_distance = jnp.asarray(table)[:, t5_buckets(distances, table.shape[1], max_distance)]

    def score_mod(score: jax.Array, batch: Any, head: Any, q_index: Any, kv_index: Any) -> Any:
        distance = jnp.clip(kv_index - q_index, -max_distance, max_distance)
        return score + by_distance[head, distance + max_distance]

    return score_mod


def alibi(slopes: jax.Array) -> ScoreFunction:
    """`slopes` is (heads,)."""
    slopes = jnp.asarray(slopes)
    return lambda score, batch, head, q, kv: score - slopes[head] * abs(q - kv)


def soft_cap(cap: float) -> ScoreFunction:
    return lambda score, batch, head, q, kv: cap * jnp.tanh(score / cap)


def prefix_lm(lengths: jax.Array) -> masks.Mask:
    """Causal, but every query sees its example's first `lengths[batch]` keys."""
    lengths = jnp.asarray(lengths)
    return masks.from_function(lambda batch, head, q, kv: (kv <= q) | (kv < lengths[batch]))


def neighbourhood(height: int, width: int, size: int) -> masks.Mask:
    """Tokens are pixels, row by row. Each sees a square around it, moved inwards at the edges."""

    def is_near(q: jax.Array, kv: jax.Array, extent: int) -> jax.Array:
        first = jnp.clip(q - size // 2, 0, extent - size)
        return (first <= kv) & (kv < first + size)

    def visible(batch: Any, head: Any, q: jax.Array, kv: jax.Array) -> jax.Array:
        return is_near(q // width, kv // width, height) & is_near(q % width, kv % width, width)

    return masks.from_function(visible)


def dilated_window(reach: int, dilation: int) -> masks.Mask:
    """A query sees every `dilation`th key, up to `reach` tokens away on either side."""
    return masks.from_function(
        lambda batch, head, q, kv: (abs(q - kv) <= reach) & ((q - kv) % dilation == 0)
    )


def main(argv: Sequence[str] | None = None) -> dict[str, jax.Array]:
    """Returns each kind's output, and the gradient of T5's table."""
    parser = argparse.ArgumentParser(description="Score and mask functions.")
    parser.add_argument("--side", type=int, default=16, help="the square root of the length")
    side, heads = parser.parse_args(argv).side, 4
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 2, side**2, heads, 64)).astype(jnp.bfloat16)
    table = jnp.asarray(rng.standard_normal((heads, 32), np.float32))

    options: dict[str, dict[str, Any]] = {
        "T5's bias": dict(score_mod=t5_bias(table)),
        "ALiBi": dict(score_mod=alibi(2.0 ** -jnp.linspace(8 / heads, 8, heads))),
        "soft cap": dict(score_mod=soft_cap(30.0)),
        "prefix LM": dict(mask=prefix_lm(jnp.array([side, 3 * side]))),
        "neighbourhood": dict(mask=neighbourhood(side, side, min(side, 7))),
        "dilated window": dict(mask=dilated_window(4 * side, 2)),
    }
    results = {name: jaxflash.dot_product_attention(q, k, v, **x) for name, x in options.items()}

    def loss(table: jax.Array) -> jax.Array:
        out = jaxflash.dot_product_attention(q, k, v, score_mod=t5_bias(table))
        return jnp.square(out.astype(jnp.float32)).sum()

    results["gradient of T5's table"] = jax.jit(jax.grad(loss))(table)
    for name, x in results.items():
        print(f"{name:>22}: shape {x.shape}, norm {np.linalg.norm(np.asarray(x, np.float32)):.1f}")
    return results


if __name__ == "__main__":
    main()
