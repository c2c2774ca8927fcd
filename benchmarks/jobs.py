"""Divides rows among processes, which compile side by side and then time one at a time.

A process does nothing without an order, so the others are idle while one times. JAX keeps the GPU
memory that it has once taken, so each process times all its rows and is ended before the next
begins. One that crashes or hangs is ended too, and its rows are compiled again. The runner that
was at work is then left out of that one row. A row that the other processes may have left
without memory is measured again at the end, with the device to itself.
"""

import contextlib
import copy
import multiprocessing
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from benchmarks.attempts import is_out_of_memory
from benchmarks.entries import Entry
from benchmarks.measure import FIRST_WARMING_SECONDS, measure_row
from benchmarks.programs import Programs, compile_row
from benchmarks.results import Row
from benchmarks.workloads import FORWARDS_PER_STEP

# Few enough that a run with few processes has finished rows when it is cut short.
ENOUGH_ROWS_FOR_A_PROCESS = 16

# How long a process may be silent, and so one program may take to compile, or one burst to run.
COMPILING_PATIENCE_SECONDS = 120.0
TIMING_PATIENCE_SECONDS = 20.0

OUT_OF_MEMORY = "its process ran out of memory"


class Lost(NamedTuple):
    """What a process was at work on when it ended. Between runners, `runner` is None."""

    entry: Entry
    runner: str | None
    reason: str


class Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # JAX does not survive a fork
        self.connection, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end,), daemon=True)
        self._process.start()
        other_end.close()
        self.entries: deque[Entry] = deque()  # compiled or being compiled, and not yet timed
        self.at_work_on: deque[Entry] = deque()
        self._runner: str | None = None
        self._patience = self.deadline = 0.0

    def start_compiling(self, entries: Sequence[Entry]) -> None:
        self.entries.extend(entries)
        for entry in entries:
            self._order(entry, entry, COMPILING_PATIENCE_SECONDS)

    def time_first_row(self, warming_seconds: float) -> Row | Lost:
        self._order(warming_seconds, self.entries.popleft(), TIMING_PATIENCE_SECONDS)
        while (outcome := self.outcome()) is None:
            _wait_for_any([self])
        return outcome

    def outcome(self) -> Row | Lost | None:
        """Of the oldest order. None while the process is at work on it."""
        try:
            while self.connection.poll():
                message = self.connection.recv()
                self.deadline = time.monotonic() + self._patience
                if isinstance(message, Row):
                    self.at_work_on.popleft()
                    self._runner = None
                    return message
                if isinstance(message, MemoryError):
                    self.end()
                    return Lost(self.at_work_on[0], self._runner, OUT_OF_MEMORY)
                self._runner = message
        except (EOFError, ConnectionError):
            self.end()
            reason = f"its process died with status {self._process.exitcode}"
        else:
            if time.monotonic() < self.deadline:
                return None
            self.end()
            reason = f"its process hung for {self._patience:.0f} s"
        return Lost(self.at_work_on[0], self._runner, reason)

    def end(self) -> None:
        """Returns when the GPU has the process's memory back."""
        self._process.kill()
        self._process.join()
        self.connection.close()

    def _order(self, order: Entry | float, entry: Entry, patience: float) -> None:
        self.at_work_on.append(entry)
        self._patience, self.deadline = patience, time.monotonic() + patience
        with contextlib.suppress(ConnectionError):  # `outcome` finds that the process is gone
            self.connection.send(order)


def measure_in_processes(entries: Sequence[Entry], jobs: int) -> Iterator[Row]:
    has_several_processes = min(jobs, len({entry.workload for entry in entries})) > 1
    untried = {entry.row.key: replace(entry, row=copy.deepcopy(entry.row)) for entry in entries}
    crowded_out = []
    for row in _compile_and_time(entries, jobs):
        if has_several_processes and row.may_lack_memory:
            crowded_out.append(untried[row.key])
        else:
            yield row
    for entry in crowded_out:
        print(f"({' '.join(entry.row.key)} may have lacked memory, so it runs alone)", flush=True)
        yield from _compile_and_time([entry], 1)


