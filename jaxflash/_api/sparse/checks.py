"""The checks that `top_keys`, `indexer_scores` and `sparse_weights` share."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxflash._api import checks, quantizing
from jaxflash._api import options as _options
from jaxflash._api.sparse import indices as _indices
from jaxflash._spec.layout import Sizes
from jaxflash._spec.spec import Spec
from jaxflash._values import as_array


def check_operands(query: Any, key: Any) -> Sizes:
    quantizing.refuse("the indexer's functions take no 8-bit arrays", query=query, key=key)
    sizes = checks.check_padded("BTNH", query, key, key)
    checks.check_four_axes(query=query, key=key)
    return sizes


def check_lists(indices: Any, block_size: Any, sizes: Sizes) -> tuple[Any, int]:
    """As for `sparse_attention`, but lists of no length stay so, since they shape the result."""
    rows = sizes.batch, sizes.query_length
    lists, block = _indices.check(indices, block_size, rows, sizes.kv_heads, sizes.key_length)
    return lists[..., :0] if np.shape(as_array(indices, "indices"))[-1] == 0 else lists, block


def check_rows(name: str, x: Any, sizes: Sizes) -> None:
    checks.check_floats(name, x)
    shape = sizes.batch, sizes.query_length, sizes.heads
    if x.shape != shape:
        raise ValueError(
            f"`{name}` has shape {x.shape}, but must have {shape}. Pass one number for each query "
            "and head, shaped (batch, query length, heads)."
        )


def check_options(
    sizes: Sizes, query: Any, query_seq_lengths: Any, key_value_seq_lengths: Any, **given: Any
) -> tuple[list[Any], _options.Options, Spec]:
    lengths = checks.check_lengths(sizes.batch, query_seq_lengths, key_value_seq_lengths)
    return lengths, *_options.check(sizes, sizes.batch, jnp.result_type(query), **given)
