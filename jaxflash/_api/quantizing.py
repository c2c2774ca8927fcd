"""Rounds arrays to 8 bits, and checks those that a call is given."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api import checks
from jaxflash._quantized import Quantized, values_of
from jaxflash._rules import as_one
from jaxflash._spec.dtypes import FP8, INT8
from jaxflash._spec.layout import Layout
from jaxflash._values import as_real, broadcasts, describe, is_array, is_real

_LARGEST = float(jnp.finfo(FP8).max)


def quantize(
    x: ArrayLike, dtype: DTypeLike = jnp.float8_e4m3fn, *, layout: Literal["BTNH", "BNTH"] = "BTNH"
) -> Quantized:
    """Rounds `x` to FP8, scaled so that each head's largest finite magnitude fills the range.

    Infinities saturate, and NaN stays NaN. A head that has only zeros gets the scale 1.

    Args:
      x: floats shaped (..., length, heads, dim).
      dtype: float8_e4m3fn.
      layout: "BNTH" puts heads before length. Static.

    Returns:
      The values, and a scale shaped (heads, 1), or (heads, 1, 1) for "BNTH".

    Example:
      >>> import jax.numpy as jnp, jaxflash
      >>> values, scale = jaxflash.quantize(jnp.array([[[896.0, -3.0]]]))
      >>> values.astype(jnp.float32).tolist(), scale.tolist()
      ([[[448.0, -1.5]]], [[2.0]])
    """
    checks.check_layout(layout)
    refuse("cannot be quantized again", x=x)
    checks.check_floats("x", x)
    if np.ndim(x) < 3:
        raise ValueError(
            f"`x` has shape {np.shape(x)}, but must have at least 3 axes. Give it those of a "
            "query, a key, a value or pages."
        )
    if not isinstance(dtype, str | type | np.dtype) or dtype != FP8:
        raise ValueError(
            f"`dtype` is {describe(dtype)}, but the kernels read only float8_e4m3fn. Leave it out."
        )
    return _quantize(x, Layout[layout].head_axis)


@as_one.jit(1)
def _quantize(x: jax.Array, head_axis: int) -> Quantized:
    x = x.astype(jnp.float32)
    others = [axis for axis in range(x.ndim) if axis != x.ndim + head_axis]
    largest = jnp.where(jnp.isfinite(x), abs(x), 0).max(others, initial=0)
    scale = jnp.expand_dims(fitting_scale(largest), range(head_axis + 1, 0))
    return Quantized(to_fp8(x, scale), scale)


def fitting_scale(largest: jax.Array, limit: float = _LARGEST) -> jax.Array:
    """Is never subnormal, which would be flushed to zero."""
    return jnp.where(largest == 0, 1, jnp.maximum(largest / limit, jnp.finfo(jnp.float32).tiny))


def by_token(x: jax.Array, dtype: Any) -> Quantized:
    """With a scale for each vector. int8 has no NaN, so that scale stands for one."""
    x, limit = x.astype(jnp.float32), np.iinfo(INT8).max if dtype == INT8 else _LARGEST
    largest = jnp.where(jnp.isnan(x), np.inf, abs(x)).max(-1, keepdims=True)
    scale = jnp.where(largest < np.inf, fitting_scale(largest, limit), np.nan)
    values = jnp.round(x / scale).astype(INT8) if dtype == INT8 else to_fp8(x, scale)
    return Quantized(values, scale)


def to_fp8(x: jax.Array, scale: ArrayLike) -> jax.Array:
    """Saturates, where a plain cast would give NaN."""
    with jax.numpy_rank_promotion("allow"):  # whatever the caller has set
        return jnp.clip(x.astype(jnp.float32) / scale, -_LARGEST, _LARGEST).astype(FP8)


def unwrap(layout: Layout = Layout.BTNH, **operands: Any) -> tuple[list[Any], tuple[Any, ...]]:
    """Gives the operands' arrays, and their scales. That of a bare array is None.

    The keys must come straight after `query`.
    """
    arrays = [*map(values_of, operands.values())]
    return arrays, tuple(
        check_fixed_scale(name, x, layout.head_axis, arrays[1] if name == "query" else None)
        for name, x in operands.items()
    )


def refuse(reason: str, **operands: Any) -> None:
    """For calls that take no FP8. The checks of plain arrays would suggest a cast, which fails."""
    for name, x in operands.items():
        if isinstance(x, Quantized):
            raise TypeError(
                f"`{name}` is a `Quantized`, but {reason}. Pass the array that it was made from."
            )


def check_fixed_scale(name: str, x: Any, head_axis: int = -2, keys: Any = None) -> Any:
    """Gives it, or None for a bare array."""
    if not isinstance(x, Quantized):
        return None
    values, scale = x
    if not is_array(values) or values.dtype != FP8 or not is_real(scale):
        raise TypeError(
            f"`{name}` has as values {describe(values)} and as scale {describe(scale)}, but they "
            "must be float8_e4m3fn and real. Make it with `jaxflash.quantize`."
        )
    shapes = {_per_head(values, head_axis): "head"}
    remedy = (
        "Reshape it, or give `jaxflash.quantize` the call's `layout`. For scales that differ by "
        "example, use `jax.vmap`."
    )
    if checks.is_cache(name):
        remedy = "Reshape it, or for float32 scales by token, use `jaxflash.empty_pages`."
        if values.ndim == 5:
            shapes = {(values.shape[0], 1, 1, values.shape[-2], 1): "layer and head"}
    if is_array(keys):
        shapes.setdefault(_per_head(keys, head_axis), "key head")
    if not any(broadcasts(np.shape(scale), shape) for shape in shapes):
        allowed = ", or to ".join(f"{shape}: one for each {unit}" for shape, unit in shapes.items())
        raise ValueError(
            f"`{name}` has a scale of shape {np.shape(scale)}, which does not broadcast to "
            f"{allowed}. {remedy}"
        )
    return as_real(scale)


def _per_head(x: jax.Array, head_axis: int) -> tuple[int, ...]:
    return tuple(size if axis == head_axis else 1 for axis, size in enumerate(x.shape, -x.ndim))
