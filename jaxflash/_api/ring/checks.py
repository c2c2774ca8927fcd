"""The checks that only a ring makes."""

from collections.abc import Hashable
from typing import Any

from jax import lax

from jaxflash import _masks, _values
from jaxflash._api import checks
from jaxflash._api.ring import masks
from jaxflash._masks import Mask, makers
from jaxflash._spec.layout import Sizes

_AXES = "batch, heads, this device's queries, the keys of all devices"


def count_devices(axis_name: Any, axes: tuple[Any, ...]) -> int:
    remedy = (
        "Call `ring_attention` inside `jax.shard_map` or `jax.pmap`, and pass the name of the axis "
        "that the sequence is sharded over, or a tuple of names."
    )
    problem = f"`axis_name` is {_values.describe(axis_name)}"
    if not axes or not all(isinstance(x, Hashable) for x in axes) or len({*axes}) < len(axes):
        raise ValueError(f"{problem}, but must name one or more different axes. {remedy}")
    try:
        return lax.axis_size(axes)
    except (NameError, ValueError):  # JAX takes an int for an axis of an array
        raise ValueError(f"{problem}, but no such axis is mapped here. {remedy}") from None


def check_one_batch_axis(**operands: Any) -> None:
    query = operands["query"]
    for name, x in operands.items():
        if x.ndim > 4 or (x.shape[:-3] or (1,)) != (query.shape[:-3] or (1,)):
            raise ValueError(
                f"`{name}` has shape {x.shape} and `query` has shape {query.shape}, but they may "
                "have only one batch axis, of equal size. For more, or to share keys and values "
                "among examples, use `jax.vmap`."
            )


def check_whole_lengths(sizes: Sizes, devices: int) -> None:
    for name, length in (("query", sizes.query_length), ("key", sizes.key_length)):
        if devices * length > checks.MAX_LENGTH:
            raise ValueError(
                f"`{name}` has length {length} on each of {devices} devices, but must have at most "
                f"{checks.MAX_LENGTH} in all. Split the sequence over several calls."
            )


def check_rows(name: str, array: Any, sizes: Sizes, devices: int) -> None:
    """Of a bias or a mask array. What is no array is left to the shared checks."""
    if _values.is_array(array):
        shape = sizes.batch, sizes.heads, sizes.query_length, devices * sizes.key_length
        _values.check_broadcast(name, array.shape, shape, _AXES)


def check_masks(
    mask: Any, segment_ids: Any, query_offset: Any, sizes: Sizes, devices: int
) -> list[Mask]:
    """Gives those of the two that are given. Each kind's arrays cover other tokens."""
    given = [] if mask is None else [_masks.as_mask(mask)]
    if segment_ids is not None:
        given.insert(0, makers.make_segments("segment_ids", segment_ids, sizes.batch))
    for part in masks.parts(_masks.all_of(given)):
        if not isinstance(part, masks.KINDS):
            raise NotImplementedError(
                f"`mask` holds a {type(part).__name__}, which a ring cannot cut into blocks. Pass "
                "an array or a function in its place."
            )
        if isinstance(part, _masks.Dense):
            check_rows("mask", part.values, sizes, devices)
        else:
            shards = 1 if isinstance(part, _masks.Segments) else devices
            lengths = shards * sizes.query_length, shards * sizes.key_length
            part._check((sizes.batch, sizes.heads, *lengths))
        _values.check_near_offset(query_offset, part._position_readers())
    # Like causality, the windows that chunks lie within bound the band and the steps.
    factors = (x for part in given for x in part._factors() if isinstance(x, _masks.Chunks))
    return given + [window for x in factors for window in x._windows()]
