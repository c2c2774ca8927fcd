"""From what the GPU kernels wrote to the gradients that a backward gives."""

import jax

from jaxflash._backends.cuda.launch import arrays
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._spec.operands import Gradients


def finish(request: Request, written: Gradients) -> Gradients:
    call, sides = request.call, request.call.operands.sides
    dq, dk, dv, d_bias, d_slopes, d_arrays = written
    dq = dq[..., : call.sizes.head_dim]
    if call.spec.fused_kv_heads:  # the kernels wrote all three into one array
        dk = dv = None
    else:
        _, key, value = call.types
        dk, dv = (x[..., : y.shape[-1]].astype(y.dtype) for x, y in ((dk, key), (dv, value)))
    return Gradients(
        dq,
        dk,
        dv,
        _bias_gradient(d_bias, sides.bias, request) if call.wanted.bias else None,
        d_slopes.sum((-2, -1)) if call.wanted.slopes else None,
        tuple(map(arrays.gradient, d_arrays)),
    )


def _bias_gradient(sums: jax.Array, bias: jax.Array, request: Request) -> jax.Array:
    if sums.shape[-3] != bias.shape[-3]:  # each head's parts
        sums = sums.reshape(*sums.shape[:-3], bias.shape[-3], -1, *sums.shape[-2:]).sum(-3)
    if request.features.bias is not Bias.QUERIES:
        sums = sums[..., : request.sizes.key_length]
    shared = tuple(axis for axis in (-2, -1) if bias.shape[axis] == 1)
    return (sums.sum(shared, keepdims=True) if shared else sums).astype(bias.dtype)
