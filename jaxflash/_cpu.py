"""Custom calls to the C++ kernels. csrc/cpu/handlers.h describes their operands."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash import _native  # type: ignore[attr-defined]
from jaxflash._operands import Gradients, Operands, Outcome, Wanted
from jaxflash._variant import Partition, Sizes, Variant, accumulator_dtype

_VERSION = np.int64(1)  # of the calls' operands and attributes, which exported programs store

# In the order of call.h's PatternKind.
_PATTERN_KINDS = "Both", "Either", "Diagonals", "Prefix", "Chunks", "Segments", "Blocks", "Bits"

_NOT_WANTED = jax.ShapeDtypeStruct((0,), np.float32)

for _name, _handler in _native.cpu_handlers.items():
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")


def _attributes(variant: Variant) -> dict[str, Any]:
    nodes = [(_PATTERN_KINDS.index(kind), *sizes, 0, 0)[:3] for kind, sizes in variant.pattern]
    return dict(
        version=_VERSION,
        heads_first=variant.heads_first,
        sequences=np.int64(variant.sequences),
        pattern=np.array(nodes, np.int32).ravel(),
        soft_cap=np.float64(variant.soft_cap or 0),
        dropout_threshold=np.uint32(variant.dropout_threshold),
        dropout_gain=np.float64(variant.dropout_gain),
    )


def _call(
    name: str,
    results: list[Any],
    leading: Outcome | tuple[()],
    operands: Operands,
    **attributes: Any,
) -> list[jax.Array]:
    *arrays, (*sides, patterns) = operands
    sides, patterns = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (sides, patterns))
    given = *leading, *arrays, *sides, *patterns
    buffers = [jnp.zeros(0, np.float32) if x is None else x for x in given]
    return list(jax.ffi.ffi_call(name, results)(*buffers, **attributes))


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def forward(operands: Operands, variant: Variant, partition: Partition) -> list[jax.Array]:
    query, key, value, _ = operands
    sizes = Sizes.of(variant, query, key, value)
    results = [
        jax.ShapeDtypeStruct((*query.shape[:-1], sizes.value_dim), query.dtype),
        jax.ShapeDtypeStruct(sizes.stats_shape, accumulator_dtype(query.dtype)),
    ]
    return _call("jaxflash_cpu_forward", results, (), operands, **_attributes(variant))


def backward(
    operands: Operands, outcome: Outcome, variant: Variant, partition: Partition, wanted: Wanted
) -> Gradients:
    query, key, value, sides = operands
    wide = accumulator_dtype(query.dtype)
    results = [
        jax.ShapeDtypeStruct(query.shape, wide if wanted.scale else query.dtype),
        _like(key),
        _like(value),
        _like(sides.bias[:, 0]) if wanted.bias else _NOT_WANTED,
        jax.ShapeDtypeStruct(outcome.stats.shape[:-1], wide) if wanted.slopes else _NOT_WANTED,
    ]
    attributes = _attributes(variant) | {"raw_dq": wanted.scale}
    dq, dk, dv, d_bias, d_slopes_by_row = _call(
        "jaxflash_cpu_backward", results, outcome, operands, **attributes
    )
    d_slopes = d_slopes_by_row.sum(-1) if wanted.slopes else None
    return Gradients(dq, dk, dv, d_bias if wanted.bias else None, d_slopes)
