"""Lowering for CUDA, which needs NVRTC but no GPU."""

import dataclasses
import math
import re
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxflash
from jaxflash._cuda import device
from jaxflash._jit import build, cache, nvrtc, source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC needs Linux")

TINY_KERNEL = source.Kernel(
    header="backward_finish.cuh",
    function="backward_finish",
    params_type="FinishParams",
    dtype="bfloat16",
    threads=32,
    shared_bytes=0,
    config={},
)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_90a")


def lower(query, key=None, dtype=jnp.bfloat16, train=False, **options):
    def forward(*operands):
        return jaxflash.dot_product_attention(*operands, **options)

    def step(*operands):
        out, pull = jax.vjp(forward, *operands)
        return pull(out)

    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in (query, key or query, key or query)]
    jax.clear_caches()
    traced = jax.jit(step if train else forward).trace(*operands)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def scratch_bytes(text):
    """Of the backward call's results, beyond three 16-bit gradients."""
    results = re.findall(r"custom_call @jaxflash_cuda_launch.* -> \((.*)\)", text)[-1]
    types = re.findall(r"tensor<([\dx]+)x(\w+)>", results)
    return sum(4 * math.prod(map(int, dims.split("x"))) for dims, t in types if t.endswith("32"))


def test_a_training_step_is_two_calls_and_moves_no_data():
    for layout in ("BTNH", "BNTH"):
        text = lower((2, 256, 256, 64), train=True, is_causal=True, layout=layout)
        assert text.count("custom_call @jaxflash_cuda_launch") == 2
        assert not re.search(r"stablehlo\.(?!custom_call|reshape).*xbf16>", text)


def test_scratch_is_one_float32_copy_of_the_query_and_row_statistics():
    shape = (4, 4096, 32, 64)
    rows = math.prod(shape[:-1])
    text = lower(shape, (4, 4096, 8, 64), train=True, is_causal=True)
    assert 4 * 64 * rows <= scratch_bytes(text) <= (4 * 64 + 16) * rows


def test_new_shapes_and_scales_reuse_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    first = lower((2, 4096, 4, 32))
    lower((3, 5000, 6, 32), (3, 2000, 2, 32), scale=-0.3)
    assert len(list(tmp_path.iterdir())) == 1

    # Compiling again gives the same bytes, as JAX's own compilation cache needs.
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path / "empty"))
    cache._memory.clear()
    assert lower((2, 4096, 4, 32)) == first


def test_float32_is_refused_with_a_remedy():
    with pytest.raises(
        TypeError, match=r'`query` has dtype float32.*astype\(jnp.bfloat16\).*"xla"'
    ):
        lower((1, 8, 1, 8), dtype=jnp.float32)


def test_too_many_tiles_are_refused():
    with pytest.raises(ValueError, match=r"`query` of shape \(65536, 1, 65536, 8\).*Split"):
        lower((65536, 1, 65536, 8))


def test_another_architecture_is_refused(monkeypatch):
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_75")
    with pytest.raises(ValueError, match=r"JAXFLASH_ARCH is 'sm_75'.*Hopper"):
        lower((1, 8, 1, 8))


def test_an_older_gpu_is_refused(monkeypatch):
    monkeypatch.delenv("JAXFLASH_ARCH")
    ampere = SimpleNamespace(device_kind="A100", compute_capability="8.0")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [ampere])
    with pytest.raises(NotImplementedError, match=r'A100.*implementation="xla"'):
        device.architecture()


def test_another_platform_is_refused():
    query = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16)
    traced = jax.jit(jaxflash.dot_product_attention).trace(query, query, query)
    with pytest.raises(NotImplementedError, match=r'platform tpu.*implementation="xla"'):
        traced.lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("contents", [None, "not a library"], ids=["missing", "damaged"])
def test_an_unusable_compiler_is_explained(contents, tmp_path, monkeypatch):
    path = tmp_path / "libnvrtc.so"
    if contents:
        path.write_text(contents)
    monkeypatch.setenv("JAXFLASH_NVRTC", str(path))
    with pytest.raises(RuntimeError, match="JAXFLASH_NVRTC") as raised:
        lower((1, 8, 1, 8))
    assert str(path) in str(raised.value)


def test_a_missing_compiler_names_the_extras(monkeypatch):
    monkeypatch.setattr(nvrtc, "from_wheel", lambda cuda_version: None)
    with pytest.raises(RuntimeError, match="cuda13 or cuda12 extra"):
        lower((1, 8, 1, 8))


def test_a_compiler_error_carries_its_log_and_the_source():
    kernel = dataclasses.replace(TINY_KERNEL, config={"Mask": "NoSuchMask"})
    with pytest.raises(RuntimeError, match='identifier "NoSuchMask" is undefined') as raised:
        build.cubin(kernel, {}, "sm_90a")
    assert "struct Config {" in str(raised.value)


def test_a_misplaced_parameter_fails_to_compile():
    with pytest.raises(RuntimeError, match=r"static assertion failed\s+.*dq.head_stride"):
        build.cubin(TINY_KERNEL, {"dq.head_stride": 8}, "sm_90a")
