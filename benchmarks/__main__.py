"""Times jaxflash and its peers, and fails if jaxflash's results differ from theirs."""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import report, results
from benchmarks.measure import measure
from benchmarks.runners import OURS, PEERS
from benchmarks.workloads import MODES, SUITES, select


def make_parser() -> argparse.ArgumentParser:
    listing = (
        textwrap.fill(
            f"{suite}: {' '.join(workload.name for workload in workloads)}",
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        for suite, workloads in SUITES.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="+", metavar="NAME", help="a suite or workload, as below")
    parser.add_argument(
        "--peers",
        default=",".join(PEERS),
        help="what runs beside jaxflash (default: %(default)s); jaxflash-reproducible may be "
        "named too, but never counts as a peer",
    )
    parser.add_argument("--mode", choices=MODES, help="time only this (default: all that apply)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after every row")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    known = OURS | PEERS
    names = ["jaxflash", *options.peers.replace(",", " ").split()]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"--peers names {', '.join(unknown)}; choose among {', '.join(known)}")
    runners = {name: known[name] for name in names}
    try:
        suite_of = select(options.names)
    except ValueError as error:
        parser.error(str(error))
    if options.mode and not any(options.mode in workload.modes for workload in suite_of):
        parser.error(f"--mode is {options.mode}, but these workloads are forward only")
    platforms = {workload.platform for workload in suite_of}
    if "gpu" in platforms and jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU, and only the suite `cpu` runs without one")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json is {options.json}, but its folder does not exist")

    devices = ", ".join(jax.devices(platform)[0].device_kind for platform in sorted(platforms))
    print(f"jax {jax.__version__} on {devices}\n{report.header(list(runners))}", flush=True)
    rows = []
    for row in measure(suite_of, [options.mode] if options.mode else MODES, runners):
        rows.append(row)
        print(report.format_row(row, list(runners)), flush=True)
        if options.json:
            results.save(rows, options.json)
    print(f"\n{report.summary(rows)}")
    failed = sum(bool(row.failures) for row in rows)
    if failed:
        print(f"jaxflash FAILED on {failed} of {len(rows)} rows")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
