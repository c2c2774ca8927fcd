"""The GPU back end: picks each pass's kernel, and makes one custom call of the launches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._backends.cuda import device, fine_tiles, gradients, listed, registry
from jaxflash._backends.cuda.launch import arguments
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan import decoding
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.work import documents, widening
from jaxflash._backends.listed import routes
from jaxflash._backends.partition import with_simple_sharing
from jaxflash._backends.protocol import Backend, Implementation, Run
from jaxflash._backends.slicing import on_slices
from jaxflash._spec.call import Call
from jaxflash._spec.dtypes import FP8
from jaxflash._spec.operands import Gradients, Operands, Results, Wanted
from jaxflash._spec.passes import (
    BACKWARD,
    BACKWARD_TANGENT,
    FORWARD,
    FORWARD_WITH_TANGENT,
    TANGENT,
    Pass,
)

_MAX_TILES = 2**31 - 1
MAX_HEAD_DIM = 1024


def _card_for(call: Call) -> device.Card:
    card, spare = device.card(), call.spec.spare_multiprocessors
    if card.runs_hopper_kernels and spare >= card.multiprocessors:
        raise ValueError(
            f"`spare_multiprocessors` is {spare}, but the GPU has at most {card.multiprocessors}, "
            "and attention needs one. Pass as many as the collective uses, such as 8 or 16."
        )
    return card


def _request(call: Call, devices: int) -> Request:
    request = Request.of(with_simple_sharing(call), devices, _card_for(call))
    spec, sizes, (query, key, value) = call.spec, request.sizes, call.types
    for name, x in (("qkv" if spec.fused_kv_heads else "query", query), ("value", value)):
        if x is not None and x.shape[-1] > MAX_HEAD_DIM:
            raise ValueError(
                f"`{name}` has head size {x.shape[-1]}, but the GPU kernels take at most "
                f"{MAX_HEAD_DIM}. Check the axis order, or call `dot_product_attention` with "
                '`implementation="xla"`.'
            )
    longest = max(sizes.query_length, 0 if spec.page_size else sizes.key_length)
    tiles = sizes.batch * sizes.heads * request.slots(longest, 16)
    if tiles > _MAX_TILES:
        raise ValueError(
            f"`query` of shape {query.shape} and `key` of shape {key.shape} make {tiles} pieces "
            f"of work, but one call takes at most {_MAX_TILES}. Split the batch."
        )
    return request


def _launch(kernel: Kernel[Any], gpu: GpuCall, *handed_on: Any) -> Any:
    return kernel.launch(gpu, kernel.plan(gpu.request), *handed_on)


def _launch_forward(gpu: GpuCall) -> Results:
    return _launch(registry.choose("forward", gpu.request), gpu)


def _launch_backward(gpu: GpuCall) -> Gradients:
    done = _launch(registry.choose("backward", gpu.request), gpu)
    buffers = done.gradients
    if not done.has_dq:
        _launch(registry.choose("query_gradient", gpu.request), gpu, done)
    if gpu.wanted.bias and not buffers.bias:
        kernel = registry.choose("bias_gradient", gpu.request)
        buffers = buffers._replace(bias=_launch(kernel, gpu, done))
    return buffers


def _launch_pass(gpu: GpuCall, launch: Callable[[GpuCall], Any]) -> Any:
    return documents.launch_both_ways(gpu, launch) if documents.pays(gpu.request) else launch(gpu)


def _run(gpu: GpuCall, given: list[jax.Array], buffers: Any) -> Any:
    return arguments.run(gpu.launches, gpu.request.card, given, buffers)


def _without_live_queries(call: Call) -> Call:
    """Where no result sums over queries, the mask hides whatever a dead one gives."""
    query, key, value, sides = call.operands
    return replace(call, operands=Operands(query, key, value, sides._replace(live_queries=None)))


def _with_lengths_or_table(request: Request, kernel: Kernel[Any]) -> Request:
    """XLA then leaves out the kernels that would make the other."""
    query, key, value, sides = request.call.operands
    may_read = sides.kv_lengths is not None and not widening.pays(request)
    if may_read and decoding.reads_lengths(request, kernel.plan(request)):
        sides = sides._replace(sequences=None, sinks=None)
    else:
        sides = sides._replace(kv_lengths=None)
    return replace(request, call=replace(request.call, operands=Operands(query, key, value, sides)))


def _may_read_remainder(call: Call, devices: int) -> bool:
    """Whether a backward may. Its kernel depends on which gradients are wanted, as yet unknown."""
    sides, function = call.operands.sides, call.spec.score_function
    most = Wanted(
        bias=sides.bias is not None,
        slopes=sides.slopes is not None,
        arrays=tuple(sorted(function.float_arrays)) if function else (),
    )
    requests = (_request(replace(call, wanted=x), devices) for x in {Wanted(), most})
    kernels = (registry.find("backward", x) for x in requests)
    # The gradient of sinks reads it even where the kernel does not.
    return sides.sinks is not None or not all(x and x.sees_whole_rows for x in kernels)


def _forward(call: Call, devices: int) -> Results:
    call, query = _without_live_queries(call), call.operands.query
    if call.spec.keeps_remainder:
        plain = replace(call, spec=replace(call.spec, keeps_remainder=False))
        call = call if _may_read_remainder(plain, devices) else plain
    request = _request(call, devices)
    if query.dtype == FP8 and not registry.find("forward", request):  # bfloat16 holds it exactly
        widened = call.operands._replace(query=query.astype(jnp.bfloat16))
        request = _request(replace(call, operands=widened), devices)
    kernel = registry.choose("forward", request)
    request = _with_lengths_or_table(request, kernel)
    gpu, given = arguments.begin(request, not kernel.reads_float32)
    for part in widening.launch(gpu) if widening.pays(request) else [gpu]:
        buffers = _launch_pass(part, _launch_forward)
    out, stats, remainder, _ = _run(gpu, given, buffers)
    out, remainder = jax.tree.map(lambda x: x[..., : call.sizes.value_dim], (out, remainder))
    stats = jnp.zeros(call.sizes.stats_shape, jnp.float32) if stats is None else stats
    if call.spec.returns_max_logit:
        return Results(out, stats[..., :2], remainder, stats[..., 2])
    return Results(out, stats, remainder)


def _backward(call: Call, devices: int) -> Gradients:
    assert call.outcome
    request = _request(call, devices)
    kernel = registry.choose("backward", request)
    if kernel.sees_whole_rows:
        outcome = call.outcome._replace(remainder=None)
        request = replace(request, call=replace(request.call, outcome=outcome))
    gpu, given = arguments.begin(request, not kernel.reads_float32)
    return gradients.finish(request, _run(gpu, given, _launch_pass(gpu, _launch_backward)))


def _tangent(pass_: Pass, call: Call, devices: int) -> Any:
    request = _request(_without_live_queries(call), devices)
    gpu, given = arguments.begin_tangent(request)
    return jax.tree.map(
        lambda x: x._replace(out=x.out[..., : call.sizes.value_dim]),
        _run(gpu, given, _launch(registry.choose(pass_.name, request), gpu)),
        is_leaf=lambda x: isinstance(x, Results),
    )


def _backward_tangent(call: Call, devices: int) -> Gradients:
    request = _request(call, devices)
    kernel = registry.choose("backward_tangent", request)
    gpu, given = arguments.begin_tangent(request, kernel.reads_outputs(request))
    buffers = _launch(kernel, gpu)
    return gradients.finish(request, _run(gpu, given, buffers))


def _with_best_tiles(tiles: fine_tiles.Tiles, run: Run) -> Implementation:
    supports = registry.supports(tiles.pass_name)
    return Implementation(supports, partial(fine_tiles.run_with_best, tiles, run))


def _where_suited(pass_: Pass, run: Run) -> Implementation:
    def suits(call: Call) -> bool:
        return registry.find(pass_.name, Request.of(call, 1, _card_for(call))) is not None

    return Implementation(registry.supports(pass_.name), partial(on_slices, run), suits)


BACKEND = Backend(
    "the GPU kernels",
    {
        FORWARD: routes.added_to(_with_best_tiles(fine_tiles.FORWARD, _forward), listed.FORWARD),
        BACKWARD: routes.added_to(
            _with_best_tiles(fine_tiles.BACKWARD, _backward), listed.BACKWARD
        ),
        **{x: _where_suited(x, partial(_tangent, x)) for x in (TANGENT, FORWARD_WITH_TANGENT)},
        BACKWARD_TANGENT: _where_suited(BACKWARD_TANGENT, _backward_tangent),
    },
)
