"""The passes that a back end may implement, and the types of their results.

Operands have any number of leading batch axes. Key, value and sides may have size 1 along those,
but the gradients of key and value have the whole batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from jaxflash._spec import remainders
from jaxflash._spec.call import Call
from jaxflash._spec.dtypes import accumulator_dtype, output_dtype
from jaxflash._spec.operands import Gradients, Results


@dataclass(frozen=True)
class Pass:
    name: str
    result_types: Callable[[Call], Any]  # a pytree, from a call whose leaves are types
    tangent_of: "Pass | None" = None


# Results update an operand's type, which keeps its mesh and its varying axes.
def _per_head_type(call: Call, *inner: int) -> Any:
    query, layout = call.operands.query, call.spec.layout
    axes = query.sharding.spec
    own_axes = PartitionSpec(*tuple(axes)[:-3], axes[layout.head_axis], *[None] * len(inner))
    return query.update(
        shape=(*query.shape[:-3], call.sizes.heads, *inner),
        dtype=accumulator_dtype(query.dtype),
        weak_type=False,
        sharding=query.sharding.update(spec=own_axes),
    )


def _with_batch_of(query: Any, x: Any, axes: int) -> Any:
    spec = PartitionSpec(*tuple(query.sharding.spec)[:axes], *tuple(x.sharding.spec)[axes:])
    shape = *query.shape[:axes], *x.shape[axes:]
    return query.update(shape=shape, dtype=x.dtype, sharding=query.sharding.update(spec=spec))


def _tangent_types(call: Call) -> Results:
    query, sizes = call.operands.query, call.sizes
    shape = *call.types[0].shape[:-1], sizes.value_dim
    out = query.update(shape=shape, dtype=output_dtype(query.dtype), weak_type=False)
    return Results(
        out,
        _per_head_type(call, sizes.query_length, 2),
        out.update(dtype=remainders.DTYPE) if call.spec.keeps_remainder else None,
    )


def _forward_types(call: Call) -> Results:
    peaks = _per_head_type(call, call.sizes.query_length) if call.spec.returns_max_logit else None
    return _tangent_types(call)._replace(peaks=peaks)


def _joint_types(call: Call) -> tuple[Results, Results]:
    return _forward_types(call), _tangent_types(call)


def _backward_types(call: Call) -> Gradients:
    (query, key, value, sides), wanted = call.operands, call.wanted
    return Gradients(
        query.update(dtype=accumulator_dtype(query.dtype)) if wanted.scale else query,
        None if key is None else _with_batch_of(query, key, query.ndim - 3),
        None if value is None else _with_batch_of(query, value, query.ndim - 3),
        _with_batch_of(query, sides.bias, wanted.bias_axes) if wanted.bias else None,
        _per_head_type(call) if wanted.slopes else None,
        tuple(_per_head_type(call, sides.arrays[i].shape[-1]) for i in wanted.arrays),
    )


# operands -> Results. A back end whose backward needs no remainder may give none.
FORWARD = Pass("forward", _forward_types)
# operands, outcome, wanted -> Gradients
BACKWARD = Pass("backward", _backward_types)
# operands, results, tangents -> the tangents of out and stats
TANGENT = Pass("tangent", _tangent_types, tangent_of=FORWARD)
# operands, tangents -> the Results of both, where the scores move. A back end need not have it.
FORWARD_WITH_TANGENT = Pass("forward_with_tangent", _joint_types, tangent_of=FORWARD)
# The TANGENT's arguments, result_tangents and second_tangents -> how it changes along the last
SECOND_TANGENT = Pass("second_tangent", _tangent_types, tangent_of=TANGENT)
# operands, outcome, wanted, tangents -> the tangents of the Gradients. Unless rows are partial, out
# and stats must move as the operands make them, so a back end may use their tangents or not.
BACKWARD_TANGENT = Pass("backward_tangent", _backward_types, tangent_of=BACKWARD)

PASSES = FORWARD, BACKWARD, TANGENT, FORWARD_WITH_TANGENT, SECOND_TANGENT, BACKWARD_TANGENT
