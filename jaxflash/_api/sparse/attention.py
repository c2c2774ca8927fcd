"""The entry point for attention over lists of keys."""

from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash._api import checks, quantizing
from jaxflash._api import options as _options
from jaxflash._api.call import call, for_derivatives_of, wanted
from jaxflash._api.sparse import indices as _indices
from jaxflash._rules import as_one
from jaxflash._spec import sequences
from jaxflash._spec.spec import Spec


def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    indices: ArrayLike,
    *,
    block_size: int = 1,
    value_dim: int | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    return_residual: bool = False,
    implementation: Literal["xla", "cudnn"] | None = None,
    query_offset: ArrayLike | Literal["end"] = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    forward_mode: bool = False,
) -> Any:
    """Attention in which each query sees only the keys on its list, with gradients.

    It equals `dot_product_attention` under the mask that the lists describe. With lists of a fixed
    size, its time and memory are linear in length. New lists compile nothing.

    Args:
      query: (batch, query length, heads, dim).
      key: (batch, key length, key heads, dim). One that no list names may hold anything.
      value: (batch, key length, key heads, value dim), or None with `value_dim`.
      indices: (batch or 1, query length, key heads or 1, k) integers, in any order. Negative ones
        are padding, and a repeated one counts once. One past the keys is an error in a list or a
        NumPy array. In a JAX array, it makes the results of that list's rows NaN.
      block_size: index n stands for this many keys, from n * block_size on. The last block may be
        short. Static.
      value_dim: makes this many of the keys' first channels the values, as in multi-head latent
        attention. Static.

    The other options and the results are those of `dot_product_attention`. Causality, windows,
    lengths and segment ids hide listed keys too, and a query that is left with none has output 0.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> q, k = jnp.zeros((1, 2, 1, 8)), jnp.zeros((1, 3, 1, 8))
      >>> v = jnp.array([2.0, 4, 8]).reshape(1, 3, 1, 1)
      >>> indices = jnp.array([[2, 0], [1, -1]]).reshape(1, 2, 1, 2)
      >>> jaxflash.sparse_attention(q, k, v, indices).ravel().tolist()
      [5.0, 4.0]
    """
    quantizing.refuse(
        "`sparse_attention` takes 8 bits only as `paged_attention` with `indices`",
        query=query,
        key=key,
        value=value,
    )
    arrays: list[Any] = [query, key, value]
    sizes = checks.check_padded("BTNH", query, key, key if value is None else value)
    checks.check_four_axes(query=query, key=key, value=value)
    checks.check_value_dim(value_dim, sizes.head_dim, "value", value)
    lists, block = _indices.check(
        indices, block_size, arrays[0].shape[:2], sizes.kv_heads, sizes.key_length
    )
    options, spec = _options.check(
        sizes,
        sizes.batch,
        jnp.result_type(query),
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        return_residual=return_residual,
        implementation=implementation,
        query_offset=query_offset,
        segment_ids=segment_ids,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        precision=precision,
        reproducible=reproducible,
        forward_mode=forward_mode,
    )
    lengths = checks.check_lengths(sizes.batch, query_seq_lengths, key_value_seq_lengths)
    if 0 in (arrays[0].size, sizes.key_length):  # then no list names anything
        arrays[2] = arrays[1][..., :value_dim] if value is None else value
    else:
        options = options._replace(lists=lists)
        spec = replace(spec, list_block=block, value_dim=int(value_dim or 0))
    return _attention(arrays, lengths, for_derivatives_of(arrays, options), spec)


@as_one.jit(3)
def _attention(
    arrays: list[Any], lengths: list[jax.Array | None], options: _options.Options, spec: Spec
) -> Any:
    queries, keys = (sequences.padded(x.shape[1], n) for x, n in zip(arrays, lengths, strict=False))
    is_ragged = any(x is not None for x in lengths)
    return wanted(spec, *call(arrays, queries, keys, options, spec, is_ragged=is_ragged))
