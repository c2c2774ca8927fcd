"""A multi-head attention layer for Haiku."""

from functools import partial
from typing import Any

import haiku as hk
import jax
from jax.typing import ArrayLike

from jaxflash._adapters import haiku as adapter
from jaxflash._adapters import shared
from jaxflash._masks import Mask

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(hk.MultiHeadAttention):
    """`haiku.MultiHeadAttention` with fused attention.

    It has that layer's arguments, parameter names and initial weights, so it reads its checkpoints.
    Further keywords are options of `jaxflash.dot_product_attention` for every call, such as
    `is_causal`. A query that sees no key attends to 0, where Haiku takes the mean of all values.
    """

    def __init__(
        self,
        num_heads: int,
        key_size: int,
        w_init_scale: float | None = None,
        *,
        w_init: hk.initializers.Initializer | None = None,
        with_bias: bool = True,
        b_init: hk.initializers.Initializer | None = None,
        value_size: int | None = None,
        model_size: int | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        shared.check_options("the layer's constructor", options, **shared.ONLY_FOR_CALLS)
        super().__init__(
            num_heads,
            key_size,
            w_init_scale,
            w_init=w_init,
            with_bias=with_bias,
            b_init=b_init,
            value_size=value_size,
            model_size=model_size,
            name=name,
        )
        self.options = options

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        mask: ArrayLike | Mask | None = None,
        **options: Any,
    ) -> Any:
        """Projects the inputs, attends, and projects the result.

        Args:
          query: (batch..., query length, channels), with any number of batch axes.
          key: (batch..., key length, channels).
          value: (batch..., key length, channels).
          mask: has every axis of (batch..., heads, query length, key length), each of that size or
            1, and is zero or False where a score does not count. It may also come from
            `jaxflash.masks`.
          **options: options of `jaxflash.dot_product_attention`. They replace the constructor's,
            but masks, causality and biases apply together. With a `dropout_rate`, `dropout_rng`
            defaults to `haiku.next_rng_key()`.

        Returns:
          The output, shaped (batch..., query length, model_size). With `return_max_logit=True`, a
          pair of that and each head's largest score, shaped (batch..., heads).
        """
        shared.check_options("the layer", options)
        adapter.check_mask(mask, query, key)
        options = shared.join(self.options, options | {"mask": mask})
        if options.get("dropout_rate") and options.get("dropout_rng") is None:
            options["dropout_rng"] = hk.next_rng_key()
        return adapter.call(partial(shared.attend, **options), self, query, key, value)
