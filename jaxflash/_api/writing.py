"""Writes new tokens into a paged cache."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxflash import _values
from jaxflash._api import checks, page_checks, quantizing
from jaxflash._api import pages as _pages
from jaxflash._quantized import Quantized, values_of
from jaxflash._rules import as_one, meshes, store
from jaxflash._spec import sequences
from jaxflash._spec.dtypes import FP8

Pages = TypeVar("Pages", jax.Array, Quantized)


def write_pages(
    pages: Pages,
    new: ArrayLike,
    page_table: ArrayLike,
    start: ArrayLike,
    *,
    cu_seqlens: ArrayLike | None = None,
    layer: ArrayLike | None = None,
) -> Pages:
    """Stores each sequence's new keys or values in its pages, from position `start` on.

    Under `jax.jit` with `pages` donated, it writes in place. A token is left out if its page number
    is negative, or if it belongs to no sequence. Where several tokens go to one slot, any of them
    may stay.

    In ints, lists and NumPy arrays, these are errors: a position outside the table, a page number
    that is too large, and offsets that are out of range or out of order. In JAX arrays, they make
    that sequence's later attention NaN, and never write to another sequence's pages.

    Args:
      pages: (pages, page size, key heads, dim), as from `empty_pages`, or a `Quantized` of that
        shape with a fixed scale. With `layer`, it has an axis for layers in front.
      new: (batch, length, key heads, dim), or (tokens, key heads, dim) with `cu_seqlens`. It is
        rounded to the pages' dtype. In 8-bit pages from `empty_pages`, each token's head gets the
        scale that fits it, or NaN if it is not finite. With a fixed scale, it saturates.
      page_table: (batch, most pages) integers, as in `paged_attention`.
      start: the position of the first new token: an int, or a (batch,) integer array.
      cu_seqlens: (batch + 1,) offsets of the sequences in `new`, as in `varlen_attention`.
      layer: which layer of stacked pages to write. It may be traced. If it is out of range there,
        nothing is written.

    Returns:
      The pages with the new tokens.

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> pages, new = jnp.zeros((3, 2, 1, 1)), jnp.array([7.0, 8.0]).reshape(1, 2, 1, 1)
      >>> jaxflash.write_pages(pages, new, jnp.array([[2, 0]]), 1).reshape(3, 2).tolist()
      [[8.0, 0.0], [0.0, 0.0], [0.0, 7.0]]
    """
    cache, scale = _pages.check_pages("pages", pages)
    values = values_of(cache)
    layer = _pages.check_layer(layer, "pages", values.shape)
    quantizing.refuse("`write_pages` itself rounds tokens with the pages' scale", new=new)
    checks.check_floats("new", new)
    batch, offsets = _pages.check_tokens("new", new, "cu_seqlens", cu_seqlens)
    if np.shape(new)[-2:] != values.shape[-2:]:
        raise ValueError(
            f"`new` has shape {np.shape(new)} and `pages` has shape {values.shape}, but their head "
            "counts and head sizes must be equal. Check the axis order."
        )
    table = _pages.check_table(page_table, batch, values.shape[-3])
    remedy = f"Pass an int, or an integer array of shape ({batch},)."
    first = _values.check_integers("start", start, batch, remedy)
    given = page_checks.Table.as_given(page_table, values.shape)
    page_checks.check_writes(given, start, _pages.count_tokens(new, cu_seqlens))
    cache = _write(cache, scale, new, table, first, offsets, layer)
    if isinstance(pages, Quantized) and scale is not None:
        return pages._replace(values=cache)
    return cache


@as_one.jit()
def _write(cache: Any, scale: Any, new: jax.Array, table: jax.Array, *others: Any) -> Any:
    if values_of(cache).size == 0 or len(table) == 0:
        return cache
    slots, new = meshes.automatically(_place_tokens, cache, scale, new, table, *others)
    return jax.tree.map(lambda x, tokens: store.store(x, slots, tokens), cache, new)


def _rounded(cache: Any, scale: Any, new: jax.Array, layer: Any) -> Any:
    if isinstance(cache, Quantized):
        return quantizing.by_token(new, cache.values.dtype)
    if cache.dtype == FP8:
        scale = 1 if scale is None else _pages.scale_of_layer(scale, layer)
        return quantizing.to_fp8(new, scale).reshape(new.shape)  # the scale may have more axes
    return new.astype(cache.dtype)


def _place_tokens(
    cache: Any,
    scale: Any,
    new: jax.Array,
    table: jax.Array,
    start: jax.Array,
    offsets: jax.Array | None,
    layer: jax.Array | None,
) -> tuple[jax.Array, Any]:
    """Each token's slot, and the tokens as the cache holds them."""
    pages = values_of(cache)
    (count, page_size), (batch, columns) = pages.shape[-4:-2], table.shape
    new, sequences, places = _padded(new) if offsets is None else _packed(new, offsets)
    first = jnp.broadcast_to(start, batch).at[sequences].get(mode="clip")
    positions = first + places
    numbers = table.at[sequences, positions // page_size].get(mode="clip")
    is_kept = (sequences >= 0) & (numbers >= 0)
    is_kept &= (positions >= 0) & (positions < columns * page_size)
    indices = [jnp.where(is_kept, numbers, count), positions % page_size]
    if layer is not None:  # a negative index would count from the end
        indices.insert(0, jnp.broadcast_to(jnp.where(layer < 0, len(pages), layer), len(new)))
    # Attention finds a missing page by itself, but not that tokens fell before the first.
    new = jnp.where((first < 0)[:, None, None], np.nan, new)
    return jnp.stack(indices, -1), _rounded(cache, scale, new, layer)


def _padded(new: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The tokens in one run, with each one's sequence and its place among that sequence's."""
    sequences, places = jnp.indices(new.shape[:2], jnp.int32).reshape(2, -1)
    return lax.collapse(new, 0, 2), sequences, places


def _packed(new: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Likewise, with the sequence -1 for a token that is left out.

    Wrong offsets cannot say how many slots a sequence owns, so it gets one token of NaN.
    """
    is_wrong = page_checks.has_wrong_offsets(offsets, len(new))
    starts = sequences.packed(len(new), offsets).starts
    owners, places = sequences.owners(starts, jnp.arange(len(new), dtype=jnp.int32))
    is_used = sequences.with_spare_sequences(~is_wrong)[owners + 1]
    marked = jnp.where(
        is_wrong & (jnp.diff(offsets) > 0), jnp.arange(len(is_wrong), dtype=jnp.int32), -1
    )
    return (
        jnp.pad(new, [(0, len(marked)), (0, 0), (0, 0)], constant_values=np.nan),
        jnp.concatenate([jnp.where(is_used, owners, -1), marked]),
        jnp.pad(places, (0, len(marked))),
    )
