"""Checks the runners against each other, then times them in turns in this one process."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from benchmarks.checks import checked_companions, checked_steps
from benchmarks.companions import copied_bytes
from benchmarks.foreign import ForeignPeer, ForeignStep
from benchmarks.programs import Programs, Step, start_compiling
from benchmarks.results import Measurement, Row, is_ours
from benchmarks.runners import Runner
from benchmarks.workloads import Workload

BURSTS, BURSTS_IF_CLOSE = 5, 25
CLOSE, LEFT_BEHIND = 1.03, 1.1  # ratios of times; the first is about the noise of `BURSTS`
BURST_SECONDS = 0.02
COOLING_SECONDS = 0.03  # so that one runner's heat does not slow the next
FIRST_WARMING_SECONDS = 0.15  # for each runner, since a device that was idle starts slowly

# Enough to keep a pool busy, and few enough that a run which is cut short has finished rows.
WORKLOADS_COMPILED_TOGETHER = 6


def measure(
    suite_of: Mapping[Workload, str],
    modes: Sequence[str],
    runners: Mapping[str, Runner | ForeignPeer],
) -> Iterator[Row]:
    modes_of = {w: [mode for mode in modes if mode in w.modes] for w in suite_of}
    workloads = [workload for workload in suite_of if modes_of[workload]]
    warming_seconds = FIRST_WARMING_SECONDS
    for first in range(0, len(workloads), WORKLOADS_COMPILED_TOGETHER):
        # Leaving the pool waits for it, so nothing compiles while anything is timed.
        with ThreadPoolExecutor() as pool:
            compiled = [
                programs
                for workload in workloads[first : first + WORKLOADS_COMPILED_TOGETHER]
                for programs in start_compiling(workload, modes_of[workload], runners, pool)
            ]
        for programs in compiled:
            yield _measure_row(programs, suite_of[programs.workload], warming_seconds)
            warming_seconds = 0


def _measure_row(programs: Programs, suite: str, warming_seconds: float) -> Row:
    workload = programs.workload
    device = jax.devices(workload.platform)[0]
    row = Row(
        suite, workload.name, programs.mode, device.device_kind, workload.flops(programs.mode)
    )
    if workload.is_decoding:
        row.cache_bytes, row.copied_bytes = workload.cache_bytes(), copied_bytes(workload.platform)
    with jax.default_device(device):
        inputs = programs.make_inputs.result()()
        steps = checked_steps(programs, inputs, row)
        companions = checked_companions(programs, inputs, row) if "jaxflash" in steps else {}
        timed = {**steps, **companions}
        seconds_of = time_in_turns(timed, inputs, warming_seconds)
        if again := close_race(seconds_of, [name for name in steps if not is_ours(name)]):
            seconds_of |= time_in_turns({x: timed[x] for x in again}, inputs, 0, BURSTS_IF_CLOSE)
    row.companion_seconds = {name: seconds_of.pop(name) for name in companions}
    for name, seconds in seconds_of.items():
        row.measurements[name] = Measurement(seconds, *_peak_and_scratch_bytes(steps[name]))
    return row


def close_race(seconds: Mapping[str, float], peers: Sequence[str]) -> list[str]:
    """Who is timed again, for longer, where noise could decide a row for us or against us."""
    ours, best = seconds.get("jaxflash"), min((seconds[name] for name in peers), default=None)
    if not (ours and best and 1 / CLOSE < ours / best < CLOSE):
        return []
    return [name for name in seconds if name not in peers or seconds[name] < LEFT_BEHIND * best]


def time_in_turns(
    steps: Mapping[str, Callable], inputs: Any, warming_seconds: float, bursts: int | None = None
) -> dict[str, float]:
    """Seconds a call: the median of bursts, which alternate so that drift affects all alike."""
    seconds = {name: [_warm_up(step, inputs, warming_seconds)] for name, step in steps.items()}
    for _ in range(bursts or BURSTS):
        for name, step in steps.items():
            time.sleep(COOLING_SECONDS)
            # Sized anew each time: one slow start would make every burst short, and so slow.
            calls = _calls_in_a_burst(min(seconds[name]))
            seconds[name].append(_time_burst(step, inputs, calls))
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def _warm_up(step: Callable, inputs: Any, at_least_seconds: float) -> float:
    """Returns an estimate of the seconds a call."""
    deadline = time.perf_counter() + at_least_seconds
    _time_burst(step, inputs, 1)
    seconds = _time_burst(step, inputs, 2)
    while time.perf_counter() < deadline:
        seconds = _time_burst(step, inputs, _calls_in_a_burst(seconds))
    return seconds


def _calls_in_a_burst(seconds_a_call: float) -> int:
    return min(max(math.ceil(BURST_SECONDS / seconds_a_call), 3), 200)


def _time_burst(step: Callable, inputs: Any, calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        results = step(*inputs)
    jax.block_until_ready(results)
    return (time.perf_counter() - started) / calls


def _peak_and_scratch_bytes(step: Step) -> tuple[int, int]:
    if isinstance(step, ForeignStep):
        return step.peak_and_scratch_bytes()
    memory: Any = step.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes, memory.temp_size_in_bytes
