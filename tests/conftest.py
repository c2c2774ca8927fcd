"""The `backend` fixture, through which the same cases run on the CPU and on a GPU."""

import functools
import os
import sys
from pathlib import Path

# Parallel test processes share one GPU and the host's cores. Set before JAX and NumPy start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

pytest.register_assert_rewrite("accuracy")
jax.config.update("jax_num_cpu_devices", 4)  # for meshes

# For examples/ and benchmarks/. It goes last, so that an installed jaxflash is the one tested.
sys.path.append(str(Path(__file__).parents[1]))


@functools.cache
def has_gpu():
    try:
        return float(jax.devices("cuda")[0].compute_capability) >= 8
    except RuntimeError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU from Ampere on")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test once per back end, with that back end's device as the default."""
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture
def on_cpu():
    """Keeps a test on the CPU even where there is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
