"""The call of Haiku's multi-head layer, around a function that attends."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax

from jaxflash import _values
from jaxflash._adapters import shared


def check_mask(mask: Any, *inputs: jax.Array) -> None:
    """Haiku asks for every axis, so that a batch axis is never taken for the heads."""
    mask, rank = _values.as_array(mask, "mask"), max(x.ndim for x in inputs) + 1
    if _values.is_array(mask) and mask.ndim != rank:
        raise ValueError(
            f"`mask` has shape {mask.shape}, but must have {rank} axes: (batch..., heads, query "
            "length, key length). Give it an axis of size 1 for each that it lacks."
        )


def call(
    attend: Callable[..., Any], layer: Any, query: jax.Array, key: jax.Array, value: jax.Array
) -> Any:
    """Makes the modules that Haiku's layer makes, under the same names and in the same order."""
    attended = attend(
        layer._linear_projection(query, layer.key_size, "query"),
        layer._linear_projection(key, layer.key_size, "key"),
        layer._linear_projection(value, layer.value_size, "value"),
    )
    settings = dict(w_init=layer.w_init, with_bias=layer.with_bias, b_init=layer.b_init)
    project = hk.Linear(layer.model_size, **settings)
    return shared.map_output(lambda x: project(jax.lax.collapse(x, x.ndim - 2)), attended)
