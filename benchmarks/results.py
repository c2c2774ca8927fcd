"""What a run finds, and its JSON form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

WORK_PER_UNIT = {"GFLOP/s": 1e9, "TFLOP/s": 1e12, "GB/s": 1e9}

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

    By runner, `skipped` says why a peer did not run, `doubts` why its results look wrong (it is
    timed all the same), and `failures` why one of ours was not timed.
    """

    suite: str
    workload: str
    mode: str
    device: str
    flops: float
    measurements: dict[str, Measurement] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    companion_seconds: dict[str, float] = field(default_factory=dict)
    cache_bytes: int = 0  # that a call reads; only for decoding, whose rates count them
    copied_bytes: int = 0  # that the copy reads and writes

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
        if not self.measurements.keys() >= {"jaxflash", "jaxflash-reproducible"}:
            return None
        return self.rate("jaxflash") / self.rate("jaxflash-reproducible")


def is_ours(runner: str) -> bool:
    return runner.startswith("jaxflash")


def save(rows: Sequence[Row], path: Path) -> None:
    path.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> list[Row]:
    rows = []
    for fields in json.loads(path.read_bytes()):
        measured = {name: Measurement(**x) for name, x in fields["measurements"].items()}
        rows.append(Row(**fields | {"measurements": measured}))
    return rows
