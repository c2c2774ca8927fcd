"""The entry point for paged caches."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash import _masks, _values
from jaxflash._api import checks, page_checks, quantizing
from jaxflash._api import options as _options
from jaxflash._api import pages as _pages
from jaxflash._api.call import call, wanted
from jaxflash._api.page_checks import Reads, Table
from jaxflash._api.sparse import indices as _indices
from jaxflash._quantized import Quantized, values_of
from jaxflash._rules import as_one, meshes
from jaxflash._spec import sequences
from jaxflash._spec.dtypes import accumulator_dtype, output_dtype
from jaxflash._spec.spec import Spec

# On a GPU, XLA sums a row in one block. So a long row of the page table is folded first.
_LONG_ROW, _FOLDS = 4096, 8


def paged_attention(
    query: ArrayLike | Quantized,
    key_pages: ArrayLike | Quantized,
    value_pages: ArrayLike | Quantized | None,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    is_causal: bool = False,
    cu_seqlens_q: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    value_dim: int | None = None,
    indices: ArrayLike | None = None,
    block_size: int = 1,
    mask: ArrayLike | _masks.Mask | None = None,
    scale: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    return_residual: bool = False,
    implementation: Literal["xla", "cudnn"] | None = None,
    query_offset: ArrayLike | Literal["end"] = "end",
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    num_splits: int | None = None,
) -> Any:
    """Attention over keys and values that lie in pages, which are read in place.

    Key j of sequence n is `key_pages[page_table[n, j // page size], j % page size]`. Slots and
    table entries past a sequence's length have no effect, whatever they hold. There are no
    gradients.

    It is not causal by default. A decoder's prefill must pass `is_causal=True`.

    A missing page is an error in a list or a NumPy array, and so is a length, an offset or a layer
    that is out of range. In a JAX array, such a mistake makes that sequence's results NaN.

    Args:
      query: (batch, length, heads, dim), or (tokens, heads, dim) with `cu_seqlens_q`.
      key_pages: (pages, page size, key heads, dim), as from `empty_pages`, with the new tokens
        already written. With `layer`, both caches have an axis for layers in front.
      value_pages: (pages, page size, key heads, value dim), or None with `value_dim`.
      page_table: (batch, most pages) integers. Sequences may share pages. A page that the window,
        chunks and prefix hide from every query may have any number, such as -1.
      kv_lengths: (batch,), the number of keys in each sequence, with the new tokens.
      is_causal: a query sees the keys up to its position. Static.
      cu_seqlens_q: (batch + 1,) offsets of the sequences in `query`, as in `varlen_attention`.
      query_seq_lengths: (batch,), for padded queries. It cannot be used with `cu_seqlens_q`.
      layer: which layer of stacked pages to read. It may be traced.
      value_dim: makes this many of the keys' first channels the values, as in multi-head latent
        attention. Static.
      indices: the keys that each query sees, as in `sparse_attention`, counted within its sequence.
        It is shaped like `query`, but with key heads or 1 for the heads, and k for the head size.
        Such a call takes no `mask`, `alibi_slopes` or `score_mod`.
      block_size: how many keys an entry of `indices` stands for. Static.
      mask: an array that broadcasts to (batch, heads, n, n), for n new tokens. Entry (i, j) says
        whether new token i sees new token j. With n + m columns, the first m are the tokens that
        were cached last. Earlier ones stay visible. With `cu_seqlens_q`, n is the array's number of
        rows, or of columns if it has one row, and it covers each sequence's first n new tokens. It
        may also be built from `causal`, `window`, `chunks`, `prefix` and `from_function`, with or
        without arrays.
      query_offset: by default "end", which lines each sequence's last query up with its last key.
      reproducible: a sequence's results are bitwise the same whatever else is in the batch. On a
        CPU they always are. Static.

    The other options and the results are those of `dot_product_attention`.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> q, k = jnp.zeros((1, 1, 1, 8)), jnp.zeros((3, 2, 1, 8))
      >>> v = jnp.array([9.0, 0, 0, 0, 1, 2]).reshape(3, 2, 1, 1)
      >>> jaxflash.paged_attention(q, k, v, jnp.array([[2, 0]]), jnp.array([3])).ravel().tolist()
      [4.0]
    """
    queries = values_of(query)
    checks.check_dtype("query", queries, allows_fp8=True)
    batch, offsets = _pages.check_tokens("query", queries, "cu_seqlens_q", cu_seqlens_q)
    keys, key_scale = _pages.check_pages("key_pages", key_pages)
    shape = values_of(keys).shape
    checks.check_value_dim(value_dim, shape[-1], "value_pages", values_of(value_pages))
    values, value_scale = None, key_scale
    if value_pages is not None:
        values, value_scale = _pages.check_pages("value_pages", value_pages)
    sizes = checks.check_paged(queries, *map(values_of, (keys, keys if values is None else values)))
    _check_scaled_alike(keys, values)
    scales = quantizing.check_fixed_scale("query", query, keys=values_of(keys)), key_scale
    layer = _pages.check_layer(layer, "key_pages", shape)
    table = _pages.check_table(page_table, batch, shape[-3])
    lengths = _check_lengths(batch, offsets, query_seq_lengths, kv_lengths)
    options, spec = _options.check(
        sizes,
        batch,
        jnp.result_type(queries),
        head_scales=(*scales, value_scale),
        mask=None if mask is None else _among_new(mask, sizes.query_length, offsets is not None),
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        return_residual=return_residual,
        query_offset=query_offset,
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        score_mod=score_mod,
        precision=precision,
        reproducible=reproducible,
        num_splits=num_splits,
        implementation=implementation,
    )
    if query_seq_lengths is not None:
        page_checks.check_query_lengths(query_seq_lengths, sizes.query_length)
    counts = _pages.count_tokens(queries, cu_seqlens_q) if lengths[0] is None else query_seq_lengths
    offset = None if options.query_offset is None else query_offset
    reads = Reads(counts, kv_lengths, offset, options.mask)
    page_checks.check_reads(Table.as_given(page_table, shape), reads)
    spec = replace(spec, page_size=shape[-3], value_dim=int(value_dim or 0))
    options = options._replace(page_table=table)
    complications = offsets, lengths[0], offset, mask, local_window_size, sinks, indices
    if all(x is None for x in complications):
        # Saturating them would take a GPU one more launch.
        is_ready = isinstance(kv_lengths, jax.Array) and kv_lengths.dtype == np.int32
        options = options._replace(kv_lengths=kv_lengths if is_ready else lengths[1])
    if indices is None:
        _indices.refuse_block_size(block_size)
    else:
        _indices.refuse_beside(mask=mask, alibi_slopes=alibi_slopes, score_mod=score_mod)
        span = table.shape[1] * spec.page_size
        lists, block = _indices.check(indices, block_size, queries.shape[:-2], sizes.kv_heads, span)
        options, spec = options._replace(lists=lists), replace(spec, list_block=block)
    return _attention([queries, keys, values], layer, offsets, lengths, options, spec)


def _check_scaled_alike(keys: Any, values: Any) -> None:
    if values is not None and isinstance(keys, Quantized) != isinstance(values, Quantized):
        own, other = ("key", "value") if isinstance(keys, Quantized) else ("value", "key")
        raise TypeError(
            f"`{own}_pages` has a scale for each token, but `{other}_pages` has not. Make both "
            "with `jaxflash.empty_pages`."
        )


def _check_lengths(batch: int, offsets: Any, query_seq_lengths: Any, kv_lengths: Any) -> list[Any]:
    if offsets is not None and query_seq_lengths is not None:
        raise ValueError(
            f"`query_seq_lengths` is {_values.describe(query_seq_lengths)}, but `cu_seqlens_q` "
            "gives the queries' lengths already. Leave it out."
        )
    of_queries, _ = checks.check_lengths(batch, query_seq_lengths, None)
    return [of_queries, checks.check_per_example("kv_lengths", kv_lengths, batch)]


def _among_new(mask: Any, query_length: int, is_packed: bool) -> _masks.Mask:
    """Makes the mask's arrays count among the new tokens."""

    def convert(part: Any) -> _masks.Mask:
        if isinstance(part, _masks.Dense):
            rows, columns = (1, 1, *part.values.shape)[-2:]
            size = (rows if rows > 1 else max(columns, 1)) if is_packed else query_length
            return _masks.NewTokens(part.values, size, max(columns - size, 0))
        if not part._is_by_position:
            raise TypeError(
                f"`mask` holds {_values.describe(part)}, but with pages it must be built from "
                "boolean arrays, `causal`, `window`, `chunks`, `prefix` and `from_function`. To "
                "skip blocks of keys, leave their pages out of the table."
            )
        return part

    return _masks.as_mask(mask)._map(convert)


