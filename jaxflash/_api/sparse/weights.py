"""The entry point for sparse attention's weights, which are what an indexer learns to predict."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxflash import _values
from jaxflash._api.options import Options
from jaxflash._api.sparse import checks, listed, scoring
from jaxflash._api.sparse.sight import Sight
from jaxflash._rules import as_one
from jaxflash._spec.dtypes import accumulator_dtype
from jaxflash._spec.layout import Sizes
from jaxflash._spec.partial_softmax import finite_max, nonzero


def sparse_weights(
    query: ArrayLike,
    key: ArrayLike,
    indices: ArrayLike,
    *,
    block_size: int = 1,
    residual: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    query_offset: ArrayLike | Literal["end"] = 0,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array:
    """Computes the weights that `sparse_attention` gives to the listed keys, summed over heads.

    Scores and masks are that function's. This one runs in plain JAX, for a chunk of queries at a
    time, and so does its gradient.

    Args:
      query: (batch, query length, heads, dim). float16, bfloat16, float32 or float64.
      key: (batch, key length, key heads, dim). Key heads must divide query heads.
      indices: (batch or 1, query length, key heads or 1, k) integers, in any order. Negative ones
        are padding. One past the keys is an error on the host, and otherwise makes its list NaN.
      block_size: index i stands for the keys from i * block_size on, and gets their sum. Static.
      residual: (batch, query length, heads), the log-sum-exp of a softmax that also covers other
        keys, as `merge_attention` returns it. A weight is then exp(score - residual). It already
        counts any sinks, and has a gradient.
      scale: a scalar, 1/sqrt(dim) by default. It has a gradient.
      is_causal: a query sees the listed keys up to its position. Static.
      local_window_size: (left, right), or one integer for both. None leaves a side open.
      query_offset: the position of the first query among the keys: an int, a (batch,) integer
        array, or "end", which lines each example's last query up with its last key.
      query_seq_lengths: (batch,). Queries past their length see nothing.
      key_value_seq_lengths: (batch,). What lies past a length has no effect, even if it is NaN.
      segment_ids: (batch, length) integers, or a (query, key) pair of them. A query sees the keys
        with its own id. Negative ids are padding.
      logits_soft_cap: c in cap(x) = c * tanh(x / c). Static.
      sinks: (heads,). One more logit in each row's softmax, which the result leaves out. They
        have a gradient.
      precision: the least precision of float32 products. Here they always keep all their bits, as
        with `jax.lax.Precision.HIGHEST`. Static.

    Returns:
      Weights shaped like `indices` and in its order, each summed over the heads that share its
      list. They are float32 (float64 for float64 inputs). Padding, hidden keys and the later copies
      of a repeated index get 0.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> query, key = jnp.zeros((1, 1, 4, 8)), jnp.zeros((1, 3, 1, 8))
      >>> indices = jnp.array([2, -1, 0, 2]).reshape(1, 1, 1, 4)
      >>> jaxflash.sparse_weights(query, key, indices).ravel().tolist()
      [2.0, 0.0, 2.0, 0.0]
    """
    sizes = checks.check_operands(query, key)
    checked, block_size = checks.check_lists(indices, block_size, sizes)
    if residual is not None:
        checks.check_rows("residual", residual, sizes)
        if sinks is not None:
            raise ValueError(
                f"`sinks` is {_values.describe(sinks)}, but `residual` is given, which already "
                "counts them. Pass `sinks` only to the call that makes the residual."
            )
    lengths, options, spec = checks.check_options(
        sizes,
        query,
        query_seq_lengths,
        key_value_seq_lengths,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        query_offset=query_offset,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        precision=precision,
    )
    most = listed.chunk_length(sizes, checked.shape[3] * block_size)
    arguments = query, key, checked, residual, lengths, options
    return _sparse_weights(arguments, sizes, block_size, spec.soft_cap, most)


@as_one.jit(1, 2, 3, 4)
def _sparse_weights(
    arguments: Any, sizes: Sizes, block_size: int, cap: float | None, most: int
) -> jax.Array:
    def weigh(
        query: Any, key: Any, indices: Any, residual: Any, lengths: Any, options: Options
    ) -> jax.Array:
        indices = jnp.broadcast_to(indices, (len(query), *indices.shape[1:]))
        blocks = _values.ceil_div(sizes.key_length, block_size)
        wide = accumulator_dtype(query.dtype)
        if 0 in (indices.size, query.size, key.size):
            return jnp.zeros_like(indices, wide)
        key, sight = listed.widened(key), Sight.of(sizes, lengths, options)
        sinks = None if options.sinks is None else options.sinks.astype(wide)

        def of_chunk(rows: jax.Array, indices: jax.Array, query: Any, residual: Any) -> jax.Array:
            keys = _seen_keys(indices.clip(-1, blocks), block_size, sight, rows)
            products, counts = listed.products(query, key, keys)
            scores = products * options.scale.astype(wide)
            scores = scores if cap is None else cap * jnp.tanh(scores / cap)
            if residual is None:
                found = _softmax(scores, counts, sinks)
            else:
                found = _shares(scores, counts, residual.astype(wide))
            found = scoring.in_groups(found, indices.shape[2]).sum(3)
            return found.reshape(*indices.shape, block_size).sum(-1)

        found = listed.over_chunks(of_chunk, most, listed.without_repeats(indices), query, residual)
        is_read = (sight.starts < sight.ends)[..., None, None]
        return listed.poisoned(found, jnp.where(is_read, indices, -1), blocks)

    return scoring.on_mesh(weigh, *arguments)


def _seen_keys(indices: jax.Array, block_size: int, sight: Sight, rows: jax.Array) -> jax.Array:
    """Each list as its blocks' keys, with -1 for the hidden ones."""
    within = jnp.arange(block_size, dtype=jnp.int32).reshape(1, 1, 1, 1, -1)
    keys = lax.collapse(indices[..., None] * block_size + within, 2)
    return jnp.where(sight.sees(rows, keys), keys, -1).reshape(*indices.shape[:3], -1)


def _softmax(scores: jax.Array, counts: jax.Array, sinks: jax.Array | None) -> jax.Array:
    scores = jnp.where(counts, scores, -jnp.inf)
    largest = scores.max(-1, keepdims=True)
    if sinks is not None:
        sinks = sinks.clip(max=jnp.finfo(sinks.dtype).max).reshape(1, 1, -1, 1)
        largest = jnp.maximum(largest, sinks)
    largest = lax.stop_gradient(finite_max(largest))
    terms = jnp.exp(scores - largest)
    total = terms.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks - largest))
    # A hidden weight's cotangent may be NaN, from the logarithm of 0.
    return jnp.where(counts, terms / nonzero(total), 0)


def _shares(scores: jax.Array, counts: jax.Array, residual: jax.Array) -> jax.Array:
    below = jnp.where(counts, scores - residual[..., None], -jnp.inf)
    # Rounding may put a huge score well above a residual that counts it.
    return jnp.where(counts, jnp.exp(below - lax.stop_gradient(below.clip(0))), 0)
