"""Runs a case on the CPU, and notes the custom calls that the CUDA back end would make."""

import contextlib
import math
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._backends import custom_call, registry
from jaxflash._backends.cuda import device, fine_tiles
from jaxflash._backends.cuda.plan import splits
from jaxflash._backends.cuda.sm90 import forward, sliced
from jaxflash._backends.cuda.work import documents, unique_entries
from jaxflash._backends.listed import lists, routes
from jaxflash._rules import joint, primitives
from jaxflash._spec.passes import FORWARD, FORWARD_WITH_TANGENT, TANGENT

_run_on_cpu, _unique_on_gpu = primitives.run, unique_entries.unique
_calls = []  # global, because JAX caches traces along with their callbacks


def _describe(x):
    size = math.prod(x.shape) * x.dtype.itemsize
    return dict(shape=[*map(int, x.shape)], dtype=str(x.dtype), size=int(size))


def _with_data(x):
    return _describe(x) | dict(data=np.asarray(x).tobytes())


def _keep(call, arguments, out):
    expected = None if out is None else _with_data(out)
    _calls.append(call | dict(arguments=[*map(_with_data, arguments)], expected=expected))


def _note(name, out, target, arguments, types, *, version, kernels, program):
    """Stands in for `custom_call.call`."""
    results = types[len(arguments) :]
    call = dict(
        name=name,
        version=int(version),
        kernels=kernels,
        program=program.tobytes(),
        results=[*map(_describe, results)],
    )
    jax.debug.callback(partial(_keep, call), arguments, out, ordered=True)
    return [jnp.zeros(x.shape, x.dtype) for x in results]


def _unique_on_both(devices, entries, count):
    """The next call reads these lists, so they cannot be zeros."""
    _unique_on_gpu(devices, entries, count)
    return lists.unique_by_sorting(entries, count)


def _run_on_both(pass_, call):
    if pass_ is not FORWARD_WITH_TANGENT:
        results = _run_on_cpu(pass_, call)
    elif registry.has_kernel("cuda", pass_, call):
        with mock.patch.object(primitives, "run", _run_on_cpu):
            results = joint.apart(call)
    else:
        return joint.apart(call)
    is_comparable = pass_ in (FORWARD, TANGENT, FORWARD_WITH_TANGENT) and not call.spec.list_block
    note = partial(_note, pass_.name, jax.tree.leaves(results)[0] if is_comparable else None)
    with (
        mock.patch.object(custom_call, "call", note),
        mock.patch.object(unique_entries, "unique", _unique_on_both),
    ):
        registry.choose("cuda", pass_, call).run(pass_, call)
    return results


def traced_arguments(case):
    def is_traced(argument):
        return all(isinstance(x, np.ndarray | jax.Array) for x in jax.tree.leaves(argument))

    return {key: x for key, x in case.arguments.items() if is_traced(x)}


def _run(step, arrays):
    _calls.clear()
    with mock.patch.object(primitives, "run", _run_on_both):
        jax.block_until_ready(step(arrays))
        jax.effects_barrier()
    if not _calls:
        raise RuntimeError("the case reached no kernel")
    return [*_calls]


def record(name, case):
    """Gives the calls of the case, and of its hostile twin, by name."""
    arrays = traced_arguments(case)

    @jax.jit
    def step(arrays):
        def attend(moving):
            return case.function(**(case.arguments | arrays | moving))

        if not case.gradients:
            return attend({})

        def gradients(moving):
            results, pull_back = jax.vjp(attend, moving)
            return pull_back(results)

        point = {key: arrays[key] for key in case.gradients}
        if case.is_first_order:
            return jax.jvp(attend, [point], [point])
        return jax.jvp(gradients, [point], [point]) if case.has_tangents else gradients(point)

    card = device.card()
    card = card._replace(multiprocessors=case.multiprocessors or card.multiprocessors)
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(device, "card", lambda: card))
        patches.enter_context(mock.patch.object(routes, "prefers_mask", lambda *_: False))
        patches.enter_context(mock.patch.object(fine_tiles, "_LEAST_SCORES", 2**20))
        patches.enter_context(mock.patch.object(forward, "_LEAST_HOPEFUL_STEPS", 0))
        if case.multiprocessors:
            patches.enter_context(mock.patch.multiple(sliced, _MOST_BYTES=0, _LEAST_TILES=3))
            patches.enter_context(mock.patch.object(documents, "_LEAST_ELEMENTS", 0))
            patches.enter_context(mock.patch.object(splits, "_PARTS_IN_L2", 0))
        found = {name: _run(step, arrays)}
        if case.hostile:
            twin = _run(step, arrays | case.hostile)
            found[f"{name}.hostile"] = [call | dict(expected=None) for call in twin]
    return found
