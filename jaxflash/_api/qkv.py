"""The entry point for self-attention on a fused projection."""

from collections.abc import Callable
from dataclasses import replace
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
from jaxflash._rules import as_one, placement
from jaxflash._spec import fused, sequences
from jaxflash._spec.layout import Layout, Sizes
from jaxflash._spec.spec import Spec

_AXES = {
    "BTNH": "(batch, length, heads + 2 * key heads, dim)",
    "BNTH": "(batch, heads + 2 * key heads, length, dim)",
}


def qkv_attention(
    qkv: ArrayLike,
    *,
    num_kv_heads: int | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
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
    """Self-attention on one array that holds the queries, the keys and the values.

    The results are those of `dot_product_attention` on three slices of `qkv`, and the other
    arguments mean what they mean there. But XLA would copy each slice, and concatenate their
    gradients. Here the kernels read `qkv` in place, and write its gradient as one array.

    Args:
      qkv: (batch, length, heads + 2 * key heads, dim): the query heads, then the key heads, then
        the value heads. `batch` stands for any number of axes, or none. float16, bfloat16 or
        float32. A CPU and `implementation="xla"` also take float64.
      num_kv_heads: the number of key heads, which must divide that of the query heads. By default
        they are equal. Static.

    Returns:
      The output, shaped (batch, length, heads, dim), in the dtype of `qkv`. With `return_residual`,
      a pair of that and the log-sum-exp. With `return_max_logit`, that comes last.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> x, weights = jnp.ones((2, 16, 128)), jnp.ones((128, (4 + 2 + 2) * 32))
      >>> qkv = (x @ weights).reshape(2, 16, -1, 32)
      >>> jaxflash.qkv_attention(qkv, num_kv_heads=2, is_causal=True).shape
      (2, 16, 4, 32)
    """
    options = dict(locals())
    del options["qkv"]
    checks.check_layout(layout)
    quantizing.refuse("`qkv_attention` takes no FP8", qkv=qkv)
    checks.check_dtype("qkv", qkv, allows_fp8=False)
    options["num_kv_heads"] = _check_heads(qkv, num_kv_heads, layout)
    sizes = _sizes(qkv, options["num_kv_heads"], layout)
    return batch_axes.over(_with_one_batch_axis, [qkv], options, sizes)


def _check_heads(qkv: Any, num_kv_heads: Any, layout: str) -> int:
    """Gives the number of key heads."""
    remedy = f"With layout={layout!r}, pass an array shaped {_AXES[layout]}."
    if qkv.ndim < 3 or qkv.shape[-1] == 0:
        raise ValueError(
            f"`qkv` has shape {qkv.shape}, but must have at least 3 axes, and a head size of at "
            f"least 1. {remedy}"
        )
    total = qkv.shape[Layout[layout].head_axis]
    if num_kv_heads is not None:
        kv_heads = _values.check_static_int("num_kv_heads", num_kv_heads)
        if kv_heads < 1 or total < 3 * kv_heads or total % kv_heads:
            raise ValueError(
                f"`num_kv_heads` is {kv_heads}, but the {total} heads of `qkv` must be twice that "
                f"many, plus a positive multiple of it for the queries. {remedy}"
            )
        return kv_heads
    # FlashAttention's packed layout would otherwise pass for a batch of 3-token sequences.
    if layout == "BTNH" and qkv.ndim == 5 and qkv.shape[-3] == 3:
        raise ValueError(
            f"`qkv` has shape {qkv.shape}, which looks like (batch, length, 3, heads, dim). Merge "
            "two axes with `jax.lax.collapse(qkv, 2, 4)`. If its length is 3, pass `num_kv_heads`."
        )
    if total == 0 or total % 3:
        raise ValueError(
            f"`qkv` has {total} heads, which is not a positive multiple of 3. If there are fewer "
            f"key heads than query heads, pass `num_kv_heads`. {remedy}"
        )
    return total // 3


def _sizes(qkv: Any, kv_heads: int, layout: str) -> Sizes:
    spec = Spec(layout=Layout[layout], fused_kv_heads=kv_heads)
    whole = jax.ShapeDtypeStruct((1,) * (4 - qkv.ndim) + qkv.shape, qkv.dtype)
    sizes = fused.sizes([whole], spec)
    checks.check_length("qkv", sizes.query_length)
    return sizes


def _with_one_batch_axis(arrays: list[Any], given: dict[str, Any]) -> Any:
    (qkv,), given = arrays, dict(given)
    sizes = _sizes(qkv, given.pop("num_kv_heads"), given["layout"])
    lengths = given.pop("query_seq_lengths"), given.pop("key_value_seq_lengths")
    options, spec = _options.check(sizes, sizes.batch, jnp.result_type(qkv), **given)
    spec = replace(spec, fused_kv_heads=sizes.kv_heads)
    if options.settings.low_precision:
        _low_precision.check("qkv", qkv, spec, given)
    options = for_derivatives_of(arrays, options)
    return _attention(qkv, checks.check_lengths(sizes.batch, *lengths), options, spec)


@as_one.jit(3)
def _attention(
    qkv: jax.Array, lengths: list[jax.Array | None], options: _options.Options, spec: Spec
) -> Any:
    batched = _values.with_rank(qkv, 4)
    # `call` gives empty keys a row of padding, which the queries must not get.
    arrays, spec = (placement.whole_heads if qkv.size else fused.split)(batched, spec)
    if options.settings.low_precision and spec.fused_kv_heads:  # rounding copies them anyway
        arrays, spec = fused.split(batched, spec)
    queries, keys = (sequences.padded(qkv.shape[spec.layout.length_axis], x) for x in lengths)
    is_ragged = any(x is not None for x in lengths)
    out, lse, *largest = call(arrays, queries, keys, options, spec, is_ragged=is_ragged)
    results = wanted(spec, out, lse, *largest)
    return jax.tree.map(lambda x: x.squeeze(0), results) if qkv.ndim == 3 else results
