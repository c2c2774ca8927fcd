"""Which queries and keys of a call take part in any score, as the bits that live.h reads.

`queries` and `keys` give None where the mask rules out no token that the lengths do not.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflash import _masks
from jaxflash._masks import Mask, reach
from jaxflash._masks.places import Run, Runs
from jaxflash._spec import sequences

LONGEST_TILE = 256  # of any kernel, in tokens


def queries(mask: Mask | None) -> jax.Array | None:
    return _words_if_any(reach.by_parts(mask, lambda part: part._live_tokens(axis=2)))


def keys(
    mask: Mask | None, offset: jax.Array, queries: sequences.Axis, keys: sequences.Axis, rows: int
) -> jax.Array | None:
    """`rows` are those of the key's array, or those that a page table spans."""
    places = jnp.arange(rows, dtype=jnp.int32)[None]
    owners = None
    if jnp.ndim(keys.starts):  # packed sequences share one row of bits
        owners, places = sequences.owners(keys.starts, places)

    def per_key(x: jax.Array) -> jax.Array:
        x = x.reshape(-1)
        return x[:, None] if owners is None else jnp.take(x, owners, mode="clip")

    def of_part(part: Any) -> Any:
        (leaf,) = part._leaves()
        if not leaf._is_by_position:
            return part._live_tokens(axis=3)
        positions = Run(per_key(offset), per_key(offset + queries.lengths - 1))
        return part._reaches(Runs(positions, Run(places, places), per_key))

    return _words_if_any(reach.by_parts(_without_upper_edges(mask), of_part))


def tokens(side: jax.Array | None, lengths: jax.Array, rows: int) -> jax.Array:
    """(examples or 1, rows) booleans, from a side of such bits and each example's length."""
    is_live = jnp.arange(rows, dtype=jnp.int32)[None] < lengths[:, None]
    return is_live if side is None else is_live & flags(side[:, 0], rows)


def flags(words: jax.Array, rows: int) -> jax.Array:
    """The first so many of the booleans that `words` packs."""
    words = words[..., 0, 0, :, None]
    bits = words >> jax.lax.broadcast_to_rank(jnp.arange(32, dtype=jnp.uint32), words.ndim) & 1
    return jax.lax.collapse(bits, -2)[..., :rows] == 1


def _without_upper_edges(mask: Any) -> Any:
    """The table of sequences ends the keys where the band does."""
    if isinstance(mask, _masks.Both):
        return _masks.Both(_without_upper_edges(mask.first), _without_upper_edges(mask.second))
    return _masks.Window(mask.left, None) if isinstance(mask, _masks.Window) else mask


def _words_if_any(is_live: Any) -> jax.Array | None:
    return None if is_live is True else words(is_live)


def words(is_live: jax.Array) -> jax.Array:
    """Shaped (..., 1, 1, words), from booleans along the last axis."""
    widths = [(0, 0)] * (is_live.ndim - 1) + [(0, LONGEST_TILE + -is_live.shape[-1] % 32)]
    padded = jnp.pad(is_live, widths, constant_values=True)[..., None, None, :]
    bits = padded.reshape(*padded.shape[:-1], -1, 32).astype(jnp.uint32)
    # For so few words, a GPU does this in a third of the time that `pack_bits` takes.
    places = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return (bits << places).sum(-1, dtype=jnp.uint32)
