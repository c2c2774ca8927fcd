"""Which NVRTC compiles a call, and what the call says if none can."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from fresh_process import run_python

import jaxflash
from jaxflash._backends.cuda.jit import build, nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC needs Linux")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in "NVRTC", "PORTABLE":
        monkeypatch.delenv(f"JAXFLASH_{name}", raising=False)


@pytest.fixture
def wheels():
    found = {version: nvrtc.from_wheel(version) for version in nvrtc.WHEELS}
    if not all(found.values()):
        pytest.skip("needs NVRTC 12 and 13")
    return found


@pytest.fixture
def lower_for(monkeypatch):
    def lower(architecture):
        monkeypatch.setenv("JAXFLASH_ARCH", architecture)
        x = jax.ShapeDtypeStruct((1, 8, 1, 8), "bfloat16")
        jax.clear_caches()
        traced = jax.jit(jaxflash.dot_product_attention).trace(x, x, x)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    return lower


def test_a_later_choice_serves_a_card_that_the_first_does_not_know(wheels, lower_for, monkeypatch):
    monkeypatch.setattr(nvrtc, "_distribution", lambda name: name == "jax-cuda12-plugin")
    assert nvrtc.find("sm_90a") == wheels[12]
    assert nvrtc.find("sm_110") == wheels[13]
    assert "sm_110" in lower_for("sm_110")


def test_a_card_that_none_knows_gets_one_line_with_each_and_the_remedy(wheels, lower_for):
    with pytest.raises(RuntimeError, match=r"sm_990.*pip install --upgrade") as raised:
        lower_for("sm_990")
    assert "\n" not in str(raised.value)
    assert [str(raised.value).count(str(x.path.resolve())) for x in wheels.values()] == [1, 1]


def test_no_other_stands_in_for_the_one_that_is_named(wheels, lower_for, monkeypatch):
    monkeypatch.setenv("JAXFLASH_NVRTC", str(wheels[12].path))
    with pytest.raises(RuntimeError, match=r"12\.\d.* cannot compile for sm_110.*JAXFLASH_NVRTC"):
        lower_for("sm_110")


WITHOUT_WHEELS = """
from jaxflash._backends.cuda.jit import nvrtc

nvrtc.from_wheel = lambda cuda_version: None
compiler = nvrtc.find("sm_80")
assert compiler.compile("__global__ void kernel() {}", {}, ["-arch=sm_80"]).cubin
print(compiler.path, end="")
"""


def test_without_a_wheel_the_loaders_library_compiles(wheels):
    printed = run_python(WITHOUT_WHEELS, LD_LIBRARY_PATH=wheels[13].path.parent)
    assert Path(printed) == wheels[13].path.resolve()


def test_a_system_library_that_is_too_old_is_not_used(monkeypatch):
    old = SimpleNamespace(
        path=Path("/cuda/libnvrtc.so.12"), cuda_version=lambda: (12, 2), capabilities=lambda: [80]
    )
    monkeypatch.setattr(nvrtc, "from_wheel", lambda cuda_version: None)
    monkeypatch.setattr(nvrtc, "from_system", {12: old}.get)
    with pytest.raises(RuntimeError, match=re.escape(f"12.2 at {old.path} is older than 12.8")):
        nvrtc.find("sm_80")


@pytest.mark.parametrize("cuda_version", nvrtc.WHEELS)
def test_a_repeated_compilation_reports_its_registers_too(backend, cuda_version):
    """Kernels are refused by that report. Only beside a driver would NVRTC cache the cubin."""
    compiler = nvrtc.from_wheel(cuda_version) or pytest.skip("that NVRTC is not installed")
    for _ in range(2):
        compiled = compiler.compile("__global__ void idle() {}", {}, build.flags("sm_90a"))
        assert re.search(r"Used \d+ registers", compiled.log)
