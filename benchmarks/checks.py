"""Decides whose results are right, before anything is timed."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from benchmarks.programs import RESULT_NAMES, Programs
from benchmarks.results import Row, is_ours
from benchmarks.runners import Skip
from benchmarks.workloads import Workload

# Correct kernels differ by about a quarter of these.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2.5e-3, "float32": 1e-5}
DROPOUT_NOISE_FACTOR = 2.5  # the worst of many heads is well above the mean


def _tolerance(workload: Workload) -> float:
    """On a GPU, peers round float32 operands to TF32, which has as many digits as float16."""
    is_tf32 = (workload.platform, workload.dtype) == ("gpu", "float32")
    return TOLERANCES["float16" if is_tf32 else workload.dtype]


def checked_steps(programs: Programs, inputs: Any, row: Row) -> dict[str, Compiled]:
    """The steps to time: ours if they are right, and every peer that runs. Notes go in the row."""
    timed = _run_all(programs.steps, inputs, row)
    results = timed | _run_all(programs.reference, inputs, row)
    if programs.workload.dropout_rate:  # each runner draws its own pattern
        results = _run_all({name: programs.without_dropout[name] for name in timed}, inputs, row)

    def differences(results: Any, expected: Any) -> np.ndarray:
        return np.asarray(programs.differences.result()(results, expected))

    def complaints_of_all(name: str, witnesses: Sequence[str]) -> str | None:
        complaints = []
        for witness in witnesses:
            errors = differences(results[name], results[witness])
            if errors.max() <= _tolerance(programs.workload):
                return None  # one that agrees is enough, since peers have faults too
            worst = RESULT_NAMES[errors.argmax()]
            complaints.append(f"{worst} differs from {witness}'s by {errors.max():.2g}")
        return "; ".join(complaints)

    steps = {}
    for name in filter(results.__contains__, timed):
        # Our own runners cannot vouch for each other.
        witnesses = [w for w in results if w != name and not (is_ours(name) and is_ours(w))]
        if not witnesses:
            row.unchecked.append(name)
        fault = complaints_of_all(name, witnesses)
        if not fault and (rate := programs.workload.dropout_rate):
            fault = _dropout_fault(rate, differences(timed[name], results[name]))
        if fault:
            (row.failures if is_ours(name) else row.doubts)[name] = fault
        if name not in row.failures:
            steps[name] = programs.steps[name].result()
    return steps


def _run_all(steps: Mapping[str, Future[Compiled]], inputs: Any, row: Row) -> dict[str, Any]:
    results = {}
    for name, step in steps.items():
        try:
            results[name] = jax.block_until_ready(step.result()(*inputs))
        except Exception as error:
            reason = str(error) if isinstance(error, Skip) else f"{type(error).__name__}: {error}"
            if is_ours(name):
                row.failures[name] = reason
            else:
                row.skipped[name] = reason.splitlines()[0][:160]
    return results


def _dropout_fault(rate: float, changes: np.ndarray) -> str | None:
    """Each result sums random terms, so dropout moves it by a known share of its norm."""
    expected = math.sqrt(rate / (1 - rate))
    for name, change in zip(RESULT_NAMES, changes, strict=False):
        if not 1 / DROPOUT_NOISE_FACTOR < change / expected < DROPOUT_NOISE_FACTOR:
            return f"dropout changes {name} by {change:.2g}, not by about {expected:.2g}"
    return None
