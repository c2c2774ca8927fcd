"""The forward and backward primitives, their shape and batching rules, and the custom_vjp.

Operands have any number of leading batch axes, and vmap prepends one.

  forward:  query, key, value, scale, query_offset -> out, stats
  backward: the same, out, stats, d_out and perhaps d_lse -> dq, dk, dv

With `raw_dq`, dq is left unscaled and unrounded, so that it also gives the scale's gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxflash import _lowering
from jaxflash._variant import Sizes, Variant, accumulator_dtype


# Results update an operand's type, which keeps its mesh and its varying axes.
def _forward_types(query: Any, key: Any, value: Any, *_: Any, variant: Variant) -> list[Any]:
    sizes = Sizes.of(variant, query, key, value)
    spec = query.sharding.spec
    stats_spec = PartitionSpec(*tuple(spec)[:-3], spec[variant.head_axis], None, None)
    return [
        query.update(shape=(*query.shape[:-1], sizes.value_dim), weak_type=False),
        query.update(
            shape=sizes.stats_shape,
            dtype=accumulator_dtype(query.dtype),
            weak_type=False,
            sharding=query.sharding.update(spec=stats_spec),
        ),
    ]


def _backward_types(
    query: Any, key: Any, value: Any, *_: Any, variant: Variant, raw_dq: bool
) -> list[Any]:
    return [query.update(dtype=accumulator_dtype(query.dtype)) if raw_dq else query, key, value]


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any
) -> tuple[list[Any], list[int | None]]:
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)
    operands = [
        x[None]
        if dim is None and index in _lowering.PER_EXAMPLE
        else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for index, (x, dim) in enumerate(zip(operands, dims, strict=True))
    ]
    results = primitive.bind(*operands, **params)
    return results, [0] * len(results)


def _refuse_second_derivative(*_: Any, **params: Any) -> Any:
    raise NotImplementedError(
        "jaxflash.dot_product_attention has first derivatives in reverse mode only. "
        "For higher derivatives, use `jax.nn.dot_product_attention`."
    )


def _define(name: str, types: Callable[..., Any], lower: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)

    @partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
        return primitive.bind(*operands, **dict(params))

    def run_eagerly(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):  # or this would call itself
            return compiled(tuple(params.items()), *operands)

    primitive.def_impl(run_eagerly)
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    ad.primitive_jvps[primitive] = _refuse_second_derivative
    mlir.register_lowering(primitive, _lowering.refuse_platform)
    for platform, back_end in _lowering.BACK_ENDS.items():
        mlir.register_lowering(primitive, partial(lower, back_end), platform=platform)
    return primitive


forward_p = _define("jaxflash_forward", _forward_types, _lowering.lower_forward)
backward_p = _define("jaxflash_backward", _backward_types, _lowering.lower_backward)


def _log_sum_exp(stats: jax.Array) -> jax.Array:
    return stats[..., 0] + stats[..., 1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(variant: Variant, *operands: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp shaped (batch, heads, length)."""
    out, stats = forward_p.bind(*operands, variant=variant)
    return out, _log_sum_exp(stats)


def _attend_forward(variant: Variant, *primals: Any) -> tuple[Any, Any]:
    operands = [primal.value for primal in primals]
    out, stats = forward_p.bind(*operands, variant=variant)
    # Only the tree's structure stays static on the way to the backward.
    scale_needs_gradient = () if primals[3].perturbed else None
    return (out, _log_sum_exp(stats)), (operands, out, stats, scale_needs_gradient)


def _attend_backward(variant: Variant, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    operands, out, stats, scale_needs_gradient = saved
    d_out, d_lse = cotangents
    given = [jnp.zeros_like(out) if isinstance(d_out, SymbolicZero) else d_out]
    if not isinstance(d_lse, SymbolicZero):
        given.append(d_lse)
    raw_dq = scale_needs_gradient is not None
    dq, dk, dv = backward_p.bind(*operands, out, stats, *given, variant=variant, raw_dq=raw_dq)
    if not raw_dq:
        return dq, dk, dv, None, None
    query, scale = operands[0], operands[3]
    d_scale = jnp.sum(dq * query.astype(dq.dtype)).reshape(scale.shape)
    return (dq * scale.reshape(())).astype(query.dtype), dk, dv, d_scale, None


attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
