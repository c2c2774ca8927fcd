"""Checks the runners against each other, then times them in turns in this one process."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from benchmarks.programs import RESULT_NAMES, Programs, start_compiling
from benchmarks.results import Measurement, Row, is_ours
from benchmarks.runners import Runner, Skip
from benchmarks.workloads import Workload

# Correct kernels differ by about a quarter of these.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2.5e-3, "float32": 1e-5}

BURSTS = 5
BURST_SECONDS = 0.02
COOLING_SECONDS = 0.03  # so that one runner's heat does not slow the next

# Enough to keep a pool busy, and few enough that a run which is cut short has finished rows.
WORKLOADS_COMPILED_TOGETHER = 6


def measure(
    suite_of: Mapping[Workload, str], modes: Sequence[str], runners: Mapping[str, Runner]
) -> Iterator[Row]:
    workloads = list(suite_of)
    for first in range(0, len(workloads), WORKLOADS_COMPILED_TOGETHER):
        # Leaving the pool waits for it, so nothing compiles while anything is timed.
        with ThreadPoolExecutor() as pool:
            compiled = [
                programs
                for workload in workloads[first : first + WORKLOADS_COMPILED_TOGETHER]
                for programs in start_compiling(workload, modes, runners, pool)
            ]
        for programs in compiled:
            yield _measure_row(programs, suite_of[programs.workload])


def _measure_row(programs: Programs, suite: str) -> Row:
    workload = programs.workload
    device = jax.devices(workload.platform)[0]
    row = Row(
        suite, workload.name, programs.mode, device.device_kind, workload.flops(programs.mode)
    )
    with jax.default_device(device):
        inputs = programs.make_inputs.result()()
        steps = _checked_steps(programs, inputs, row)
        for name, seconds in _time_in_turns(steps, inputs).items():
            row.measurements[name] = Measurement(seconds, *_peak_and_scratch_bytes(steps[name]))
    return row


def _checked_steps(programs: Programs, inputs: Any, row: Row) -> dict[str, Compiled]:
    """The steps that run and give the right results. The others are noted in the row."""

    def reject(name: str, reason: str) -> None:
        (row.failures if is_ours(name) else row.skipped)[name] = reason

    results = {}
    for name, step in programs.steps.items():
        try:
            results[name] = jax.block_until_ready(step.result()(*inputs))
        except Skip as reason:
            reject(name, str(reason))
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            reject(name, message if is_ours(name) else message.splitlines()[0][:160])

    def disagreement(name: str, witness: str) -> str | None:
        errors = np.asarray(programs.differences.result()(results[name], results[witness]))
        if errors.max() <= TOLERANCES[programs.workload.dtype]:
            return None
        return f"{RESULT_NAMES[errors.argmax()]} differs from {witness}'s by {errors.max():.2g}"

    steps = {}
    for name in results:
        # Only a peer can vouch for us. One that agrees is enough, since peers have faults too.
        witnesses = [w for w in results if w != name and not (is_ours(name) and is_ours(w))]
        if not witnesses:
            row.unchecked.append(name)
        elif complaints := _unanimous_complaints(name, witnesses, disagreement):
            reject(name, "; ".join(complaints))
            continue
        steps[name] = programs.steps[name].result()
    return steps


def _unanimous_complaints(
    name: str, witnesses: Sequence[str], disagreement: Callable[[str, str], str | None]
) -> list[str]:
    complaints = []
    for witness in witnesses:
        if (complaint := disagreement(name, witness)) is None:
            return []
        complaints.append(complaint)
    return complaints


def _time_in_turns(steps: Mapping[str, Compiled], inputs: Any) -> dict[str, float]:
    """Seconds a call: the median of bursts, which alternate so that drift affects all alike."""
    calls = {
        name: min(max(math.ceil(BURST_SECONDS / _time_burst(step, inputs, 2)), 3), 200)
        for name, step in steps.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(BURSTS):
        for name, step in steps.items():
            time.sleep(COOLING_SECONDS)
            seconds[name].append(_time_burst(step, inputs, calls[name]))
    return {name: statistics.median(bursts) for name, bursts in seconds.items()}


def _time_burst(step: Compiled, inputs: Any, calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        results = step(*inputs)
    jax.block_until_ready(results)
    return (time.perf_counter() - started) / calls


def _peak_and_scratch_bytes(step: Compiled) -> tuple[int, int]:
    memory: Any = step.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes, memory.temp_size_in_bytes
