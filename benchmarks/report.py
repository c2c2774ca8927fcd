"""The text that a run prints."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.results import Row, is_ours

LEGEND = (
    "Each runner shows its rate and (its peak memory in MiB).\n"
    "The ratio is jaxflash's speed over the fastest peer's."
)
CELL_WIDTH = 14


def header(runners: Sequence[str]) -> str:
    names = "".join(f"{name:>{_width(name)}}" for name in runners)
    return f"{LEGEND}\n\n{'workload':19}{'mode':9}{'unit':7}{names}  ratio"


def format_row(row: Row, runners: Sequence[str]) -> str:
    def cell(name: str) -> str:
        if name not in row.measurements:
            return "FAILED" if name in row.failures else "skipped"
        return f"{row.rate(name):.0f} ({row.measurements[name].peak_bytes / 2**20:.0f})"

    line = f"{row.workload:19}{row.mode:9}{row.unit}"
    line += "".join(f"{cell(name):>{_width(name)}}" for name in runners)
    if ratio := row.ratio():
        line += f"  {ratio:.2f} of {row.fastest_peer()}"
    if row.unchecked:
        line += "  unchecked: no peer to compare with"
    return "\n".join([line, *(f"  {name} FAILED: {why}" for name, why in row.failures.items())])


def summary(rows: Sequence[Row]) -> str:
    return "\n".join([*_skips(rows), *_means(rows)])


def _width(runner: str) -> int:
    return max(CELL_WIDTH, len(runner) + 2)


def _skips(rows: Sequence[Row]) -> list[str]:
    affected = defaultdict(list)
    for row in rows:
        for name, reason in row.skipped.items():
            affected[name, reason].append(f"{row.workload} {row.mode}")
    return [
        f"Skipped {name} on {', '.join(where) if len(where) <= 2 else f'{len(where)} rows'}: {why}"
        for (name, why), where in sorted(affected.items())
    ]


def _means(rows: Sequence[Row]) -> list[str]:
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        for name in filter(is_ours, row.measurements):
            if ratio := row.ratio(name):
                ratios[f"{row.suite} {row.mode}, {name}"][row.workload] = ratio
    lines = []
    for group, by_workload in ratios.items():
        worst = min(by_workload, key=by_workload.__getitem__)
        lines.append(
            f"{group}: geometric mean {statistics.geometric_mean(by_workload.values()):.3f}, "
            f"worst {by_workload[worst]:.3f} ({worst}), rows {len(by_workload)}"
        )
    return lines
