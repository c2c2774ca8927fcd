"""Custom calls to the C++ kernels."""

from typing import Any

import jax
import numpy as np

from jaxflash import _native  # type: ignore[attr-defined]
from jaxflash._variant import Variant

_VERSION = np.int64(1)  # of the calls' operands and attributes, which exported programs store

for _name, _handler in _native.cpu_handlers.items():
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")


def _attributes(variant: Variant) -> dict[str, Any]:
    return dict(version=_VERSION, heads_first=variant.heads_first, is_causal=variant.is_causal)


def forward(
    operands: list[jax.Array], results: list[jax.ShapeDtypeStruct], variant: Variant
) -> list[jax.Array]:
    call = jax.ffi.ffi_call("jaxflash_cpu_forward", results)
    return list(call(*operands, **_attributes(variant)))


def backward(
    operands: list[jax.Array], results: list[jax.ShapeDtypeStruct], variant: Variant, raw_dq: bool
) -> list[jax.Array]:
    if len(operands) == 8:  # the handler takes an empty array for "no residual cotangent"
        operands = [*operands, jax.numpy.zeros(0, operands[3].dtype)]
    call = jax.ffi.ffi_call("jaxflash_cpu_backward", results)
    return list(call(*operands, **_attributes(variant), raw_dq=raw_dq))