def _compile_and_time(entries: Sequence[Entry], jobs: int) -> Iterator[Row]:
    waiting = sorted(entries, key=_urgency, reverse=True)
    workers: list[Worker] = []
    try:
        while waiting:
            started, count = time.monotonic(), len(waiting)
            yield from _compile_side_by_side(waiting, workers, jobs)
            seconds = time.monotonic() - started
            print(f"({count - len(waiting)} rows compiled in {seconds:.0f} s)", flush=True)
            yield from _time_one_at_a_time(waiting, workers)
    finally:
        for worker in workers:
            worker.end()


def _urgency(entry: Entry) -> tuple[float, ...]:
    """Rows on which XLA holds many scores come first, and then those with the most to compile.

    Tuning the former takes GPU memory, which the first process to time is the first to give back.
    Rows that differ only in length share their kernels. Kept apart, the later finds them on disk.
    """
    workload, row = entry.workload, entry.row
    runners = [name for name in entry.runners if not row.is_out(name)]
    held_scores = workload.scores() if "xla" in runners else 0
    return held_scores, len(runners) * FORWARDS_PER_STEP[row.mode], -workload.query_length


def _compile_side_by_side(waiting: list[Entry], workers: list[Worker], jobs: int) -> Iterator[Row]:
    """Adds processes to `workers`, and yields only rows that cannot be timed."""
    while True:
        while waiting and len(workers) < jobs:
            workers.append(Worker())
            workers[-1].start_compiling(_take_a_workload(waiting))
        for worker in workers:
            has_room = len(worker.entries) < ENOUGH_ROWS_FOR_A_PROCESS
            if waiting and has_room and not worker.at_work_on:
                worker.start_compiling(_take_a_workload(waiting))
        if not (busy := [worker for worker in workers if worker.at_work_on]):
            return
        _wait_for_any(busy)
        for worker in busy:
            if isinstance(outcome := worker.outcome(), Lost):
                workers.remove(worker)
                yield from _take_back(worker, outcome, waiting)


def _take_a_workload(waiting: list[Entry]) -> list[Entry]:
    """Its modes share a process, and so their inputs' program and the memory for tuning."""
    taken = [entry for entry in waiting if entry.workload == waiting[0].workload]
    for entry in taken:
        waiting.remove(entry)
    return taken


def _time_one_at_a_time(waiting: list[Entry], workers: list[Worker]) -> Iterator[Row]:
    warming_seconds = FIRST_WARMING_SECONDS
    while workers:
        worker = workers[0]
        while worker.entries:
            if isinstance(outcome := worker.time_first_row(warming_seconds), Lost):
                yield from _take_back(worker, outcome, waiting)
                break
            yield outcome
            warming_seconds = 0.0
        workers.pop(0).end()


def _take_back(worker: Worker, lost: Lost, waiting: list[Entry]) -> Iterator[Row]:
    """The row gets another try without the runner to blame. With none to blame, it has failed."""
    waiting.extend(entry for entry in worker.entries if entry is not lost.entry)
    lost.entry.row.note_fault(lost.runner or "jaxflash", lost.reason)
    lost.entry.row.may_lack_memory |= lost.runner is None or lost.reason == OUT_OF_MEMORY
    if lost.runner:
        waiting.append(lost.entry)
    else:
        yield lost.entry.row


def _wait_for_any(workers: Sequence[Worker]) -> None:
    seconds = min(worker.deadline for worker in workers) - time.monotonic()
    wait([worker.connection for worker in workers], max(seconds, 0))


def _serve(connection: Connection) -> None:
    """Compiles each entry that comes. A number, of seconds to warm up, has the oldest one timed."""
    compiled: deque[Programs] = deque()
    try:
        while True:
            order = connection.recv()
            if isinstance(order, Entry):
                compiled.append(compile_row(order, connection.send))
                connection.send(order.row)
            else:
                connection.send(measure_row(compiled.popleft(), order))
    except EOFError:  # the main process is gone
        pass
    except Exception as error:
        if is_out_of_memory(error):
            connection.send(MemoryError())
        raise
