"""A multi-head attention layer for Equinox."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
from jax.typing import ArrayLike

from jaxflash import _values
from jaxflash._adapters import equinox as adapter
from jaxflash._adapters import shared
from jaxflash._masks import Mask

__all__ = ["MultiheadAttention", "convert"]

Model = TypeVar("Model")


class MultiheadAttention(eqx.nn.MultiheadAttention):
    """`equinox.nn.MultiheadAttention` with fused attention, and optionally grouped query heads.

    It has that layer's arguments, fields and initial weights, and reads its checkpoints.
    `num_kv_heads` is the number of key and value heads, which must divide `num_heads`: query head n
    reads key head n // (num_heads / num_kv_heads). Further keywords are options of
    `jaxflash.dot_product_attention` for every call. They are constants, and get no gradients.

    A query that sees no key attends to 0, where Equinox takes the mean of all values, and dropout
    draws another pattern than Equinox's from the same key.
    """

    num_kv_heads: int = eqx.field(static=True)
    bound: shared.Bound = eqx.field(static=True)

    def __init__(
        self,
        num_heads: int,
        query_size: int,
        key_size: int | None = None,
        value_size: int | None = None,
        output_size: int | None = None,
        qk_size: int | None = None,
        vo_size: int | None = None,
        use_query_bias: bool = False,
        use_key_bias: bool = False,
        use_value_bias: bool = False,
        use_output_bias: bool = False,
        dropout_p: float = 0.0,
        inference: bool = False,
        dtype: Any = None,
        *,
        num_kv_heads: int | None = None,
        key: jax.Array,
        **options: Any,
    ) -> None:
        _check_options(options)
        shared.check_options("the layer's constructor", options, **shared.ONLY_FOR_CALLS)
        self.bound = shared.Bound(options)
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if not _values.is_static_int(kv_heads) or kv_heads < 1 or num_heads % kv_heads:
            raise ValueError(
                f"`num_kv_heads` is {kv_heads!r}, but must be an int that divides `num_heads`, "
                f"which is {num_heads}. Leave it out for one key head per query head."
            )
        sizes = query_size, key_size, value_size, output_size, qk_size, vo_size
        biases = use_query_bias, use_key_bias, use_value_bias, use_output_bias
        super().__init__(num_heads, *sizes, *biases, dropout_p, inference, dtype, key=key)
        self.num_kv_heads = kv_heads
        if kv_heads != num_heads:
            _, for_keys, for_values, _ = jax.random.split(key, 4)  # as the base class splits it
            self.key_proj = eqx.nn.Linear(
                self.key_size, kv_heads * self.qk_size, use_key_bias, dtype, key=for_keys
            )
            self.value_proj = eqx.nn.Linear(
                self.value_size, kv_heads * self.vo_size, use_value_bias, dtype, key=for_values
            )

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({"bound": shared.Bound({})} | fields)  # older pickles have no options

    @classmethod
    def from_layer(cls, layer: eqx.nn.MultiheadAttention, **options: Any) -> Self:
        """A layer with the weights, sizes and dropout of `layer`. No array is copied."""
        if not isinstance(layer, eqx.nn.MultiheadAttention):
            raise TypeError(
                f"`layer` is {_values.describe(layer)}, but must be an "
                "`equinox.nn.MultiheadAttention`. For a model, call `jaxflash.equinox.convert`."
            )
        _check_options(options)  # the constructor's other keywords would be lost with its sublayers
        if isinstance(layer, MultiheadAttention):
            options = shared.join(layer.bound.options, options)
        outline = eqx.filter_eval_shape(
            partial(cls, **options),
            layer.num_heads,
            layer.query_size,
            layer.key_size,
            layer.value_size,
            layer.output_size,
            layer.qk_size,
            layer.vo_size,
            layer.use_query_bias,
            layer.use_key_bias,
            layer.use_value_bias,
            layer.use_output_bias,
            num_kv_heads=getattr(layer, "num_kv_heads", None),
            key=jax.random.key(0),
        )
        return eqx.tree_at(_sublayers, outline, _sublayers(layer))

    @jax.named_scope("jaxflash.equinox.MultiheadAttention")
    def __call__(
        self,
        query: jax.Array,
        key_: jax.Array,
        value: jax.Array,
        mask: ArrayLike | Mask | None = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
        process_heads: Callable[[jax.Array, jax.Array, jax.Array], adapter.Heads] | None = None,
        score_mod: Callable[..., ArrayLike] | None = None,
        **options: Any,
    ) -> Any:
        """Attends within one example. Use `jax.vmap` for a batch, which stays one fused call.

        Args:
          query: (query length, query_size).
          key_: (key length, key_size).
          value: (key length, value_size).
          mask: broadcasts to (heads, query length, key length), and is zero or False where a score
            does not count. It may also come from `jaxflash.masks`.
          key: a random key, which dropout needs.
          inference: turns dropout off or on, whatever the layer says.
          deterministic: Equinox's deprecated name for `inference`.
          process_heads: maps the query, key and value heads, each (length, heads, size), to new
            ones of the same shapes. Keys and values have `num_kv_heads` heads.
          score_mod: as in `jaxflash.dot_product_attention`. Its `batch` is always 0.
          **options: the other options of `jaxflash.dot_product_attention`. They replace the
            constructor's, but masks, causality and biases apply together. When decoding, pass the
            first query's position among the keys as `query_offset`.

        Returns:
          The output, shaped (query length, output_size). With `return_max_logit=True`, a pair of
          that and each head's largest score, shaped (heads,).
        """
        _check_options(options)
        given = dict(mask=mask) | ({} if score_mod is None else dict(score_mod=score_mod))
        attend = partial(shared.attend, **shared.join(self.bound.options, options | given))
        settings = key, inference, deterministic, process_heads
        return adapter.call(attend, self, self.num_kv_heads, query, key_, value, *settings)


def convert(model: Model, **options: Any) -> Model:
    """`model` with each `equinox.nn.MultiheadAttention` replaced by jaxflash's. No array is copied.

    Args:
      model: any pytree that holds at least one such layer.
      **options: options of `jaxflash.dot_product_attention` for every call of every layer. They are
        constants, which get no gradients and stay out of checkpoints.

    Example:
      >>> import equinox as eqx, jax, jaxflash
      >>> layers = [eqx.nn.MultiheadAttention(2, 16, key=jax.random.key(0))]
      >>> type(jaxflash.equinox.convert(layers, is_causal=True)[0]).__module__
      'jaxflash.equinox'
    """

    def is_attention(node: Any) -> bool:
        return isinstance(node, eqx.nn.MultiheadAttention)

    def replace(path: Any, node: Any) -> Any:
        if not is_attention(node):
            return node
        if type(node) not in (eqx.nn.MultiheadAttention, MultiheadAttention):
            raise TypeError(
                f"`model{jax.tree_util.keystr(path)}` is a {type(node).__name__}, whose own "
                "methods a conversion would lose. Derive that class from "
                "`jaxflash.equinox.MultiheadAttention`, or call `jaxflash.install`."
            )
        return MultiheadAttention.from_layer(node, **options)

    if not any(map(is_attention, jax.tree.leaves(model, is_leaf=is_attention))):
        raise ValueError(
            f"`model` is {_values.describe(model)}, which holds no "
            "`equinox.nn.MultiheadAttention`. For a model that calls "
            "`jax.nn.dot_product_attention`, call `jaxflash.install`."
        )
    return jax.tree.map_with_path(replace, model, is_leaf=is_attention)


def _check_options(options: dict[str, Any]) -> None:
    remedies = dict(
        dropout_rate="Give the constructor `dropout_p`.", dropout_rng="Pass it as `key`."
    )
    shared.check_options("the layer", options, **remedies)


def _sublayers(layer: eqx.nn.MultiheadAttention) -> tuple[eqx.Module, ...]:
    return layer.query_proj, layer.key_proj, layer.value_proj, layer.output_proj, layer.dropout
