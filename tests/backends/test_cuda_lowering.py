"""Lowering for CUDA, which needs NVRTC but no GPU."""

import dataclasses
import math
import re
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkout import KERNELS

import jaxflash
from jaxflash._backends.cuda import device
from jaxflash._backends.cuda.jit import build, cache, nvrtc, source, structs
from jaxflash._backends.cuda.launch.launch_list import LaunchList, Op
from jaxflash._backends.custom_call import BufferType

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="NVRTC needs Linux"),
    pytest.mark.usefixtures("hopper"),
]

TINY_KERNEL = source.Instance(
    header="helpers/backward_finish.cuh",
    function="backward_finish",
    params_type="FinishParams",
    config={"kThreads": 32},
)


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


def test_a_training_step_is_two_calls_and_moves_no_data(no_compiler):
    for layout in ("BTNH", "BNTH"):
        text = lower((2, 256, 256, 64), train=True, is_causal=True, layout=layout)
        assert text.count("custom_call @jaxflash_cuda_launch") == 2
        assert not re.search(r"stablehlo\.(?!custom_call|reshape).*xbf16>", text)


def test_scratch_is_one_float32_copy_of_the_query_and_row_statistics(no_compiler):
    shape = (4, 4096, 32, 64)
    rows = math.prod(shape[:-1])
    text = lower(shape, (4, 4096, 8, 64), train=True, is_causal=True)
    assert 4 * 64 * rows <= scratch_bytes(text) <= (4 * 64 + 16) * rows


def test_a_kernel_starts_early_unless_it_follows_a_fill(no_compiler):
    def launches(fills):
        launches = LaunchList(BufferType((4,), np.dtype(np.uint32), None, ()), starts_early=True)
        launches.launch(TINY_KERNEL, 1, {})
        launches.launch(TINY_KERNEL, 1, {})
        if fills:
            launches.zero(launches.arguments)
        words = launches.attributes("sm_90a")["program"]
        return [word for word in words if word in (Op.LAUNCH, Op.LAUNCH_EARLY)]

    assert launches(fills=False) == [Op.LAUNCH_EARLY, Op.LAUNCH_EARLY]
    assert launches(fills=True) == [Op.LAUNCH, Op.LAUNCH_EARLY]


def test_new_shapes_and_scales_reuse_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    first = lower((2, 4000, 6, 32))
    lower((3, 5000, 6, 32), (3, 2000, 2, 32), scale=-0.3)
    assert len(list(tmp_path.iterdir())) == 1

    # Compiling again gives the same bytes, as JAX's own compilation cache needs.
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path / "empty"))
    cache._memory.clear()
    assert lower((2, 4000, 6, 32)) == first


def sources(monkeypatch, **options):
    """Of each call's kernels, in order."""
    found = []

    def note(kernel, offsets, architecture):
        found.append(source.entry_point(kernel, offsets))
        return b""

    monkeypatch.setattr(build, "cubin", note)
    lower((2, 512, 4, 64), **options)
    return found


def test_sinks_need_no_kernel_of_their_own_in_a_forward_that_writes_statistics(monkeypatch):
    plain = sources(monkeypatch, return_residual=True)
    assert plain == sources(monkeypatch, return_residual=True, sinks=np.ones(4, np.float32)) != []


@pytest.mark.parametrize("portable", ["", "sm_90"])
def test_nothing_that_starts_early_loads_through_the_read_only_cache(monkeypatch, portable):
    """Ours have no such loads, and XLA's never start early."""
    monkeypatch.setenv("JAXFLASH_PORTABLE", portable)
    compiler, programs = nvrtc.from_wheel(13), []

    def note(kernel, offsets, architecture):
        text = source.entry_point(kernel, offsets)
        ptx, _ = compiler.compile(text, source.headers(kernel), build.flags("compute_90a"), "PTX")
        programs.append(ptx.decode())
        return b""

    monkeypatch.setattr(build, "cubin", note)
    table, bias = jnp.ones(4), np.zeros((300, 300), np.float32)
    options = dict(bias=bias, score_mod=lambda s, b, h, i, j: s + table[h], num_splits=2)
    text = lower((1, 300, 4, 64), train=True, **options)
    assert not [ptx for ptx in programs if "ld.global.nc" in ptx]
    triggers = ["griddepcontrol.launch_dependents" in ptx for ptx in programs]
    assert triggers[:3] == [True, True, False] and not triggers[-1]
    assert triggers.count(False) == text.count("custom_call @jaxflash_cuda_launch") == 2


def test_heads_too_wide_for_the_kernels_are_refused_with_a_remedy():
    with pytest.raises(ValueError, match=r'`query` has head size 1032.*1024.*implementation="xla"'):
        lower((1, 8, 1, 1032))


def test_float64_is_refused_with_a_remedy():
    remedy = r'`query` has dtype float64.*astype\(jnp.float32\).*"xla"'
    with jax.enable_x64(), pytest.raises(TypeError, match=remedy):
        lower((1, 8, 1, 8), dtype=jnp.float64)


