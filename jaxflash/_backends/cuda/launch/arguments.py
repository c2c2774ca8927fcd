"""Pads and splits a call's arrays as the kernels read them, and makes its custom call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._backends import custom_call
from jaxflash._backends.cuda.device import Card
from jaxflash._backends.cuda.launch import terms
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.launch_list import LaunchList
from jaxflash._backends.cuda.plan.request import Request, channel_multiple
from jaxflash._backends.cuda.plan.scoring import Bias
from jaxflash._quantized import Quantized, scale_of, values_of
from jaxflash._spec import fused
from jaxflash._spec.live import LONGEST_TILE
from jaxflash._spec.operands import Operands, Outcome


def _pad(x: jax.Array, multiple: int = 8, extra: int = 0) -> jax.Array:
    """The kernels copy 16 bytes at a time."""
    count = extra + -x.shape[-1] % multiple
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count)]) if count else x


def _map_values(function: Callable[[jax.Array], jax.Array], x: Any) -> Any:
    if isinstance(x, Quantized):
        return x._replace(values=function(x.values))
    return jax.tree.map(function, x)


def _padded_bias(bias: Any, kind: Bias, key_length: int) -> Any:
    if kind is Bias.NONE:
        return None
    if kind is Bias.MATRIX:
        return _pad(bias)
    if kind is Bias.KEYS:
        bias = jnp.broadcast_to(bias, (*bias.shape[:-1], key_length))
    return _pad(bias.reshape(*bias.shape[:-2], 1, -1).astype(jnp.float32), extra=LONGEST_TILE)


def begin(request: Request, splits_float32: bool) -> tuple[GpuCall, list[jax.Array]]:
    """Gives the custom call's arguments too. In a backward call, the last is d_out in terms."""
    operands, outcome = request.call.primals
    spec, features = request.spec, request.features
    count = features.terms if splits_float32 else 1
    pad = partial(_pad, multiple=channel_multiple(request.call))
    query, *cache = (_map_values(pad, x) for x in operands[:3])
    if not (spec.page_size or features.has_8_bit_keys):  # a cache is read in place
        cache = jax.tree.map(lambda x: terms.split(x, count), cache)
    bias = _padded_bias(operands.sides.bias, features.bias, request.sizes.key_length)
    given = Operands._make([terms.split(query, count), *cache, operands.sides._replace(bias=bias)])
    if outcome:
        out, d_out, remainder = jax.tree.map(pad, (outcome.out, outcome.d_out, outcome.remainder))
        outcome = outcome._replace(out=out, d_out=d_out, remainder=remainder)
    types: list[Any] = [*custom_call.argument_types(given, outcome, spec, request.partition)]
    arguments = jax.tree.leaves((given, outcome))
    if outcome:
        arguments.append(terms.split(outcome.d_out, count))
        types.append(replace(types[1].d_out, shape=arguments[-1].shape, dtype=arguments[-1].dtype))
    launches = LaunchList(types, request.starts_early)
    buffers, *of_backward = launches.arguments
    if spec.fused_kv_heads:
        views = buffers.query.split_heads(fused.head_counts(query, spec))
        buffers = Operands._make([*views, buffers.sides])
    cache = [buffers.key, buffers.value or buffers.key]
    buffers = Operands._make([buffers.query, *map(values_of, cache), buffers.sides])
    gpu = GpuCall(launches, buffers, request, *of_backward)
    return replace(gpu, token_scales=(*map(scale_of, cache),)), arguments


def begin_tangent(request: Request, with_outputs: bool = False) -> tuple[GpuCall, list[jax.Array]]:
    """For 16 bits. Of the forward's results and their tangents, the stats are always passed."""
    call, kind = request.call, request.features.bias

    def laid_out(operands: Operands, outcome: Outcome | None) -> tuple[Operands, Outcome | None]:
        *arrays, sides = operands
        if sides.bias is not None:
            sides = sides._replace(bias=_padded_bias(sides.bias, kind, request.sizes.key_length))
        if outcome:
            kept = outcome if with_outputs else outcome._replace(out=None, remainder=None)
            out, d_out, remainder = jax.tree.map(_pad, (kept.out, kept.d_out, kept.remainder))
            outcome = outcome._replace(out=out, d_out=d_out, remainder=remainder)
        return Operands._make([*jax.tree.map(_pad, arrays), sides]), outcome

    outcome = Outcome(None, call.results.stats, None) if call.results else call.outcome
    (operands, outcome), (moved, moved_outcome) = (
        laid_out(call.operands, outcome),
        laid_out(*call.tangents),
    )
    if moved.sides.bias is not None and kind is not Bias.MATRIX:  # see sm90/bias.cuh
        both = jnp.concatenate([operands.sides.bias, moved.sides.bias], -2)
        operands = operands._replace(sides=operands.sides._replace(bias=both))
        moved = moved._replace(sides=moved.sides._replace(bias=None))
    given = [(operands, outcome), (moved, moved_outcome)]
    types = [custom_call.argument_types(*x, request.spec, request.partition) for x in given]
    launches = LaunchList(types, request.starts_early)
    (buffers, of_outcome), tangents = launches.arguments
    gpu = GpuCall(launches, buffers, request, of_outcome, of_outcome and of_outcome.d_out, tangents)
    return gpu, jax.tree.leaves(given)


def run(launches: LaunchList, card: Card, given: list[jax.Array], buffers: Any) -> Any:
    """Gives the arrays for a pytree of results. That of a view is its whole buffer's."""
    for buffer in jax.tree.leaves(buffers):
        if any(buffer.groups[axis] > 1 for axis in buffer.copy_axes):
            launches.zero(buffer)
    attributes = launches.attributes(card.architecture)
    results = custom_call.call("jaxflash_cuda_launch", given, launches.buffers, **attributes)
    return jax.tree.map(lambda buffer: results[buffer.number - len(given)], buffers)
