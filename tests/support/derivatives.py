"""Runs tangents and second derivatives, and holds them to the accuracy rule.

A function here takes a dict of arrays, and gives the output and perhaps the residual.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from accuracy import options_of, rounding_unit, violation
from compiling import QUICKLY, default_platform
from reference import Exact, exact_attention, plain_attention, plain_constants, random_array

import jaxflash

QKV = "query", "key", "value"
_SIDES = "bias", "alibi_slopes", "sinks"


class Probes(NamedTuple):
    point: dict
    direction: dict  # for some of the point's arrays
    cotangents: tuple
    cotangent_direction: Any  # or None, if they stay fixed


def _of_moving(function, x):
    return lambda some, *rest: function(x.point | some, *rest), {n: x.point[n] for n in x.direction}


def _gradients(f, point, cotangents):
    return jax.vjp(f, point)[1](cotangents)[0]


def results_and_jvp(f, x):
    of_some, some = _of_moving(f, x)
    return jax.jvp(of_some, [some], [x.direction])


def jvp(f, x):
    return results_and_jvp(f, x)[1]


def linearize(f, x):
    return jax.linearize(*_of_moving(f, x))[1](x.direction)


def jvp_of_grad(f, x):
    of_some, some = _of_moving(lambda point, c=x.cotangents: _gradients(f, point, c), x)
    if x.cotangent_direction is None:
        return jax.jvp(of_some, [some], [x.direction])[1]
    return jax.jvp(of_some, [some, x.cotangents], [x.direction, x.cotangent_direction])[1]


def grad_of_grad(f, x):
    def some_gradients(point, cotangents):
        return {n: y for n, y in _gradients(f, point, cotangents).items() if n in x.direction}

    return jax.vjp(some_gradients, x.point, x.cotangents)[1](x.direction)


def grad_of_jvp(f, x):
    def tangents(point, direction):
        return jvp(f, x._replace(point=point, direction=direction))

    return jax.vjp(tangents, x.point, x.direction)[1](x.cotangents)


def probes_of(problem, names=(*QKV, "bias", "sinks"), moving=None, moves_cotangents=True):
    point = {x: getattr(problem, x) for x in names if getattr(problem, x) is not None}
    cotangents = tuple(x for x in (problem.d_output, problem.d_residual) if x is not None)

    def noise(seed, x):
        return random_array(*x.shape, seed=seed, dtype=x.dtype)

    direction = {n: noise(i, x) for i, (n, x) in enumerate(point.items()) if n in (moving or point)}
    others = tuple(noise(9, x) for x in cotangents) if moves_cotangents else None
    return Probes(point, direction, cotangents, others)


def _finite(problem, output, residual):
    return (
        (output,)
        if problem.d_residual is None
        else (output, jnp.where(residual == -jnp.inf, 0, residual))
    )


def ours(problem, **more):
    """Takes and gives (batch, length, heads, dim), whatever the layout or the packing."""
    options = options_of(problem) | more

    def in_layout(x):
        return x.swapaxes(1, 2) if problem.layout == "BNTH" else x

    def padded(point):
        arrays = {name: in_layout(point.get(name, getattr(problem, name))) for name in QKV}
        return jax.tree.map(in_layout, jaxflash.dot_product_attention(**options | point | arrays))

    def packed(point):
        (before, after), (queries, keys) = problem.spare_rows, problem.within_lengths()
        unused = "bias", "segment_ids", "query_seq_lengths", "key_value_seq_lengths", "layout"
        given = {name: x for name, x in (options | point).items() if name not in unused}
        for name, used in zip(QKV, (queries, keys, keys), strict=True):
            widths = (before, after), (0, 0), (0, 0)
            given[name] = jnp.pad(given[name][used], widths, constant_values=jnp.nan)
        for name, lengths in zip(("cu_seqlens_q", "cu_seqlens_k"), problem.lengths(), strict=True):
            given[name] = np.cumsum([before, *lengths], dtype=np.int32)

        def unpack(x):
            rows = jnp.zeros(queries.shape + x.shape[1:], x.dtype)
            return rows.at[queries].set(x[before : len(x) - after])

        return jax.tree.map(unpack, jaxflash.varlen_attention(**given))

    def attention(point):
        results = (packed if problem.spare_rows else padded)(point)
        return _finite(problem, *results) if options["return_residual"] else (results,)

    return attention


def plain(problem):
    constants = plain_constants(problem)

    def attention(point):
        given = {name: getattr(problem, name) for name in (*QKV, *_SIDES)} | point
        arrays = *(given[x] for x in QKV), problem.scale_value, *(given[x] for x in _SIDES)
        return _finite(problem, *plain_attention(*arrays, **constants))

    return attention


def run(transform, f, probes):
    """XLA may skip roundings to 16 bits, which would make a bar depend on how it fuses."""
    options = QUICKLY if default_platform() == "cpu" else {"xla_gpu_autotune_level": 0}
    options = options | {"xla_allow_excess_precision": False}
    return jax.device_get(jax.jit(lambda x: transform(f, x), compiler_options=options)(probes))


def _widened(x):
    return x.astype(np.float64)


def run_exactly(transform, problem, probes):
    wide = replace(problem, **{name: _widened(getattr(problem, name)) for name in QKV})
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        return run(transform, plain(wide), jax.tree.map(_widened, probes))


def with_nan_past_lengths(problem, probes):
    queries, keys = (x[..., None, None] for x in problem.within_lengths())
    used = dict(query=queries, key=keys, value=keys)

    def spoil(x, is_used):
        return np.where(is_used, x, x.dtype.type("nan"))

    point, direction = ({n: spoil(x, used.get(n, True)) for n, x in y.items()} for y in probes[:2])
    return Probes(point, direction, *(x and (spoil(x[0], queries), *x[1:]) for x in probes[2:]))


def _sink_terms(problem):
    """A sink's gradient sums a term for each query. They mostly cancel, as do their roundings."""
    if problem.sinks is None:
        return 0
    terms = exact_attention(problem)["dsinks"].magnitude
    return terms / np.sqrt(problem.query.shape[0] * problem.query.shape[1])


def assert_within_rule(problem, results, exact, baseline):
    """The floor is one rounding of the results themselves, which is less than of their terms."""
    found = {}
    for (path, x), value, bar in zip(
        jax.tree.leaves_with_path(results), *map(jax.tree.leaves, (exact, baseline)), strict=True
    ):
        name, magnitude = jax.tree_util.keystr(path), abs(value) + np.finfo(np.float32).eps
        magnitude += _sink_terms(problem) if "sinks" in name else 0
        if message := violation(
            x, Exact(value, magnitude), bar, rounding_unit(problem.query.dtype)
        ):
            found[name] = message
    assert not found, found


def assert_accurate(transform, problem, probes, **options):
    results = run(transform, ours(problem, **options), with_nan_past_lengths(problem, probes))
    with jax.default_device(jax.devices("cpu")[0]):
        baseline = run(transform, plain(problem), probes)
    assert_within_rule(problem, results, run_exactly(transform, problem, probes), baseline)
    return results