def test_too_many_tiles_are_refused():
    with pytest.raises(ValueError, match=r"`query` of shape \(65536, 1, 65536, 8\).*Split"):
        lower((65536, 1, 65536, 8))
    with pytest.raises(ValueError, match=rf"`segment_ids` makes {2**36} tiles.*Split"):
        lower((1, 2**25, 1, 64), mask=jaxflash.masks.prefix(5))


@pytest.mark.parametrize(
    ("setting", "value"),
    [("JAXFLASH_ARCH", "yes"), ("JAXFLASH_PORTABLE", "yes"), ("JAXFLASH_PORTABLE", "sm_75")],
)
def test_a_setting_that_names_no_usable_card_is_refused(monkeypatch, setting, value):
    monkeypatch.setenv(setting, value)
    with pytest.raises(ValueError, match=rf"{setting} is '{value}'.*such as 'sm_86'"):
        lower((1, 8, 1, 8))


@pytest.fixture
def install_gpu(monkeypatch):
    def install(kind, capability):
        monkeypatch.delenv("JAXFLASH_ARCH")
        gpu = SimpleNamespace(device_kind=kind, compute_capability=capability)
        monkeypatch.setattr(jax, "local_devices", lambda backend: [gpu])

    return install


def test_the_capability_is_the_named_one_or_else_that_of_any_gpu(install_gpu, monkeypatch):
    install_gpu("Tesla T4", "7.5")
    assert device.capability() == 75
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_70")
    assert device.capability() == 70


def test_without_a_gpu_there_is_no_capability_and_nothing_to_compile_for(monkeypatch):
    def local_devices(backend):
        raise RuntimeError("Unknown backend cuda.")

    monkeypatch.delenv("JAXFLASH_ARCH")
    monkeypatch.setattr(jax, "local_devices", local_devices)
    assert device.capability() is None
    with pytest.raises(RuntimeError, match=r"finds no GPU.*JAXFLASH_ARCH"):
        lower((1, 8, 1, 8))


@pytest.mark.parametrize(
    ("capability", "forced", "architecture", "kibibytes", "is_hopper"),
    [
        ("8.0", None, "sm_80", 163, False),
        ("8.9", None, "sm_89", 99, False),
        ("9.0", None, "sm_90a", 227, True),
        ("10.0", None, "sm_100", 227, False),
        ("12.1", None, "sm_121", 99, False),
        ("9.0", "sm_90", "sm_90a", 227, False),
        ("9.0", "sm_86", "sm_90a", 99, False),
        ("8.6", "sm_80", "sm_86", 99, False),
    ],
)
def test_the_card_that_is_planned_for(
    install_gpu, monkeypatch, capability, forced, architecture, kibibytes, is_hopper
):
    install_gpu("any", capability)
    monkeypatch.setenv("JAXFLASH_PORTABLE", forced or "")
    card = device.card()
    assert (card.architecture, card.shared_limit) == (architecture, 1024 * kibibytes)
    assert card.runs_hopper_kernels == is_hopper


def test_forcing_the_portable_family_changes_the_kernels(monkeypatch):
    monkeypatch.setenv("JAXFLASH_PORTABLE", "sm_86")
    text = lower((1, 200, 1, 8))
    assert "jaxflash_sm80_forward" in text and "jaxflash_sm90" not in text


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
    monkeypatch.setattr(nvrtc, "from_system", lambda cuda_version: None)
    with pytest.raises(RuntimeError, match="cuda13 or cuda12 extra"):
        lower((1, 8, 1, 8))


def test_a_compiler_error_carries_its_log_and_the_source():
    kernel = dataclasses.replace(TINY_KERNEL, config={"kThreads": 32, "Mask": "NoSuchMask"})
    with pytest.raises(RuntimeError, match='identifier "NoSuchMask" is undefined') as raised:
        build.cubin(kernel, {}, "sm_90a")
    assert "struct Config {" in str(raised.value)


def test_a_misplaced_parameter_fails_to_compile():
    with pytest.raises(RuntimeError, match=r"static assertion failed\s+.*dq.head_stride"):
        build.cubin(TINY_KERNEL, {"dq.head_stride": 8}, "sm_90a")


def test_a_struct_that_python_gives_another_size_fails_to_compile(monkeypatch):
    kernel = dataclasses.replace(TINY_KERNEL, header="helpers/merge_parts.cuh")
    monkeypatch.setitem(structs._BYTES["work/pieces.cuh"], "Piece", 28)
    with pytest.raises(RuntimeError, match=r"static assertion failed\s+.*sizeof\(Piece\) == 28"):
        build.cubin(kernel, {}, "sm_90a")


def test_every_claim_is_made_of_a_header_that_exists():
    assert all((KERNELS / name).is_file() for name in structs._BYTES | structs._CONSTANTS)
