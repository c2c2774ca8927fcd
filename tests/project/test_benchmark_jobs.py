"""Benchmark rows in several processes, with peers that crash, hang or run out of memory."""

import contextlib
import functools
import math
import multiprocessing
import os
import signal
import threading
from dataclasses import replace
from multiprocessing.connection import Connection

import jax
import pytest

from benchmarks import jobs, measure, results, runners, suites
from benchmarks.__main__ import main
from benchmarks.attempts import Attempts
from benchmarks.entries import make_entries
from benchmarks.foreign import ForeignPeer, ForeignStep
from benchmarks.workloads import Workload

FIRST = Workload("first", 1, 8, 1, 8, dtype="float32", platform="cpu")
SECOND = replace(FIRST, name="second", query_length=16, key_length=16)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang(sign):
    sign.touch()
    threading.Event().wait()


class Peer(ForeignStep):
    """Logs what its process does, and on the first workload does as `faults` says."""

    def __init__(self, log, faults, workload, mode, make_inputs):
        self.log, self.faults = log, faults if workload == FIRST else {}
        self.output = runners.run_xla(workload, *make_inputs()[0])
        self.does("compile")

    def does(self, what):
        with self.log.open("a") as file:
            print(what, os.getpid(), file=file)
        self.faults.get(what, lambda: None)()

    def __call__(self, *inputs):
        self.does("time")

    def results(self):
        self.does("check")
        return (self.output,)

    def peak_and_scratch_bytes(self):
        return 0, 0


def peer(log, **faults):
    return ForeignPeer(functools.partial(Peer, log, faults))


def test_all_compile_before_any_times_and_then_they_take_turns(monkeypatch, tmp_path):
    monkeypatch.setitem(suites.SUITES, "small", [FIRST, SECOND])
    monkeypatch.setitem(runners.PEERS, "flex", peer(tmp_path / "log"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    options = ["--mode", "forward", "--peers", "flex", "--json", str(tmp_path / "rows.json")]
    assert main(["small", "--jobs", "2", *options]) == 0
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"

    rows = results.load(tmp_path / "rows.json")
    assert [(row.workload, row.fastest_peer()) for row in rows] == [
        ("first", "flex"),
        ("second", "flex"),
    ]
    events = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert [what for what, _ in events[:3]] == ["compile", "compile", "check"]
    turns = [pid for _, pid in events[2:]]
    assert len(set(turns)) == 2 and turns == sorted(turns, key=turns.index)
    for pid in set(turns):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_a_crash_or_a_hang_costs_only_that_peer_in_that_row(monkeypatch, tmp_path):
    hung = tmp_path / "hung"

    def wait_without_a_clock(workers):
        """The deadline comes when a peer hangs, however slow the machine is."""
        jobs.wait([worker.connection for worker in workers], 0.05)
        for worker in workers:
            worker.deadline = math.inf
            if hung.exists() and not worker.connection.poll():
                hung.unlink()
                worker.deadline = 0

    monkeypatch.setattr(jobs, "_wait_for_any", wait_without_a_clock)
    peers = {
        "crashes": peer(tmp_path / "log", compile=die),
        "hangs": peer(tmp_path / "log", time=functools.partial(hang, hung)),
        "xla": runners.run_xla,
    }
    entries = make_entries({FIRST: "small", SECOND: "small"}, ["forward"], peers, False)
    rows = {row.workload: row for row in jobs.measure_in_processes(entries, 1)}
    assert rows["first"].errors == {
        "crashes": "its process died with status -9",
        "hangs": "its process hung for 20 s",
    }
    assert rows["first"].measurements.keys() == {"xla"}
    assert (rows["second"].errors, rows["second"].measurements.keys()) == ({}, peers.keys())


class Fatal:
    """Ends the process that receives it, before any runner is at work."""

    def __reduce__(self):
        return die, ()


def test_a_crash_with_no_runner_to_blame_fails_the_row_once():
    entries = make_entries({FIRST: "small"}, ["forward"], {"xla": Fatal()}, False)
    (row,) = jobs.measure_in_processes(entries, 1)
    assert row.failures == {"jaxflash": "its process died with status -9"}


class ThreadAsProcess:
    """It starts at once, where a process takes seconds."""

    alive = set()  # noqa: RUF012
    exitcode = 1

    def __init__(self, target, args, daemon):
        self.target, self.connection = target, Connection(os.dup(args[0].fileno()))

    def start(self):
        self.alive.add(self)
        threading.Thread(target=self.run, daemon=True).start()

    def run(self):
        with self.connection, contextlib.suppress(Exception):
            self.target(self.connection)

    def kill(self):
        self.alive.discard(self)

    def join(self):
        pass


class OutOfMemoryError(Exception):
    """Named as torch's is."""


def raise_unless_alone(error):
    if len(ThreadAsProcess.alive) > 1:
        raise error


@pytest.mark.parametrize(
    ("step", "error", "is_measured_again"),
    [
        ("compile", RuntimeError(f"Autotuning failed: {'.' * 200}\nRESOURCE_EXHAUSTED"), True),
        ("time", OutOfMemoryError("Tried to allocate 2.00 GiB"), True),
        ("between runners", RuntimeError("no inputs"), True),
        ("check", RuntimeError("no kernel"), False),
    ],
    ids=["jax", "torch", "lost", "other-error"],
)
def test_a_row_that_others_left_no_memory_is_measured_again_alone(
    brief_timer, monkeypatch, tmp_path, step, error, is_measured_again
):
    def measure_row(programs, _):
        if step == "between runners" and programs.workload == FIRST:
            raise_unless_alone(error)
        return measure.measure_row(programs, 0)

    monkeypatch.setattr(multiprocessing.get_context("spawn"), "Process", ThreadAsProcess)
    monkeypatch.setattr(jobs, "measure_row", measure_row)
    peers = {"flex": peer(tmp_path / "log", **{step: functools.partial(raise_unless_alone, error)})}
    entries = make_entries({FIRST: "small", SECOND: "small"}, ["forward"], peers, False)
    rows = list(jobs.measure_in_processes(entries, 2))
    found = [(row.workload, row.fastest_peer(), row.errors | row.failures) for row in rows]
    if is_measured_again:
        assert found == [("second", "flex", {}), ("first", "flex", {})]
    else:
        assert found == [
            ("first", None, {"flex": "RuntimeError: no kernel"}),
            ("second", "flex", {}),
        ]


def test_a_runner_that_spoils_the_device_takes_the_blame(monkeypatch):
    def illegal_address(*_):
        raise RuntimeError("illegal address")

    monkeypatch.setattr(jax, "device_put", illegal_address)
    (entry,), heard = make_entries({FIRST: "small"}, ["forward"], {}, False), []
    with pytest.raises(RuntimeError, match="illegal address"):
        Attempts(entry.row, None, heard.append).make("cudnn", illegal_address)
    assert heard == ["cudnn"]
