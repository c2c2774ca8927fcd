"""The attention of Flax's layers, in linen and NNX."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._adapters import flax_decoding, shared
from jaxflash._api import batch_axes, checks
from jaxflash._spec.layout import Sizes


def attend(
    operands: list[jax.Array],
    from_layer: dict[str, Any],
    options: dict[str, Any],
    module: Any,
    widens: bool = False,
    layer: Any = None,
) -> jax.Array:
    """The layer's own mask tells a decoding step's position. `module` is sown with the weights.

    `widens` gives both results at least 32 bits. `layer` is sown with the largest logit, if the
    options ask for that.
    """
    mask_object, mask = flax_decoding.split(from_layer["mask"])
    sizes = checks.check_padded("BTNH", *operands)
    step = None
    if not flax_decoding.has_own_position(options):
        step = flax_decoding.position(mask_object, mask, sizes)
    own = shared.join(from_layer | {"mask": mask_object}, {"mask": shared.as_layer_mask(mask)})
    options = shared.join(own, options) | {"step": step}

    def run(function: Callable[..., Any], arrays: list[jax.Array]) -> Any:
        return batch_axes.over(partial(_at_step, function, sizes), arrays, options, sizes)

    out = run(shared.attend, operands)
    if options.get("return_max_logit"):
        out, largest = out
        _sow(layer, "max_logit", largest)
    out = out.astype(jnp.promote_types(out.dtype, jnp.float32)) if widens else out
    if module is not None:
        _sow(module, "attention_weights", run(shared.weights, operands[:2]).astype(out.dtype))
    return out


def _at_step(
    function: Callable[..., jax.Array], sizes: Sizes, arrays: list[Any], options: dict[str, Any]
) -> Any:
    options = dict(options)
    if (step := options.pop("step")) is not None:
        options = flax_decoding.at_position(options, step, sizes)
    return function(*arrays, **options)


def _sow(module: Any, name: str, value: jax.Array) -> None:
    nnx = sys.modules.get("flax.nnx")
    kind = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
    module.sow(kind, name, value)
