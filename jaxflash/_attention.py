"""The entry point for dense batches."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxflash import _checks
from jaxflash._primitives import attend
from jaxflash._variant import Sizes, Variant, accumulator_dtype


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    return_residual: bool = False,
    query_offset: ArrayLike | Literal["end"] = 0,
    layout: Literal["BTNH", "BNTH"] = "BTNH",
    reproducible: bool = False,
) -> Any:
    """Computes softmax(scale * query @ key.T) @ value for each head, in memory linear in length.

    Args:
      query: (batch, query length, heads, dim); the batch axis is optional. float16 or bfloat16,
        and on a CPU also float32 or float64. Head sizes go from 1 to 256.
      key: (batch, key length, key heads, dim). Key heads must divide query heads: query head n
        reads key head n // (heads / key heads).
      value: (batch, key length, key heads, value dim).
      scale: a scalar, 1/sqrt(dim) by default. It may be traced, zero or negative, and has a
        gradient.
      is_causal: query i sees key j only if j <= i + query_offset. Static.
      return_residual: also return each row's log-sum-exp. Static.
      query_offset: the position of the first query among the keys: an int, a (batch,) integer
        array, or "end", which lines the last query up with the last key. It may be traced.
      layout: "BNTH" puts heads before length in the inputs and the results. Static.
      reproducible: add up gradients in a fixed order, so that they have the same bits on every
        run. The output always does. Static.

    Returns:
      The output, shaped like `query` but for the value's head size, in its dtype. With
      `return_residual`, a pair of that and the natural log-sum-exp of the scores: shaped like the
      output without its last axis, float32 (float64 for float64 inputs) and differentiable.
      A query that sees no key has output 0, residual -inf and gradients 0.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> q = k = jnp.zeros((1, 3, 1, 8), jnp.bfloat16)
      >>> v = jnp.array([2, 4, 6], jnp.bfloat16).reshape(1, 3, 1, 1)
      >>> jaxflash.dot_product_attention(q, k, v, is_causal=True).ravel().tolist()
      [2.0, 3.0, 4.0]
    """
    _checks.check_flags(
        is_causal=is_causal, return_residual=return_residual, reproducible=reproducible
    )
    _checks.check_layout(layout)
    variant = Variant(bool(is_causal), layout == "BNTH", bool(reproducible))
    _checks.check_operands(variant, layout, query, key, value)
    sizes = Sizes.of(variant, query, key, value)
    if scale is None:
        scale = sizes.head_dim**-0.5
    _checks.check_scale(scale)
    _checks.check_query_offset(query_offset, sizes.batch)
    if not isinstance(scale, jax.Array):
        scale = np.asarray(scale, accumulator_dtype(jnp.result_type(query)))
    offset = _as_int32(query_offset, sizes)
    return _attention(query, key, value, scale, offset, variant, bool(return_residual))


def _as_int32(offset: Any, sizes: Sizes) -> ArrayLike:
    """Saturates, which is exact: beyond the lengths, every offset means all keys or none."""
    limit = np.iinfo(np.int32).max
    if isinstance(offset, str):
        offset = sizes.key_length - sizes.query_length
    if isinstance(offset, int):
        return np.int32(max(-limit, min(offset, limit)))
    held = np.iinfo(offset.dtype)
    if held.max > limit:
        offset = offset.clip(max(held.min, -limit), limit)
    return offset.astype(np.int32)


@partial(jax.jit, static_argnums=(5, 6))
def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scale: jax.Array,
    offset: jax.Array,
    variant: Variant,
    return_residual: bool,
) -> Any:
    batched = [x if x.ndim == 4 else x[None] for x in (query, key, value)]
    scale = scale.astype(accumulator_dtype(query.dtype)).reshape(1)
    out, lse = attend(variant, *_vary_alike([*batched, scale, offset.reshape(-1)]))
    if not variant.heads_first:
        lse = lse.swapaxes(1, 2)
    if query.ndim == 3:
        out, lse = out[0], lse[0]
    return (out, lse) if return_residual else out


def _vary_alike(operands: list[jax.Array]) -> list[jax.Array]:
    """For shard_map. The cast's transpose is the sum that a replicated operand's gradient needs."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(sorted(union - own)), to="varying") if union - own else x
        for x, own in zip(operands, varying, strict=True)
    ]
