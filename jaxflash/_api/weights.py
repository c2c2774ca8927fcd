"""The entry point for the attention weights themselves."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxflash._api import batch_axes, checks, quantizing
from jaxflash._api import options as _options
from jaxflash._api.call import assemble
from jaxflash._backends.tiled import weights as tiled
from jaxflash._masks import Mask
from jaxflash._quantized import Quantized
from jaxflash._rules import as_one, inference, meshes
from jaxflash._rules.placement import Placement
from jaxflash._spec import sequences
from jaxflash._spec.dtypes import FP8, accumulator_dtype
from jaxflash._spec.layout import Layout, Sizes
from jaxflash._spec.spec import Spec
from jaxflash._values import describe, with_rank

_SUMMED_AXES = {None: (), "heads": (-3,), "queries": (-2,)}


def attention_weights(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    sum_over: Literal["heads", "queries"] | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    query_offset: ArrayLike | Literal["end"] = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_broadcast: bool = False,
    layout: Literal["BTNH", "BNTH"] = "BTNH",
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array:
    """Computes softmax(scores): the weights by which `dot_product_attention` mixes the values.

    Scores and masks are that function's. This one runs in plain JAX on any device, a tile at a
    time, and skips the tiles that a mask hides. It has derivatives of any order, in both modes.

    Args:
      query: (batch, query length, heads, dim), with any batch axes or none. float16, bfloat16,
        float32 or float64.
      key: (batch, key length, key heads, dim). Key heads must divide query heads. It may be FP8,
        from `quantize`, and then the query may be too. Such a call has no gradients.
      bias: broadcasts to (batch, heads, query length, key length). It has a gradient.
      mask: an array that broadcasts likewise, True where a score counts, or a mask from
        `jaxflash.masks`.
      sum_over: "heads" or "queries" sums over that axis. The whole array is then never held: all
        memory but the result's is linear in length, in the gradient too. Static.
      scale: a scalar, 1/sqrt(dim) by default. It has a gradient.
      is_causal: a query sees the keys up to its position. Static.
      query_seq_lengths: (batch,). Queries past their length see nothing.
      key_value_seq_lengths: (batch,). What lies past a length has no effect, even if it is NaN.
      local_window_size: (left, right), or one integer for both. None leaves a side open.
      query_offset: the position of the first query among the keys: an int, a (batch,) integer
        array, or "end", which lines each example's last query up with its last key.
      segment_ids: (batch, length) integers, or a (query, key) pair of them. A query sees the keys
        with its own id. Negative ids are padding.
      logits_soft_cap: c in cap(x) = c * tanh(x / c). Static.
      alibi_slopes: (heads,). They have a gradient.
      sinks: (heads,). One more logit in each row's softmax. The result has no column for it, so
        rows sum to less than 1. They have a gradient.
      score_mod: maps (score, batch, head, query position, key index) to a new score.
      dropout_rate: the share of weights that become 0; the rest grow to match. Static.
      dropout_rng: a random key. It gives the pattern that it gives in `dot_product_attention`.
      dropout_broadcast: use one pattern for all examples and heads. Static.
      layout: "BNTH" puts heads before length in query and key. The result is the same. Static.
      precision: the least precision of float32 products. Here they always keep all their bits, as
        with `jax.lax.Precision.HIGHEST`. Static.

    Returns:
      The weights, shaped (batch, heads, query length, key length), without the axis that
      `sum_over` names, and with the batch axes of the output. They are float32 (float64
      for float64 inputs). A hidden score has weight 0, so a query that sees no key has a row of 0.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> q = k = jnp.zeros((2, 1, 8), jnp.bfloat16)
      >>> jaxflash.attention_weights(q, k, is_causal=True).tolist()
      [[[1.0, 0.0], [0.5, 0.5]]]
      >>> jaxflash.attention_weights(q, k, is_causal=True, sum_over="queries").tolist()
      [[1.5, 0.5]]
    """
    options = dict(locals())
    operands = {name: options.pop(name) for name in ("query", "key")}
    checks.check_layout(layout)
    arrays, scales = quantizing.unwrap(Layout[layout], **operands)
    sizes = checks.check_padded(layout, arrays[0], arrays[1], arrays[1], allows_fp8=True)
    options["head_scales"] = *scales, None
    return batch_axes.over(_with_one_batch_axis, arrays, options, sizes)


def _with_one_batch_axis(arrays: list[Any], given: dict[str, Any]) -> jax.Array:
    given = dict(given)
    summed = _summed_axes(given.pop("sum_over"))
    sizes = checks.check_padded(given["layout"], arrays[0], arrays[1], arrays[1], allows_fp8=True)
    lengths = checks.check_lengths(
        sizes.batch, given.pop("query_seq_lengths"), given.pop("key_value_seq_lengths")
    )
    dtype = jnp.result_type(arrays[0])
    options, spec = _options.check(sizes, sizes.batch, dtype, **given)
    # XLA's default on a GPU is TF32, which is coarser than any of the kernels' products.
    spec = replace(spec, highest_precision=dtype == jnp.float32)
    return _weigh(arrays, lengths, options, spec, summed)


def _summed_axes(sum_over: Any) -> tuple[int, ...]:
    if not isinstance(sum_over, str | None) or sum_over not in _SUMMED_AXES:
        raise ValueError(
            f"`sum_over` is {describe(sum_over)}, but must be 'heads', 'queries' or None. For a "
            "sum over both, pass 'queries' and sum the result over its heads."
        )
    return _SUMMED_AXES[sum_over]


@as_one.jit(3, 4)
def _weigh(
    arrays: list[jax.Array],
    lengths: list[jax.Array | None],
    options: _options.Options,
    spec: Spec,
    summed: tuple[int, ...],
) -> jax.Array:
    batched = [with_rank(x, 4) for x in arrays]
    batched[0] = batch_axes.with_whole_batch(*batched)
    result = meshes.automatically(partial(_over_tiles, spec, summed), batched, lengths, options)
    if mesh := meshes.explicit_mesh((batched, lengths, options)):
        at = Placement.of(mesh, batched, spec.layout)
        axes = zip((at.batch, at.heads, at.query_rows), range(-4, -1), strict=True)
        names = PartitionSpec(*(x for x, axis in axes if axis not in summed))
        result = jax.reshard(result, NamedSharding(mesh, names))
    return result if arrays[0].ndim == 4 or len(result) != 1 else result.squeeze(0)


def _over_tiles(
    spec: Spec,
    summed: tuple[int, ...],
    arrays: list[jax.Array],
    lengths: list[jax.Array | None],
    options: _options.Options,
) -> jax.Array:
    query, key = arrays
    sizes = Sizes.of(spec.layout, query, key, key)
    shape = sizes.batch, sizes.heads, sizes.query_length, sizes.key_length
    if 0 in shape:
        return jnp.zeros_like(query, accumulator_dtype(query.dtype), shape).sum(summed)
    operands, spec = assemble(
        [query, key, key],
        sequences.padded(sizes.query_length, lengths[0]),
        sequences.padded(sizes.key_length, lengths[1]),
        options,
        spec,
        is_ragged=any(x is not None for x in lengths),
    )
    weigh = partial(tiled.weights, spec=spec, summed=summed)
    if key.dtype == FP8:
        weigh = inference.without_derivatives(weigh, spec)
    return weigh(meshes.vary_alike(operands))
