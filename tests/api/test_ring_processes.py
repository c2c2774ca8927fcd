"""A ring over two real processes, which meet on this machine's loopback address."""

import argparse
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from accuracy import ARRAYS, assert_accurate, assert_same_bits
from checkout import ROOT
from compiling import quick_jit
from reference import random_array
from rings import mesh_of, over_mesh, problem_of, run, step_of

from examples import long_context

LENGTH = 4 * 19
PROBLEM = problem_of(
    LENGTH,
    is_causal=True,
    bias=random_array(4, 1, LENGTH),
    dropout_rate=0.2,
    reproducible=True,
)


@pytest.mark.timeout(300)
def test_two_processes_give_what_one_does(on_cpu, tmp_path):
    """Each has two of the four devices, so some transfers stay within a process."""
    folders = ROOT, ROOT / "tests" / "support", Path(__file__).parent
    code = f"import sys; sys.path += {[*map(str, folders)]}; "
    code += "import test_ring_processes; test_ring_processes.main()"
    long_context.launch(["-P", "-c", code, str(tmp_path)], processes=2, devices=2, seconds=240)

    expected = run(PROBLEM)
    found = {name: np.full_like(x, np.nan) for name, x in expected.items()}
    for process in range(2):
        for name, index, shard in pickle.loads((tmp_path / str(process)).read_bytes()):
            found[name][index] = shard
    assert_accurate(PROBLEM, found)
    # Only the bias's gradient is summed over the devices, in an order that the collectives choose.
    assert_same_bits(*({**x, "dbias": None} for x in (found, expected)))


def main():
    """One of the two processes. It writes its shards of the results."""
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--coordinator")
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    long_context.join(args.coordinator, 2, args.process_id)
    assert (jax.process_count(), jax.local_device_count()) == (2, 2)

    mesh = mesh_of(ring=4)
    step, arguments = step_of(PROBLEM, over_mesh(mesh))

    def shard(name, x):
        spec = jax.P(None, "ring") if name in ARRAYS else jax.P()
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    with jax.default_device(jax.local_devices()[0]):
        results = quick_jit(step)({name: shard(name, x) for name, x in arguments.items()})
    shards = [
        (name, x.index, np.asarray(x.data))
        for name, result in results.items()
        for x in result.addressable_shards
    ]
    (args.folder / str(args.process_id)).write_bytes(pickle.dumps(shards))
