"""Runs what record.py recorded on a GPU, with one allocation of the exact size for each buffer.

    compute-sanitizer --tool memcheck --padding 4096 --error-exitcode 1 \\
        python tests/sanitizer/replay.py calls.zip [names]

The padding keeps an overrun from landing in the next allocation. This imports no JAX, which
compute-sanitizer cannot run.
"""

import argparse
import sys

import archive
import interpreter
import numpy as np
from driver import Driver, DriverError

POISON = 0xFF  # NaN as any float, and out of range as an index
TOLERANCE = 0.1  # only has to show that the kernels ran, and FP8 probabilities are coarse
_STATS_ROW_BYTES = 8


def as_floats(data, buffer):
    if buffer["dtype"] == "bfloat16":
        values = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(data, buffer["dtype"])
    return values.astype(np.float64).reshape(buffer["shape"])


def distance(out, expected):
    """Relative, over the whole output. The GPU's may have padded channels."""
    difference = out[..., : expected.shape[-1]] - expected
    return float(np.sqrt(np.square(difference).sum() / np.square(expected).sum()))


def place_of_output(call):
    """Among the results, where a widened cache comes before it."""
    rows = [x["shape"][:-1] for x in call["results"]]
    return rows.index(call["expected"]["shape"][:-1])


def replay(driver, call, shorten):
    """Gives the distance from the CPU's output, if that was stored."""
    sizes = [x["size"] for x in call["results"]]
    if shorten and call["name"] == "forward" and call["expected"]:
        # Plain stores write the stats, which follow the output. TMA might escape the sanitizer.
        sizes[place_of_output(call) + 1] -= _STATS_ROW_BYTES
    arguments = [driver.allocate(x["size"]) for x in call["arguments"]]
    results = [driver.allocate(size) for size in sizes]
    for address, argument in zip(arguments, call["arguments"], strict=True):
        driver.upload(address, argument["data"])
    for address, size in zip(results, sizes, strict=True):
        driver.fill(address, POISON, size)
    driver.synchronize()

    interpreter.run(driver, call, arguments + results)
    driver.synchronize()

    error = None
    if expected := call["expected"]:
        place = place_of_output(call)
        out = as_floats(driver.download(results[place], sizes[place]), call["results"][place])
        error = distance(out, as_floats(expected["data"], expected))
    for address in arguments + results:
        driver.free(address)
    return error


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", help="from record.py")
    parser.add_argument("names", nargs="*", help="such as varlen or varlen.hostile; by default all")
    parser.add_argument(
        "--shorten",
        action="store_true",
        help="allocate each forward's statistics one row short, which memcheck must report",
    )
    options = parser.parse_intermixed_args()
    cases = archive.read(options.file)
    names = options.names or [*cases]
    if not names or not {*names} <= {*cases}:
        parser.error(f"the file's cases are: {' '.join(cases) or 'none'}")

    driver, failures = Driver(), 0
    for index, name in enumerate(names):
        # First, so that a hang or a report from the sanitizer shows its case.
        print(f"{name:32}", end="", flush=True)
        before = driver.launches
        try:
            errors = [replay(driver, call, options.shorten) for call in cases[name]]
        except DriverError as error:
            # A fault spoils the context for the rest of the process.
            print(f"FAILED: {error}\nNot run: {' '.join(names[index + 1 :]) or 'none'}")
            return 1
        errors = [x for x in errors if x is not None]
        is_close = all(x <= TOLERANCE for x in errors)  # false for NaN
        failures += not is_close
        notes = [f"{driver.launches - before} launches", *(f"{x:.1e} from the CPU" for x in errors)]
        print(f"{'ok' if is_close else 'FAILED'}: {', '.join(notes)}", flush=True)
    print(f"{len(names)} cases, {driver.launches} launches, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
