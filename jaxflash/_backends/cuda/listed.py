"""How a GPU gathers the keys of a call with lists, and what that costs; see listed/routes.py."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._backends.cuda import device, registry
from jaxflash._backends.cuda.launch import arguments
from jaxflash._backends.cuda.launch.kernel import Kernel
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.work import unique_entries
from jaxflash._backends.listed import gathered, latent, routes
from jaxflash._backends.listed.lists import Unique
from jaxflash._backends.listed.routes import Gathering
from jaxflash._backends.partition import Partition, with_simple_sharing
from jaxflash._backends.protocol import Run
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Gradients, Operands, Results
from jaxflash._spec.sequences import Sequence
from jaxflash._values import ceil_div

# In dense scores: reading a key and its value from L2, the same by TMA, and all that a copy takes.
_READ, _READ_IN_RUNS, _COPY = 130, 90, 600
_LEAST_ROWS = 128


def _unique(devices: int) -> Unique:
    return partial(unique_entries.unique, devices)


def _request(call: Call, devices: int) -> Request:
    return Request.of(with_simple_sharing(call), devices, device.card())


def _forward(dense: Run, call: Call, devices: int) -> Gathering:
    run = routes.in_place_or_by_copies(dense, _unique(devices), call, devices)
    request, plain = _request(call, devices), _without_remainder(call)
    read = _READ if call.spec.list_block % 8 else _READ_IN_RUNS
    cost = max(64 * ceil_div(request.group, 64), 0 if call.spec.value_dim else read)
    if not call.spec.keeps_remainder:
        return Gathering(run, cost)
    kernel = registry.find("listed_backward", _request(plain, devices))
    is_gathered = not routes.prefers_mask(plain, _backward(dense, plain, devices), _LEAST_ROWS)
    if kernel and kernel.sees_whole_rows and is_gathered:  # then only sinks need a remainder
        if call.operands.sides.sinks is None:
            return Gathering(partial(_with_no_remainder, run), cost)
        if call.spec.value_dim > 256:
            return Gathering(run, cost)
    is_portable = request.widest > 256
    return Gathering(partial(_with_own_values, run), cost * (3 if is_portable else 1))


def _without_remainder(call: Call) -> Call:
    return replace(call, spec=replace(call.spec, keeps_remainder=False))


def _with_no_remainder(run: Run, call: Call, devices: int) -> Results:
    return run(_without_remainder(call), devices)


def _with_own_values(run: Run, call: Call, devices: int) -> Results:
    """The latent kernels keep no remainder that is fine enough for dq."""
    return run(latent.with_own_values(call), devices)


def _backward(dense: Run, call: Call, devices: int) -> Gathering:
    request = _request(call, devices)
    if kernel := registry.find("listed_backward", request):
        return Gathering(_by_kernel, kernel.plan(request).cost)
    on_copies = partial(gathered.backward, partial(_with_heads_as_rows, dense), _unique(devices))
    return Gathering(on_copies, 2 * request.group + _COPY)


def _by_kernel(call: Call, devices: int) -> Gradients:
    kernel: Kernel[Any] = registry.choose("listed_backward", _request(call, devices))
    plan = kernel.plan(_request(call, devices))
    request = _request(plan.prepare(call, _unique(devices)), devices)
    gpu, given = arguments.begin(request, splits_float32=False)
    buffers = kernel.launch(gpu, plan)
    return plan.finish(call, arguments.run(gpu.launches, request.card, given, buffers))


def _with_heads_as_rows(dense: Run, call: Call, devices: int) -> Gradients:
    """For examples of one query. A backward's tile has rows of only one head."""
    (query, key, value, sides), outcome = call.operands, call.outcome
    assert outcome
    heads = max(call.sizes.kv_heads, Partition.of(call, devices).head_groups)
    rows = call.sizes.heads // heads

    def of_tokens(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-3], heads, rows, x.shape[-1]).swapaxes(-3, -2)

    per_row = dict(
        stats=outcome.stats.reshape(*outcome.stats.shape[:-3], heads, rows, 2),
        d_lse=jax.tree.map(lambda x: x.reshape(*x.shape[:-2], heads, rows), outcome.d_lse),
    )
    outcome = jax.tree.map(of_tokens, outcome._replace(stats=None, d_lse=None))._replace(**per_row)
    own = Sequence.of(sides.sequences)
    own = own._replace(query_rows=rows * own.query_rows, query_length=rows * own.query_length)
    # Rows cannot have sinks of their own, so those count as another call's keys.
    spec = replace(call.spec, has_partial_rows=sides.sinks is not None)
    sides = sides._replace(sequences=jnp.stack(own, -1), sinks=None)
    operands = Operands(of_tokens(query), key, value, sides)
    found = dense(replace(call, spec=spec, operands=operands, outcome=outcome), devices)
    return found._replace(query=found.query.swapaxes(-3, -2).reshape(query.shape))


FORWARD, BACKWARD = (routes.Planner(x, _LEAST_ROWS, _unique) for x in (_forward, _backward))
