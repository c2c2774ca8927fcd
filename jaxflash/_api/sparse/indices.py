"""Checks the lists of keys that a caller gives."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxflash import _values
from jaxflash._values import ceil_div, describe


def check(
    indices: Any, block_size: Any, rows: tuple[int, ...], kv_heads: int, keys: int
) -> tuple[Any, int]:
    """Gives int32 (batch or 1, queries, key heads or 1, k) with k > 0, and the size of a block.

    `rows` are the query's axes before its heads, and `keys` is how many keys there are.
    """
    block = min(_values.check_size("block_size", block_size), max(keys, 1))
    array = _values.as_array(indices, "indices")
    if not _values.is_array(array) or not _values.is_integer(array):
        raise TypeError(
            f"`indices` is {describe(indices)}, but must be an array of integers. Pass the numbers "
            "of the keys that each query sees, with -1 for padding."
        )
    shapes = {(*x, heads) for x in (rows, (1, *rows[1:])) for heads in (1, kv_heads)}
    if array.shape[:-1] not in shapes or array.shape[-3] != rows[-1]:
        raise ValueError(
            f"`indices` has shape {array.shape}, but must have "
            f"({', '.join(map(str, rows))}, {kv_heads} or 1, k): a list for each query and key "
            "head. For one list that all heads share, pass `indices[..., None, :]`."
        )
    if _values.is_on_host(array) and array.size and array.max() >= ceil_div(keys, block):
        unit = "keys" if block_size == 1 else f"blocks of {block_size} keys"
        raise ValueError(
            f"`indices` holds {array.max()}, but there are {ceil_div(keys, block)} {unit}. Count "
            "from 0, and pad with -1."
        )
    array = _values.with_rank(_values.as_position(array), 4)
    if array.shape[-1] == 0:
        array = jnp.pad(array, [(0, 0)] * 3 + [(0, 1)], constant_values=np.int32(-1))
    return array, block


def refuse_block_size(block_size: Any) -> None:
    if _values.check_static_int("block_size", block_size) != 1:
        raise ValueError(
            f"`block_size` is {block_size}, but `indices` is None. Pass the blocks that each query "
            "sees, or leave it out."
        )


def refuse_beside(**options: Any) -> None:
    for name, x in options.items():
        if x is not None:
            raise ValueError(
                f"`{name}` is {describe(x)}, but a call with `indices` takes none. Leave one out; "
                "to hide a key, take it off the list."
            )
