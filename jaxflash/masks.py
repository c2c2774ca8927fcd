"""Structured masks. Combine them with `&` and `|`, and pass the result as `mask=`."""

from jaxflash._mask_makers import blocks, causal, chunks, from_function, prefix, segments, window
from jaxflash._masks import Mask

__all__ = ["Mask", "blocks", "causal", "chunks", "from_function", "prefix", "segments", "window"]