@as_one.jit(5)
def _attention(
    arrays: list[Any],
    layer: jax.Array | None,
    offsets: jax.Array | None,
    lengths: list[jax.Array | None],
    options: _options.Options,
    spec: Spec,
) -> Any:
    query, *pages = arrays
    cached = values_of(pages[0])
    if isinstance(pages[0], Quantized):  # FP8 products would leave no room for the tokens' scales
        query = query.astype(output_dtype(query.dtype))
    if layer is not None:
        options = meshes.automatically(partial(_in_layer, *cached.shape[:2]), layer, options)
    pool = math.prod(cached.shape[:-3]), spec.page_size
    sinks = meshes.automatically(partial(_sinks, pool), query, offsets, lengths, options)
    options = options._replace(sinks=sinks)
    caches = jax.tree.map(_as_one_example, pages)
    keys = sequences.padded(options.page_table.shape[1] * spec.page_size, lengths[1])
    if offsets is None:
        rows, counts = query.shape[1], lengths[0]
        # A negative length would leave no row to hold the NaN.
        counts = None if counts is None else jnp.where(counts < 0, rows, counts)
        queries = sequences.padded(rows, counts)
        out, lse = call([query, *caches], queries, keys, options, spec)
    else:
        queries = sequences.packed(len(query), offsets)
        results = call([query[None], *caches], queries, keys, options, spec, is_packed=True)
        out, lse = (x[0] for x in results)
    return wanted(spec, out, lse)


