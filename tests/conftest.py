"""Settings and shared fixtures. With `backend`, the same cases run on the CPU and on a GPU."""

import fcntl
import functools
import gc
import os
import sys
import zlib
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"
# Parallel test processes share one GPU and the host's cores. Set before JAX and NumPy start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a GPU, XLA would compile and time many candidates for each product and reduction. Without that,
# some of Triton's products have no configuration at all, so they go to cuBLAS.
os.environ["XLA_FLAGS"] = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
    + os.environ.get("XLA_FLAGS", "")
)

import jax
import pytest

pytest_plugins = ["time_limits"]
pytest.register_assert_rewrite("accuracy", "quantizing")
jax.config.update("jax_num_cpu_devices", 4)  # for meshes

# For examples/ and benchmarks/. It goes last, so that an installed jaxflash is the one tested.
sys.path.append(str(Path(__file__).parents[1]))

# Their GPU tests compile many kernels each, or a whole model, or start another process.
LONG_MODULES = "sweep", "option_sweep", "example", "report", "sharding", "stored_programs"


@functools.cache
def has_gpu():
    try:
        return float(jax.devices("cuda")[0].compute_capability) >= 8
    except RuntimeError:
        return False


def pytest_addoption(parser):
    parser.addoption("--small", action="store_true", help="shrink the stress tests to suit a CPU")


def pytest_configure(config):
    # JAX keeps the memory that it has taken, so all the huge arrays must be in one process.
    if config.option.markexpr == "stress" and config.getoption("dist", None) == "load":
        config.option.dist = "loadfile"
    # Or one worker would be handed a whole run of the long tests.
    if not config.option.markexpr and config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"
    if config.option.markexpr == "gpu" and config.getoption("maxschedchunk", 0) is None:
        config.option.maxschedchunk = 1


def pytest_collection_modifyitems(config, items):
    """Starts the long GPU tests first, and parts neighbours, which would compile the same kernels
    at the same time."""

    def place(item):
        is_long = item.path.stem.removeprefix("test_") in LONG_MODULES
        return not is_long, zlib.crc32(item.nodeid.encode())

    if config.option.markexpr == "gpu" and hasattr(config, "workerinput"):
        items.sort(key=place)


def pytest_collection_finish():
    # Tracing makes so many objects that the collector would take a twentieth of the time. On a GPU
    # it keeps its pace, since garbage may hold the memory that the workers share.
    if not has_gpu():
        gc.freeze()
        gc.set_threshold(10_000)


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    if item.get_closest_marker("stress"):
        if "stress" not in item.config.option.markexpr:
            pytest.skip("runs only with -m stress")
        needs_gpu = not item.config.option.small
    if needs_gpu and not has_gpu():
        pytest.skip("needs an NVIDIA GPU from Ampere on")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test once per back end, with that back end's device as the default."""
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture(autouse=True)
def steps_of_large_calls(monkeypatch):
    """Long rows stand in for large calls, so they take those calls' hopeful steps. A module that
    tests small calls as such overrides this."""
    monkeypatch.setattr("jaxflash._backends.cuda.sm90.forward._LEAST_HOPEFUL_STEPS", 0)


@pytest.fixture
def on_cpu():
    """Keeps a test on the CPU even where there is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def on_hopper():
    """For a GPU test of something that the portable kernels lack."""
    from jaxflash._backends.cuda import device

    if not device.card().runs_hopper_kernels:
        pytest.skip("needs the Hopper kernels")


@pytest.fixture
def hopper(monkeypatch):
    """Lowering for CUDA takes Hopper's kernels, whatever GPU there is."""
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_90a")
    monkeypatch.delenv("JAXFLASH_PORTABLE", raising=False)


@pytest.fixture
def no_compiler(monkeypatch):
    """For CUDA programs that are never run."""
    monkeypatch.setattr("jaxflash._backends.cuda.jit.build.cubin", lambda *_: b"")


@pytest.fixture
def fresh_traces():
    """For a test that patches tracing or lowering, whose results JAX's caches would share."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def brief_timer(monkeypatch):
    """The benchmarks' timer makes the shortest bursts, and does not pause between them."""
    monkeypatch.setattr("benchmarks.timer.COOLING_SECONDS", 0)
    monkeypatch.setattr("benchmarks.timer.BURST_SECONDS", 0)


@pytest.fixture
def sized(request):
    """Picks between a stress test's full size and its small one."""
    return lambda full, small: small if request.config.option.small else full


@pytest.fixture
def stress(one_try, tmp_path_factory):
    """Gives a function that waits until the test has the card to itself."""
    with open(tmp_path_factory.getbasetemp().parent / "card.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(lock, fcntl.LOCK_EX)
