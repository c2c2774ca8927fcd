"""Exact, fused attention for JAX."""

import pkgutil

# Python started in a checkout finds these sources first, and the extension in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxflash import masks
from jaxflash._attention import dot_product_attention
from jaxflash._merge import merge_attention
from jaxflash._ring import ring_attention
from jaxflash._varlen import varlen_attention

__all__ = [
    "dot_product_attention",
    "masks",
    "merge_attention",
    "ring_attention",
    "varlen_attention",
]