def _as_one_example(pages: jax.Array) -> jax.Array:
    """(1, slots, heads, dim). Any shard may need any slot, so those are gathered."""
    whole = [axis for axis, size in enumerate(pages.shape) if axis < pages.ndim - 2 or size == 1]
    return jax.lax.collapse(meshes.unshard(pages, *whole), 0, -2)[None]


def _in_layer(
    layers: int, pages: int, layer: jax.Array, options: _options.Options
) -> _options.Options:
    """Numbers the layer's pages among those of all layers. A missing one stays missing."""
    table, (query_scale, *scales) = options.page_table, options.head_scales
    exists = (table >= 0) & (table < pages) & (layer >= 0) & (layer < layers)
    return options._replace(
        page_table=jnp.where(exists, table + layer * pages, -1),
        head_scales=(query_scale, *(_pages.scale_of_layer(x, layer) for x in scales)),
    )


def _sinks(
    pool: tuple[int, int],
    query: jax.Array,
    offsets: jax.Array | None,
    lengths: list[Any],
    options: _options.Options,
) -> jax.Array:
    """Shaped (batch, heads or 1). A NaN sink spoils a sequence with no pass over the output."""
    counts, rows = lengths[0], query.shape[-3]
    if offsets is not None:
        counts, is_wrong = jnp.diff(offsets), page_checks.has_wrong_offsets(offsets, rows)
    else:
        counts = jnp.int32(rows) if counts is None else counts
        is_wrong = (counts < 0) | (counts > rows)
    reads = Reads(counts, lengths[1], options.query_offset, options.mask)
    table = Table(options.page_table, *pool)
    is_wrong = is_wrong.reshape(-1, 1) | page_checks.lacks_keys(table, reads)
    if is_wrong.shape[1] >= _LONG_ROW and is_wrong.shape[1] % _FOLDS == 0:
        is_wrong = reduce(jnp.logical_or, jnp.split(is_wrong, _FOLDS, 1))
    # A sink of -inf is none. A choice after the sum would be one more kernel on a GPU.
    terms = jnp.where(is_wrong, np.nan, np.float32(-np.inf if options.sinks is None else 0))
    sums = terms.sum(1, keepdims=True)
    if options.sinks is None:
        return sums
    return jnp.where(
        jnp.isnan(sums), np.nan, options.sinks.astype(accumulator_dtype(query.dtype))[None]
    )
