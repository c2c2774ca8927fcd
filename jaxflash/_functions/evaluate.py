"""Runs a program in plain JAX, on many scores at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._functions import operations
from jaxflash._functions.program import ARGUMENTS, Node, Program

Read = Callable[[Node, jax.Array], jax.Array]  # from a read and its offsets to its values


def evaluate(program: Program, arguments: Mapping[str, Any], read: Read) -> jax.Array:
    """The arguments that it uses must have one rank, or be scalars, and broadcast together."""
    values: list[Any] = []
    for index, node in enumerate(program.nodes):
        inputs = [values[i] for i in node.inputs]
        if node.op in ARGUMENTS:
            value = arguments[node.op]
        elif node.op == "constant":
            value = node.value
        elif node.op == "read":
            value = read(node, *inputs)
        elif node.op == "convert":
            value = inputs[0].astype(node.dtype)
        elif node.op == "bitcast":
            value = lax.bitcast_convert_type(inputs[0], np.dtype(node.dtype))
        elif node.op == "with_rule":
            value = _with_rule(*jnp.broadcast_arrays(*inputs))
        elif node.op == "div" and node.is_float and index in program.decisive:
            # XLA would multiply by a shared divisor's reciprocal, and find 41 / 41 less than 1.
            dividend, divisor = jnp.broadcast_arrays(*inputs)
            value = dividend / lax.optimization_barrier(divisor)
        else:
            value = operations.IN_JAX[node.op](*jnp.broadcast_arrays(*inputs))
        values.append(value)
    return values[program.result]


def reader(arrays: Sequence[jax.Array]) -> Read:
    """For flat arrays."""
    return lambda node, offsets: jnp.take(arrays[node.number], offsets, mode="clip")


@jax.custom_jvp
def _with_rule(value: jax.Array, *pairs: jax.Array) -> jax.Array:
    return value


def _follow_rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = _with_rule(*primals)
    terms = [
        (slope * tangent).astype(value.dtype)
        for slope, tangent in zip(primals[2::2], tangents[1::2], strict=True)
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)


_with_rule.defjvp(_follow_rule, symbolic_zeros=True)
