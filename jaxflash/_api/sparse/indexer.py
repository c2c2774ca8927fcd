"""The entry points for a learned indexer: its choice of keys, and its scores of listed ones."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash import _values
from jaxflash._api.options import Options
from jaxflash._api.sparse import checks, choosing, listed, scoring
from jaxflash._api.sparse.sight import Sight
from jaxflash._rules import as_one
from jaxflash._spec.dtypes import accumulator_dtype
from jaxflash._spec.layout import Sizes


def top_keys(
    query: ArrayLike,
    key: ArrayLike,
    weights: ArrayLike,
    k: int,
    *,
    is_causal: bool = False,
    pool_size: int = 1,
    query_offset: ArrayLike | Literal["end"] = 0,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
) -> jax.Array:
    """Lists the `k` visible keys that score highest for each query, for `sparse_attention`.

    The score of query t and key s is the sum over heads j of weights[t, j] * relu(query[t, j] .
    key[s]). It runs in plain JAX, in chunks of bounded size, and skips the chunks that are hidden.

    Args:
      query: the indexer's, (batch, query length, heads, dim). float16, bfloat16, float32 or
        float64. There is no scale: multiply one into `weights`.
      key: the indexer's, (batch, key length, key heads, dim). There is usually one key head. With
        more, each makes its own list from its group of query heads.
      weights: (batch, query length, heads) floats, of either sign.
      k: the length of a list. Static.
      is_causal: a query sees the keys up to its position. Static.
      pool_size: with `is_causal`, how many tokens each key stands for. A query at position p sees
        key w if w < (p + 1) // pool_size. Static.
      query_offset: the position of the first query, in tokens: an int, a (batch,) integer array,
        or "end", which lines each example's last query up with its last key.
      query_seq_lengths: (batch,). Queries past their length see nothing.
      key_value_seq_lengths: (batch,). What lies past a length has no effect, even if it is NaN.
      segment_ids: (batch, length) integers, or a (query, key) pair of them. A query sees the keys
        with its own id. Negative ids are padding.

    Returns:
      int32 indices, shaped (batch, query length, key heads, k). A list holds its keys in rising
      order, and then -1 if fewer than `k` are visible. Of equal scores, the earlier key wins. A
      score of NaN beats all others. The choice passes no gradient.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> query, weights = jnp.ones((1, 4, 1, 1)), jnp.ones((1, 4, 1))
      >>> key = jnp.array([3.0, 1.0, 2.0, 4.0]).reshape(1, 4, 1, 1)
      >>> jaxflash.top_keys(query, key, weights, 2, is_causal=True)[0, :, 0].tolist()
      [[0, -1], [0, 1], [0, 2], [0, 3]]
    """
    sizes = checks.check_operands(query, key)
    checks.check_rows("weights", weights, sizes)
    k = _values.check_size("k", k, unit="a key")
    pool_size = _values.check_size("pool_size", pool_size)
    lengths, options, _ = checks.check_options(
        sizes,
        query,
        query_seq_lengths,
        key_value_seq_lengths,
        is_causal=is_causal,
        query_offset=query_offset,
        segment_ids=segment_ids,
    )
    if pool_size > 1:
        _check_pooling(pool_size, is_causal, query_offset)
    chunk = choosing.Chunk.of(sizes, k)
    return _top_keys((query, key, weights), lengths, options, sizes, k, pool_size, chunk)


def _check_pooling(pool_size: int, is_causal: bool, query_offset: Any) -> None:
    if not is_causal:
        raise ValueError(
            f"`pool_size` is {pool_size}, but `is_causal` is False, and pooling changes only what "
            "causality hides. Pass `is_causal=True`, or leave `pool_size` out."
        )
    if isinstance(query_offset, str):
        raise ValueError(
            f"`query_offset` is 'end', but `pool_size` is {pool_size}, so the keys do not tell how "
            "many tokens there are. Pass the first query's position in tokens."
        )
    _values.check_near_offset(query_offset, ["`pool_size`"])


@as_one.jit(3, 4, 5, 6)
def _top_keys(
    arrays: tuple[jax.Array, ...],
    lengths: list[jax.Array | None],
    options: Options,
    sizes: Sizes,
    k: int,
    pool_size: int,
    chunk: choosing.Chunk,
) -> jax.Array:
    def choose(query: Any, key: Any, weights: Any, lengths: Any, options: Options) -> jax.Array:
        if 0 in (sizes.batch, sizes.heads, sizes.query_length, sizes.key_length):
            return jnp.full_like(query, -1, jnp.int32, (*query.shape[:2], sizes.kv_heads, k))
        sight = Sight.of(sizes, lengths, options, pool_size)
        return choosing.choose(query, key, weights, sight, k, chunk)

    query, key, weights = jax.lax.stop_gradient(arrays)
    return scoring.on_mesh(choose, query, key, weights, lengths, options)


def indexer_scores(
    query: ArrayLike, key: ArrayLike, weights: ArrayLike, indices: ArrayLike
) -> jax.Array:
    """Computes the scores by which `top_keys` chooses, of the listed keys only, with gradients.

    It runs in plain JAX, for a chunk of queries at a time, and so does its gradient.

    Args:
      query: the indexer's, (batch, query length, heads, dim).
      key: the indexer's, (batch, key length, key heads, dim).
      weights: (batch, query length, heads) floats.
      indices: (batch or 1, query length, key heads or 1, k) integers, in any order. Negative ones
        are padding. One past the keys is an error on the host, and otherwise makes its list NaN.

    Returns:
      Scores shaped like `indices`, each summed over the heads that share its list. They are
      float32 (float64 for float64 inputs). Padding and the later copies of a repeated index get
      -inf. What is not listed has no effect, even if it is NaN.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> query, weights = jnp.ones((1, 1, 2, 1)), jnp.ones((1, 1, 2))
      >>> key = jnp.array([3.0, -1.0, 2.0]).reshape(1, 3, 1, 1)
      >>> indices = jnp.array([2, 1, -1, 2]).reshape(1, 1, 1, 4)
      >>> jaxflash.indexer_scores(query, key, weights, indices).ravel().tolist()
      [4.0, 0.0, -inf, -inf]
    """
    sizes = checks.check_operands(query, key)
    checks.check_rows("weights", weights, sizes)
    checked, _ = checks.check_lists(indices, 1, sizes)
    most = listed.chunk_length(sizes, checked.shape[3])
    return _indexer_scores(query, key, weights, checked, most)


@as_one.jit(4)
def _indexer_scores(query: Any, key: Any, weights: Any, indices: Any, most: int) -> jax.Array:
    def score(query: Any, key: Any, weights: Any, indices: Any) -> jax.Array:
        indices = jnp.broadcast_to(indices, (len(query), *indices.shape[1:]))
        if 0 in (indices.size, query.size, key.size):
            found = jnp.full_like(indices, -jnp.inf, accumulator_dtype(query.dtype))
            return listed.poisoned(found, indices, key.shape[1])
        key = listed.widened(key)

        def of_chunk(_: jax.Array, keys: jax.Array, query: Any, weights: Any) -> jax.Array:
            products, counts = listed.products(query, key, keys)
            weights = jnp.where(counts.any(-1), weights, 0)
            scores = scoring.index_scores(products, weights, keys.shape[2])
            return jnp.where(keys < 0, -jnp.inf, scores)

        found = listed.over_chunks(of_chunk, most, listed.without_repeats(indices), query, weights)
        return listed.poisoned(found, indices, key.shape[1])

    return scoring.on_mesh(score, query, key, weights, indices)
