"""Records what the CUDA back end would launch for each case, for replay.py. Needs no GPU.

    JAXFLASH_ARCH=sm_90a python tests/sanitizer/record.py calls.zip [names]

JAXFLASH_PORTABLE selects the portable kernels, as it does elsewhere.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ["JAX_PLATFORMS"] = "cpu"  # before JAX starts

import archive
import capture
from cases import CASES


def record(name):
    return capture.record(name, CASES[name]())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", help="the file to write")
    parser.add_argument("names", nargs="*", help=f"by default all of: {' '.join(CASES)}")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"no such case: {' '.join(unknown)}")
    if not os.environ.get("JAXFLASH_ARCH"):
        parser.error("set JAXFLASH_ARCH to the GPU that will replay the calls, such as sm_90a")

    cases, failures = {}, 0
    # JAX's threads do not survive a fork.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {name: pool.submit(record, name) for name in options.names or CASES}
        for name, future in futures.items():
            if error := future.exception():
                failures += 1
                print(f"{name}: NOT RECORDED: {type(error).__name__}: {error}", flush=True)
            else:
                cases |= future.result()
                print(*future.result(), flush=True)
    archive.write(options.out, cases)
    megabytes = os.path.getsize(options.out) / 1e6
    print(f"{len(cases)} cases and twins in {megabytes:.1f} MB, {failures} not recorded")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
