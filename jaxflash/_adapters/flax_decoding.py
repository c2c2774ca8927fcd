"""Makes a Flax layer's decoding step one row of its training pass.

A layer tells its `attention_fn` no position. It passes one query, the whole cache, and
`combine_masks(the caller's mask, the slots written so far)`.
"""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash import _masks, _values
from jaxflash._api import checks
from jaxflash._masks import Mask, makers
from jaxflash._masks.places import Step
from jaxflash._rules import meshes
from jaxflash._spec.layout import Sizes
from jaxflash._values import is_array, with_rank


class Uncombined(NamedTuple):
    given: Mask
    written: jax.Array


def wrap_combine_masks() -> None:
    """The layers' own fails on a mask object, and loses the position if a mask hides that slot."""
    for name in ("flax.linen.attention", "flax.nnx.nn.attention"):
        with contextlib.suppress(ImportError):  # `attention_fn` itself needs neither
            module: Any = importlib.import_module(name)
            own = module.combine_masks
            module.combine_masks = functools.wraps(own)(
                functools.partial(combine_keeping_both, own)
            )


def combine_keeping_both(combine_masks: Callable[..., Any], *masks: Any, **options: Any) -> Any:
    is_step = len(masks) == 2 and is_array(masks[1]) and masks[1].shape[-2:-1] == (1,)
    if options or not is_step or masks[0] is None:
        return combine_masks(*masks, **options)
    if isinstance(masks[0], Mask):
        return Uncombined(*masks)
    # Any other attention function reads -0.0 as the 0 that it was.
    combined = combine_masks(*masks)
    return jnp.where(jnp.logical_and(masks[1], combined == 0), -0.0, combined)


def split(mask: Any) -> tuple[Mask | None, Any]:
    """What a layer passed, as a mask object and an array. Either may be None."""
    if isinstance(mask, Uncombined):
        return mask
    return (mask, None) if isinstance(mask, Mask) else (None, _values.as_array(mask, "mask"))


def position(mask_object: Mask | None, mask: Any, sizes: Sizes) -> jax.Array | None:
    """The last written slot, shaped (batch..., 1, 1, 1), if the call is a decoding step."""
    if sizes.query_length != 1:
        return None
    row = sizes.heads, 1, sizes.key_length
    if mask is None and mask_object is not None:
        mask = _joined_rows(mask_object, (sizes.batch_shape[-1], *row))
    if not is_array(mask):
        return None
    scores = *sizes.batch_shape, *row
    _values.check_broadcast("mask", mask.shape, scores, "batch..., heads, query length, key length")
    is_written = mask != 0
    if jnp.issubdtype(mask.dtype, jnp.floating):
        is_written |= jnp.signbit(mask)
    is_written = with_rank(is_written, len(scores))
    slots = with_rank(jnp.arange(sizes.key_length, dtype=jnp.int32), len(scores))
    return jnp.where(is_written, slots, 0).max((-3, -1), keepdims=True, initial=0)


def _joined_rows(mask: Mask, scores: _masks.ScoreShape) -> Any:
    """The layer's array, where a function around `attention_fn` has joined it to a mask object."""
    arrays = [x for x in mask._factors() if isinstance(x, _masks.Dense)]
    rows = [x for x in arrays if x.values.shape[-2:-1] in ((), (1,))]
    for row in rows:
        row._check(scores)
    return functools.reduce(operator.and_, (with_rank(x.values, 4) for x in rows)) if rows else None


def has_own_position(options: dict[str, Any]) -> bool:
    offset = options.get("query_offset")
    if isinstance(offset, str) and offset == "end":  # without lengths, of the written slots
        return options.get("key_value_seq_lengths") is not None
    return "query_offset" in options


def at_position(options: dict[str, Any], position: jax.Array, sizes: Sizes) -> dict[str, Any]:
    """Options with a row for each of the cache's slots keep the one at `position`."""
    batch, length, position = sizes.batch_shape[-1], sizes.key_length, position.reshape(-1)
    mask = _masks.as_mask(options["mask"])
    if (ids := options.get("segment_ids")) is not None:
        mask &= makers.make_segments("segment_ids", ids, batch)
    mask = mask._map(lambda part: part._at_step(Step(position, batch, length, _row)))
    offset = position.reshape(()) if position.size == 1 else position
    lengths, _ = checks.check_lengths(batch, options.get("query_seq_lengths"), None)
    return options | dict(
        query_offset=offset,
        mask=mask,
        segment_ids=None,
        bias=_row(_values.as_array(options["bias"], "bias"), position, length),
        query_seq_lengths=None if lengths is None else lengths - offset,
    )


def _row(x: Any, index: jax.Array, rows: int) -> Any:
    """An array that has not that many rows is left for the checks."""
    if not is_array(x) or not 2 <= x.ndim <= 4 or not 1 < x.shape[-2] == rows:
        return x
    x, index = with_rank(x, 4), index[:, None, None, None]
    row = meshes.automatically(functools.partial(jnp.take_along_axis, axis=2), x, index)
    if mesh := meshes.explicit_mesh((x, index)):
        (batch, heads, *_), (by_index, *_) = (jax.typeof(y).sharding.spec for y in (x, index))
        batch = batch or (None if by_index == heads else by_index)
        return jax.reshard(row, jax.NamedSharding(mesh, jax.P(batch, heads)))
    return row
