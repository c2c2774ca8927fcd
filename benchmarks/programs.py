"""Compiles all that a workload needs from shapes alone, so that it can be done in parallel."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from benchmarks.results import is_ours
from benchmarks.runners import Runner
from benchmarks.workloads import Workload

RESULT_NAMES = ("output", "dq", "dk", "dv")


@dataclass(frozen=True)
class Programs:
    """One row's programs. A runner that could not be traced or compiled holds its exception."""

    workload: Workload
    mode: str
    make_inputs: Future[Compiled]
    differences: Future[Compiled]
    steps: dict[str, Future[Compiled]]


def differences(results: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    """Each result's relative error in its worst example and head, where a bad tile stands out."""

    def norms(x: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(x).sum((1, 3)))

    pairs = zip(results, expected, strict=True)
    widened = [(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in pairs]
    errors = jnp.stack([(norms(a - b) / norms(b)).max() for a, b in widened])
    # Said outright, because XLA's maximum does not keep a NaN on every platform.
    all_finite = jnp.stack([jnp.isfinite(a - b).all() for a, b in widened])
    return jnp.where(all_finite, errors, jnp.inf)


def start_compiling(
    workload: Workload, modes: Sequence[str], runners: Mapping[str, Runner], pool: Executor
) -> list[Programs]:
    device = jax.devices(workload.platform)[0]
    operands, d_output = jax.eval_shape(workload.make_inputs)

    def lower(function: Any, *arguments: Any) -> jax.stages.Lowered:
        with jax.default_device(device):
            return jax.jit(function).lower(*arguments)

    def submit(function: Any, *arguments: Any) -> Future[Compiled]:
        return pool.submit(lambda: lower(function, *arguments).compile())

    def submit_step(name: str, mode: str) -> Future[Compiled]:
        step = functools.partial(_step, functools.partial(runners[name], workload), mode)
        if is_ours(name):  # most of our compilation happens while lowering
            return submit(step, operands, d_output)
        try:  # peers are lowered here, since not all of them can be on several threads at once
            return pool.submit(lower(step, operands, d_output).compile)
        except Exception as error:
            failed: Future[Compiled] = Future()
            failed.set_exception(error)
            return failed

    make_inputs = submit(workload.make_inputs)
    rows = []
    for mode in modes:
        results = (d_output, *operands) if mode == "training" else (d_output,)
        steps = {name: submit_step(name, mode) for name in runners}
        check = submit(differences, results, results)
        rows.append(Programs(workload, mode, make_inputs, check, steps))
    return rows


def _step(attend: Any, mode: str, operands: Any, d_output: jax.Array) -> tuple[jax.Array, ...]:
    if mode == "forward":
        return (attend(*operands),)
    output, pullback = jax.vjp(attend, *operands)
    return output, *pullback(d_output)
