"""Which rows a run has, and who takes part in each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax

from benchmarks import sweep
from benchmarks.companions import copied_bytes
from benchmarks.foreign import ForeignPeer
from benchmarks.results import REPRODUCIBLE, Row
from benchmarks.runners import Runner
from benchmarks.workloads import SHORT_ROW, WIDEST_FUSED_HEAD, Workload


@dataclass
class Entry:
    """A row that is yet to be timed. Runners that it notes as out are not tried."""

    workload: Workload
    runners: Mapping[str, Runner | ForeignPeer]
    row: Row


def make_entries(
    suite_of: Mapping[Workload, str],
    modes: Sequence[str],
    runners: Mapping[str, Runner | ForeignPeer],
    is_exhaustive: bool,
) -> list[Entry]:
    entries = []
    for workload, suite in suite_of.items():
        device = jax.devices(workload.platform)[0].device_kind
        for mode in filter(workload.modes.__contains__, modes):
            row = Row(suite, workload.name, mode, device, workload.flops(mode))
            if workload.is_decoding:
                row.cache_bytes = workload.cache_bytes()
                row.copied_bytes = copied_bytes(workload.platform)
            if not is_exhaustive:
                reasons = spared(workload, mode)
                if suite.startswith(sweep.SUITE):
                    reasons |= sweep.spared(workload)
                row.skipped = {
                    x: f"{why} (--exhaustive runs it)" for x, why in reasons.items() if x in runners
                }
            entries.append(Entry(workload, runners, row))
    return entries


def spared(workload: Workload, mode: str) -> dict[str, str]:
    """Who would only use up a GPU's time, and why. Triton and XLA are the slowest to compile."""
    if workload.platform != "gpu":
        return {}
    reasons = {}
    if workload.dtype != "float32" and workload.key_length > SHORT_ROW:
        if not workload.has_bias:
            reasons["triton"] = "is behind on long 16-bit rows without a bias"
        if workload.head_size <= WIDEST_FUSED_HEAD:
            reasons["xla"] = "is behind on long 16-bit rows up to head size 256"
    if workload.head_size > WIDEST_FUSED_HEAD:
        reasons["mosaic"] = "runs out of shared memory above head size 256"
    if mode == "forward" and not workload.page_size:
        reasons[REPRODUCIBLE] = "changes only gradients and paged calls"
    return reasons
