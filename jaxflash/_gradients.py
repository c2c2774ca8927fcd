"""The custom_vjp over the two primitives."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxflash import _primitives
from jaxflash._operands import Operands, Outcome, Wanted
from jaxflash._variant import Variant


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Needs:
    from_kernels: Wanted
    sinks: bool


def _log_sum_exp(stats: jax.Array) -> jax.Array:
    return stats[..., 0] + stats[..., 1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(variant: Variant, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp shaped (batch, heads, length)."""
    out, stats = _primitives.forward(operands, variant)
    return out, _log_sum_exp(stats)


def _forward(variant: Variant, primals: Any) -> tuple[Any, Any]:
    operands = jax.tree.map(lambda primal: primal.value, primals)
    moves = jax.tree.map(lambda primal: primal.perturbed, primals.sides)
    needs = _Needs(Wanted(moves.scale, bool(moves.bias), bool(moves.slopes)), bool(moves.sinks))
    out, stats = _primitives.forward(operands, variant)
    return (out, _log_sum_exp(stats)), (operands, out, stats, needs)


def _backward(variant: Variant, saved: Any, cotangents: Any) -> tuple[Operands]:
    operands, out, stats, needs = saved
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    outcome = Outcome(out, stats, jnp.zeros_like(out) if d_out is None else d_out, d_lse)
    dq, dk, dv, d_bias, d_slopes = _primitives.backward(
        operands, outcome, variant, needs.from_kernels
    )
    query, _, _, sides = operands
    d_sides = jax.tree.map(lambda _: None, sides)._replace(bias=d_bias)
    if needs.from_kernels.scale:
        # A query past its length has gradient 0, and may hold NaN.
        d_scale = jnp.sum(jnp.where(dq == 0, 0, dq * query.astype(dq.dtype)))
        d_sides = d_sides._replace(scale=d_scale.reshape(sides.scale.shape))
        dq = (dq * sides.scale.reshape(())).astype(query.dtype)
    if needs.from_kernels.slopes:
        d_sides = d_sides._replace(slopes=d_slopes.sum(0).reshape(sides.slopes.shape))
    if needs.sinks:
        d_sides = d_sides._replace(sinks=_sink_gradient(sides.sinks, outcome, variant))
    return (Operands(dq, dk, dv, d_sides),)


def _sink_gradient(sinks: jax.Array, outcome: Outcome, variant: Variant) -> jax.Array:
    """A sink is a key whose value is 0, so its score's gradient is -probability * delta."""
    out, stats, d_out, d_lse = outcome
    delta = jnp.sum(out.astype(stats.dtype) * d_out.astype(stats.dtype), -1)
    delta = delta if variant.heads_first else delta.swapaxes(1, 2)
    if d_lse is not None:
        delta -= d_lse
    row_max, log_sum = stats[..., 0], stats[..., 1]
    terms = -jnp.exp(sinks.reshape(1, -1, 1) - row_max - log_sum) * delta
    return jnp.where(log_sum == -jnp.inf, 0, terms).sum((0, 2)).reshape(sinks.shape)


attend.defvjp(_forward, _backward, symbolic_zeros=True)
