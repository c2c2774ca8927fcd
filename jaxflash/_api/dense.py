"""The entry point for dense batches."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash import _values
from jaxflash._api import batch_axes, checks, quantizing
from jaxflash._api import low_precision as _low_precision
from jaxflash._api import options as _options
from jaxflash._api.call import call, for_derivatives_of, wanted
from jaxflash._masks import Mask
from jaxflash._quantized import Quantized
from jaxflash._rules import as_one
from jaxflash._spec import sequences
from jaxflash._spec.layout import Layout, Sizes
from jaxflash._spec.spec import Spec


def dot_product_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    implementation: Literal["xla", "cudnn"] | None = None,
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
    reproducible: bool = False,
    num_splits: int | None = None,
    spare_multiprocessors: int = 0,
    forward_mode: bool = False,
    low_precision: bool = False,
) -> Any:
    """Computes softmax(scores) @ value for each head, in memory linear in length.

    The score of query i, at position p = i + query_offset, and key j is

        cap(scale * query[i] . key[j]) + bias[i, j] - slope * |p - j|

    `score_mod` may then change it. It counts only if every mask that is given lets it.

    `batch` stands for any number of axes, or none. They broadcast as in NumPy, and shared keys,
    values, biases and masks are read in place. A function's `batch` index counts along the last.

    Args:
      query: (batch, query length, heads, dim). float16, bfloat16 or float32, with head sizes up to
        1,024. A CPU and `implementation="xla"` also take float64, and any head size.
      key: (batch, key length, key heads, dim). Key heads must divide query heads: query head n
        reads key head n // (heads / key heads).
      value: (batch, key length, key heads, value dim). Key and value may both be FP8, from
        `quantize`, and then the query may be too. Such a call has no gradients.
      bias: broadcasts to (batch, heads, query length, key length), in any float dtype. It has a
        gradient.
      mask: booleans or integers that broadcast likewise, True or positive where a score counts, or
        a mask from `jaxflash.masks`.
      scale: a scalar, 1/sqrt(dim) by default. It may be zero or negative, and has a gradient.
      is_causal: a query sees the keys up to its position. Static.
      query_seq_lengths: (batch,). Queries past their length see nothing.
      key_value_seq_lengths: (batch,). What lies past a length has no effect, even if it is NaN.
      local_window_size: (left, right), or one integer for both. A query sees keys p - left to
        p + right, both included. None leaves a side open. -1 is an error, and gives NaN if it is
        traced; other negative sides shift the window.
      return_residual: also return each row's log-sum-exp. Static.
      return_max_logit: also return each head's largest visible score, as QK-clip needs. Static.
      implementation: None and "cudnn" run jaxflash's kernels. "xla" runs plain JAX on blocks of
        queries: slower, but on any device and in any of the four dtypes. Static.
      query_offset: the position of the first query among the keys: an int, a (batch,) integer
        array, or "end", which lines each example's last query up with its last key.
      segment_ids: (batch, length) integers, or a (query, key) pair of them. A query sees the keys
        with its own id. Negative ids are padding.
      logits_soft_cap: c in cap(x) = c * tanh(x / c). Static.
      alibi_slopes: (heads,). They have a gradient.
      sinks: (heads,). One more logit in each row's softmax, with no value. They have a gradient.
      score_mod: maps (score, batch, head, p, j) to a new score, in `jax.numpy` on scalars. It may
        index arrays that it closes over, and those of floats have gradients. -inf hides a score.
      dropout_rate: the share of probabilities that become 0; the rest grow to match. Static.
      dropout_rng: a random key. It gives the same pattern on every device.
      dropout_broadcast: use one pattern for all examples and heads. Static.
      layout: "BNTH" puts heads before length in query, key, value and the results. Static.
      precision: of float32 products on a GPU, by default from `jax.default_matmul_precision`.
        `jax.lax.Precision.HIGHEST` is as accurate as float32 arithmetic. The others keep 16 bits of
        each operand, where TF32 keeps 11. Static.
      reproducible: add up gradients in a fixed order, so that they have the same bits on every
        run. The output always does. Static.
      num_splits: the most parts into which a GPU's forward divides a sequence's keys. By default
        it splits where queries are few, by the lengths that it finds on the device. Static.
      spare_multiprocessors: how many of a Hopper GPU's multiprocessors to leave free, so that a
        collective can run beside the kernels. Other devices have nothing to give up. Static.
      forward_mode: allow `jax.linearize`, and a `jax.jvp` from outside a `jit`, a loop or a
        `checkpoint` that holds this call. Other derivatives work without it. Static.
      low_precision: round query, key and value to FP8, which is faster on Hopper from about 10,000
        keys. The output then errs by about 5%. It has no derivatives, and takes no soft cap,
        `score_mod`, dropout or `return_max_logit`. Static.

    Returns:
      The output, shaped like `query` but for the value's head size, in its dtype (bfloat16 for
      FP8). With `return_residual`, a pair of that and the natural log-sum-exp of the scores and the
      sink: shaped like the output without its last axis, float32 (float64 for float64 inputs) and
      differentiable. A query that sees no key has output 0, residual -inf (or its sink) and
      gradients 0.

      With `return_max_logit`, one more, last result: the largest score that any query sees, shaped
      (batch, heads), in the residual's dtype. Sinks do not count, and dropout does not change it.
      It is -inf where nothing is visible, and has no gradient.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> q = k = jnp.zeros((1, 3, 1, 8), jnp.bfloat16)
      >>> v = jnp.array([2, 4, 6], jnp.bfloat16).reshape(1, 3, 1, 1)
      >>> jaxflash.dot_product_attention(q, k, v, is_causal=True).ravel().tolist()
      [2.0, 3.0, 4.0]
    """
    options = dict(locals())
    operands = {name: options.pop(name) for name in ("query", "key", "value")}
    checks.check_layout(layout)
    arrays, options["head_scales"] = quantizing.unwrap(Layout[layout], **operands)
    sizes = checks.check_padded(layout, *arrays, allows_fp8=True)
    return batch_axes.over(_with_one_batch_axis, arrays, options, sizes)


def _with_one_batch_axis(arrays: list[Any], given: dict[str, Any]) -> Any:
    sizes = checks.check_padded(given["layout"], *arrays, allows_fp8=True)
    given = dict(given)
    lengths = given.pop("query_seq_lengths"), given.pop("key_value_seq_lengths")
    options, spec = _options.check(sizes, sizes.batch, jnp.result_type(arrays[0]), **given)
    if options.settings.low_precision:
        _low_precision.check("key", arrays[1], spec, given)
    options = for_derivatives_of(arrays, options)
    return _attention(arrays, checks.check_lengths(sizes.batch, *lengths), options, spec)


@as_one.jit(3)
def _attention(
    arrays: list[jax.Array],
    lengths: list[jax.Array | None],
    options: _options.Options,
    spec: Spec,
) -> Any:
    batched = [_values.with_rank(x, 4) for x in arrays]
    batched[0] = batch_axes.with_whole_batch(*batched)
    sizes = Sizes.of(spec.layout, *batched)
    out, lse, *largest = call(
        batched,
        sequences.padded(sizes.query_length, lengths[0]),
        sequences.padded(sizes.key_length, lengths[1]),
        options,
        spec,
        is_ragged=any(x is not None for x in lengths),
    )
    rows = batch_axes.result_rows(arrays[0], sizes.batch)
    out = out.reshape(*rows, sizes.value_dim)
    largest = [x.reshape(*rows[:-2], sizes.heads) for x in largest]
    return wanted(spec, out, lse.reshape(rows), *largest)
