"""What every adapter does with the options of `dot_product_attention`."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash import _masks, _values
from jaxflash._api import checks
from jaxflash._api.dense import dot_product_attention
from jaxflash._api.weights import attention_weights

_OPTIONS = [*inspect.signature(dot_product_attention).parameters][3:]
_OF_WEIGHTS = {*inspect.signature(attention_weights).parameters} - {"dropout_rate", "dropout_rng"}
_NO_LAYER_HAS = {
    "layout": "Leave it out.",
    "return_residual": "Call `jaxflash.dot_product_attention` for the residual.",
}


# It changes what a layer returns, so only the code that calls the layer can ask for it.
ONLY_FOR_CALLS = dict(return_max_logit="Pass it to the layer's call.")


def check_options(caller: str, options: Mapping[str, Any], **refused: str) -> None:
    """`refused` has a remedy for each option that the framework has its own way to give."""
    remedies = _NO_LAYER_HAS | refused
    taken = [x for x in _OPTIONS if x not in remedies]
    for name, value in options.items():
        if name not in taken:
            likeliest = [f"Did you mean `{x}`?" for x in difflib.get_close_matches(name, taken, 1)]
            remedy = remedies.get(name, *likeliest or ["See `jaxflash.dot_product_attention`."])
            raise TypeError(
                f"`{name}` is {_values.describe(value)}, but {caller} has no such option. {remedy}"
            )


def join(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Masks, causality and biases apply together. Of any other option, the second counts."""
    joined = {**first, **second}
    for name, both in (("mask", _both_masks), ("bias", _both_biases), ("is_causal", _either_flag)):
        if name in first and name in second:
            a, b = first[name], second[name]
            joined[name] = b if a is None else a if b is None else both(a, b)
    return joined


def as_layer_mask(mask: Any) -> Any:
    """The frameworks hide a score with a zero of any dtype."""
    mask = _values.as_array(mask, "mask")
    return mask != 0 if _values.is_real(mask) else mask


def attend(query: Any, key: Any, value: Any, **options: Any) -> Any:
    """As a framework's own attention, it promotes dtypes and has forward-mode derivatives."""
    options["mask"] = as_layer_mask(options.get("mask"))
    options.setdefault("forward_mode", True)
    return dot_product_attention(*_promoted(query, key, value), **options)


def map_output(function: Callable[[jax.Array], jax.Array], results: Any) -> Any:
    """`results` are the output, or a pair of that and the largest logit."""
    if isinstance(results, tuple):
        return function(results[0]), results[1]
    return function(results)


def weights(query: Any, key: Any, **options: Any) -> jax.Array:
    """Before dropout, as the frameworks report them."""
    options["mask"] = as_layer_mask(options.get("mask"))
    own = {name: x for name, x in options.items() if name in _OF_WEIGHTS}
    return attention_weights(*_promoted(query, key), **own)


class Bound:
    """Options that a layer keeps as constants. Unlike a dict of arrays, they can be static."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
                raise TypeError(
                    f"`{name}` is traced, but a layer keeps its options as constants. Pass it to "
                    "the layer's call."
                )
        self.options = dict(options)

    def _key(self) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten(self.options)
        return tree, *(_by_value(x) if _values.is_array(x) else x for x in leaves)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Bound) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(tuple(sorted(self.options)))

    def __repr__(self) -> str:
        return repr(self.options)


def _by_value(x: Any) -> tuple[Any, ...]:
    return x.dtype, x.shape, np.asarray(x).tobytes()


def _promoted(*operands: Any) -> list[Any]:
    dtype = jnp.result_type(*operands)
    return [x.astype(dtype) for x in operands]


def _both_masks(first: Any, second: Any) -> _masks.Mask:
    return _masks.as_mask(as_layer_mask(first)) & as_layer_mask(second)


def _both_biases(*biases: Any) -> jax.Array:
    first, second = (jnp.asarray(_values.as_real(_values.as_array(x, "bias"))) for x in biases)
    dtype = jnp.result_type(first, second, jnp.float32)
    return jnp.add(*(x.astype(dtype) for x in jnp.broadcast_arrays(first, second)))


def _either_flag(*flags: Any) -> bool:
    for flag in flags:
        checks.check_flags(is_causal=flag)
    return any(flags)
