"""Checks a row's runners against each other, then races them in this one process."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from benchmarks.attempts import unheard
from benchmarks.checks import checked_companions, checked_steps
from benchmarks.entries import Entry
from benchmarks.foreign import ForeignStep
from benchmarks.programs import Programs, Step, compile_row
from benchmarks.results import Measurement, Row, is_ours
from benchmarks.timer import Timer

BURSTS_IF_BEHIND, BURSTS, BURSTS_IF_CLOSE = 2, 5, 11
CLOSE, LEFT_BEHIND = 1.03, 1.1  # ratios of times; the first is about the noise of `BURSTS`
BRIEF_SECONDS, BURSTS_IF_BRIEF = 1e-4, 21  # the host then sets the time, and it varies by half
FIRST_WARMING_SECONDS = 0.15  # for each runner, since a device that was idle starts slowly


def measure(entries: Sequence[Entry]) -> Iterator[Row]:
    for entry in entries:  # the device idles while each compiles
        yield measure_row(compile_row(entry, unheard), FIRST_WARMING_SECONDS)


def measure_row(programs: Programs, warming_seconds: float) -> Row:
    attempts, row = programs.attempts, programs.attempts.row
    with jax.default_device(attempts.device):
        inputs = jax.block_until_ready(programs.make_inputs())
        steps = checked_steps(programs, inputs)
        companions = checked_companions(programs, inputs) if "jaxflash" in steps else {}
        timer = Timer({**steps, **companions}, inputs, warming_seconds, attempts.announce)
        race(timer, [name for name in steps if not is_ours(name)])
    row.companion_seconds = {name: timer.seconds(name) for name in companions}
    for name, step in steps.items():
        row.measurements[name] = Measurement(timer.seconds(name), *_peak_and_scratch_bytes(step))
    return row


def race(timer: Timer, peers: Sequence[str]) -> None:
    """Spends the most bursts where noise could decide a row, for us or against us."""

    def best() -> float:
        return min(map(timer.seconds, peers))

    def leading_peers() -> list[str]:
        return [name for name in peers if min(timer.bursts[name]) < LEFT_BEHIND * best()]

    everyone = list(timer.bursts)
    timer.take_turns(everyone, BURSTS_IF_BEHIND)
    timer.take_turns([name for name in everyone if name not in peers] + leading_peers(), BURSTS)
    if not (peers and "jaxflash" in everyone):
        return
    if best() < BRIEF_SECONDS:
        timer.take_turns(["jaxflash", *peers], BURSTS_IF_BRIEF)
    elif 1 / CLOSE < timer.seconds("jaxflash") / best() < CLOSE:
        timer.take_turns(["jaxflash", *leading_peers()], BURSTS_IF_CLOSE)


def _peak_and_scratch_bytes(step: Step) -> tuple[int, int]:
    if isinstance(step, ForeignStep):
        return step.peak_and_scratch_bytes()
    memory: Any = step.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes, memory.temp_size_in_bytes
