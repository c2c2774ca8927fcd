"""The GPU back end: pads what the copy engine needs padded, and makes the custom calls."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflash import _custom_call, _native, _plan  # type: ignore[attr-defined]
from jaxflash._cuda import backward as backward_launches
from jaxflash._cuda import bias_gradient, device, query_pass
from jaxflash._cuda.launch_list import LaunchList
from jaxflash._cuda.params import Call
from jaxflash._jit import source
from jaxflash._operands import Gradients, Operands, Outcome, Wanted
from jaxflash._plan import Bias, Features
from jaxflash._values import ceil_div
from jaxflash._variant import Partition, Sizes, Variant

_MAX_TILES = 2**31 - 1
_LONGEST_TILE = 256

for _name, _stages in _native.cuda_handlers.items():
    _custom_call.register(_name, _stages, "CUDA")


def _pad(x: jax.Array, extra: int = 0) -> jax.Array:
    """The copy engine needs rows of a multiple of 16 bytes."""
    count = extra + -x.shape[-1] % 8
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count)]) if count else x


def _padded_bias(bias: Any, kind: Bias, key_length: int) -> Any:
    if kind is Bias.NONE:
        return None
    if kind is Bias.MATRIX:
        return _pad(bias)
    if kind is Bias.KEYS:
        bias = jnp.broadcast_to(bias, (*bias.shape[:-1], key_length))
    return _pad(bias.reshape(*bias.shape[:-2], 1, -1).astype(jnp.float32), _LONGEST_TILE)


def _check(operands: Operands, variant: Variant, sizes: Sizes) -> None:
    query, key = operands.query, operands.key
    if str(query.dtype) not in source.DTYPES:
        raise TypeError(
            f"`query` has dtype {query.dtype}, but on a GPU it must be bfloat16 or float16. Cast "
            "`query`, `key` and `value`, for example with `query.astype(jnp.bfloat16)`, or pass "
            '`implementation="xla"`.'
        )
    longest = max(sizes.query_length, sizes.key_length)
    tiles = sizes.batch * sizes.heads * (ceil_div(longest, 32) + variant.sequences - 1)
    if tiles > _MAX_TILES:
        raise ValueError(
            f"`query` of shape {query.shape} and `key` of shape {key.shape} make {tiles} pieces "
            f"of work, but one call takes at most {_MAX_TILES}. Split the batch."
        )


def _begin(
    operands: Operands, outcome: Outcome | None, variant: Variant, partition: Partition
) -> tuple[Call, list[jax.Array]]:
    """Gives the custom call's arguments too."""
    *arrays, sides = operands
    arrays = [_pad(x) for x in arrays]
    sizes, features = Sizes.of(variant, *arrays), Features.of(variant, sides)
    _check(operands, variant, sizes)
    sides = sides._replace(bias=_padded_bias(sides.bias, features.bias, sizes.key_length))
    if outcome:
        outcome = outcome._replace(out=_pad(outcome.out), d_out=_pad(outcome.d_out))
    arguments = Operands._make([*arrays, sides]), outcome
    launches = LaunchList(_custom_call.argument_types(*arguments, variant, partition))
    call = Call(launches, launches.arguments[0], variant, sizes, features, partition)
    return call, jax.tree.leaves(arguments)


def _run(launches: LaunchList, arguments: list[jax.Array], buffers: Any) -> Any:
    """Gives the arrays for a pytree of results."""
    for buffer in jax.tree.leaves(buffers):
        if any(buffer.groups[axis] > 1 for axis in buffer.copy_axes):
            launches.zero(buffer)
    attributes = launches.attributes(device.architecture())
    results = _custom_call.call("jaxflash_cuda_launch", arguments, launches.buffers, **attributes)
    return jax.tree.map(lambda buffer: results[buffer.number - len(arguments)], buffers)


def forward(
    operands: Operands, variant: Variant, partition: Partition
) -> tuple[jax.Array, jax.Array]:
    call, arguments = _begin(operands, None, variant, partition)
    plan = _plan.plan_forward(call.sizes, variant, call.features)
    out, stats = _run(call.launches, arguments, query_pass.add_forward(call, plan))
    return out[..., : operands.value.shape[-1]], stats


def backward(
    operands: Operands, outcome: Outcome, variant: Variant, partition: Partition, wanted: Wanted
) -> Gradients:
    call, arguments = _begin(operands, outcome, variant, partition)
    plan = _plan.plan_backward(call.sizes, variant, call.features, partition)
    outcome, bias = call.launches.arguments[1], operands.sides.bias
    buffers, scratch = backward_launches.add_launches(call, outcome, plan, wanted)
    if wanted.bias:
        shape = wanted.bias_shape(call.sizes.batch_shape, bias)
        bias_plan = _plan.plan_bias_gradient(call.sizes, call.features, shape)
        sums = bias_gradient.add_launches(call, bias_plan, shape, outcome.d_out, scratch)
        buffers = buffers._replace(bias=sums)
    dq, dk, dv, d_bias, d_slopes = _run(call.launches, arguments, buffers)
    return Gradients(
        dq[..., : operands.query.shape[-1]],
        _key_gradient(dk, operands.key, variant),
        _key_gradient(dv, operands.value, variant),
        _bias_gradient(d_bias, bias, call) if wanted.bias else None,
        d_slopes.sum((-2, -1)) if wanted.slopes else None,
    )


def _sum_parts(x: jax.Array, axis: int, heads: int) -> jax.Array:
    if x.shape[axis] == heads:
        return x
    return x.reshape(*x.shape[:axis], heads, -1, *x.shape[axis + 1 :]).sum(axis)


def _key_gradient(sums: jax.Array, like: jax.Array, variant: Variant) -> jax.Array:
    axis = variant.head_axis
    return _sum_parts(sums, axis, like.shape[axis])[..., : like.shape[-1]].astype(like.dtype)


def _bias_gradient(sums: jax.Array, bias: jax.Array, call: Call) -> jax.Array:
    sums = _sum_parts(sums, -3, bias.shape[-3])
    if call.features.bias is not Bias.QUERIES:
        sums = sums[..., : call.sizes.key_length]
    shared = tuple(axis for axis in (-2, -1) if bias.shape[axis] == 1)
    return (sums.sum(shared, keepdims=True) if shared else sums).astype(bias.dtype)
