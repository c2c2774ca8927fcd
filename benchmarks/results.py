"""What a run finds, and its JSON form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

WORK_PER_UNIT = {"GFLOP/s": 1e9, "TFLOP/s": 1e12, "GB/s": 1e9}

REPRODUCIBLE = "jaxflash-reproducible"
REFERENCE = "plain JAX"

# What tables and charts call each runner.
LABELS = {
    "jaxflash": "jaxflash",
    REPRODUCIBLE: "jaxflash, reproducible",
    "fa3all": "full FA3",
    "fa3": "old FA3",
    "fa2": "FA2",
    "flashmla": "FlashMLA",
    "cudnn": "cuDNN",
    "mosaic": "Tokamax Mosaic",
    "triton": "Tokamax Triton",
    "flex": "FlexAttention",
    "xla": "XLA",
}

# The companions. Those named after jaxflash count as ours, so that their faults fail the run.
DENSE = "jaxflash-dense"
FP8_CACHE = "jaxflash-fp8-cache"
PAGED = "jaxflash-paged"
BUILT_IN = "jaxflash-built-in"
COPY = "copy"


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int  # operands, results and scratch
    scratch_bytes: int


@dataclass
class Row:
    """One workload in one mode.

    By runner, `skipped` says why it is not meant to run, `errors` how a peer broke, `doubts` why a
    peer's results look wrong (it is timed all the same), and `failures` why ours was not timed.
    """

    suite: str
    workload: str
    mode: str
    device: str
    flops: float
    measurements: dict[str, Measurement] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    companion_seconds: dict[str, float] = field(default_factory=dict)
    cache_bytes: int = 0  # that a call reads; only for decoding, whose rates count them
    copied_bytes: int = 0  # that the copy reads and writes
    may_lack_memory: bool = False  # something ran out of it, or a process ended between runners

    @property
    def key(self) -> tuple[str, str]:
        return self.workload, self.mode

    def is_out(self, runner: str) -> bool:
        return runner in self.skipped or runner in self.errors or runner in self.failures

    def note_fault(self, runner: str, reason: str) -> None:
        (self.failures if is_ours(runner) else self.errors)[runner] = reason

    @property
    def unit(self) -> str:
        if self.cache_bytes:
            return "GB/s"
        return "GFLOP/s" if self.device == "cpu" else "TFLOP/s"

    def rate(self, runner: str) -> float:
        work = self.cache_bytes or self.flops
        return work / self.measurements[runner].seconds / WORK_PER_UNIT[self.unit]

    def fastest_peer(self) -> str | None:
        peers = [name for name in self.measurements if not is_ours(name)]
        return max(peers, key=self.rate, default=None)

    def ratio(self, runner: str = "jaxflash") -> float | None:
        """The runner's speed over the fastest peer's, where both ran."""
        peer = self.fastest_peer()
        if peer is None or runner not in self.measurements:
            return None
        return self.rate(runner) / self.rate(peer)

    def speed_of(self, companion: str) -> float | None:
        """jaxflash's time over the companion's, where that ran."""
        if companion not in self.companion_seconds:
            return None
        return self.measurements["jaxflash"].seconds / self.companion_seconds[companion]

    def share_of_built_in_speed(self) -> float | None:
        speed = self.speed_of(BUILT_IN)
        return speed and 1 / speed

    def share_of_copy_bandwidth(self) -> float | None:
        speed = self.speed_of(COPY)
        return speed and self.cache_bytes / self.copied_bytes / speed

    def reproducible_cost(self) -> float | None:
        """The time with `reproducible=True` over the time without, where both ran."""
        if not self.measurements.keys() >= {"jaxflash", REPRODUCIBLE}:
            return None
        return self.rate("jaxflash") / self.rate(REPRODUCIBLE)


def is_ours(runner: str) -> bool:
    return runner.startswith("jaxflash")


def save(rows: Sequence[Row], path: Path) -> None:
    """A run that is killed meanwhile leaves the file as it was."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n", encoding="utf-8")
    partial.replace(path)


def load(path: Path) -> list[Row]:
    rows = []
    try:
        for fields in json.loads(path.read_bytes()):
            measured = {name: Measurement(**x) for name, x in fields["measurements"].items()}
            rows.append(Row(**fields | {"measurements": measured}))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ValueError(f"cannot read benchmark results from {path}: {error}") from error
    return rows
