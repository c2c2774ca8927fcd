"""Exact, fused attention for JAX."""

import importlib
import pkgutil
import typing

# Python started in a checkout finds these sources first, and the extension in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxflash import masks
from jaxflash._attention import dot_product_attention
from jaxflash._cache import write_pages
from jaxflash._merge import merge_attention
from jaxflash._paged import paged_attention
from jaxflash._quantized import Quantized, quantize
from jaxflash._ring import ring_attention
from jaxflash._varlen import varlen_attention

__all__ = [
    "Quantized",
    "dot_product_attention",
    "masks",
    "merge_attention",
    "paged_attention",
    "quantize",
    "ring_attention",
    "varlen_attention",
    "write_pages",
]

if typing.TYPE_CHECKING:
    from jaxflash import equinox as equinox
    from jaxflash import flax as flax
else:

    def __getattr__(name: str) -> typing.Any:
        """Imports an adapter on first use, so that its framework stays optional."""
        if name in ("equinox", "flax"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
