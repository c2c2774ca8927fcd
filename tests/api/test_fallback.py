"""On a device with no kernels, the default runs plain JAX, and says so once."""

import functools
import re
import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rings
from accuracy import assert_accurate, make_step
from caches import run_paged
from compiling import quick_jit
from exporting import ALLOWED, TARGETS
from meshes import GATHERS, make_mesh, shardings_of
from option_draws import problem_with_every_option
from reference import random_problem

import jaxflash
from jaxflash._backends import registry

pytestmark = pytest.mark.usefixtures("on_cpu")

TOKENS = jax.ShapeDtypeStruct((2, 8, 2, 8), jnp.bfloat16)


@pytest.fixture(autouse=True)
def warned(monkeypatch):
    """Gives a function that lists the devices that this test has been warned of."""
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_75")
    registry._fall_back.cache_clear()
    form = r'no kernels for (?:the platform )?(\w+).*plain JAX.*`implementation="xla"`'
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [y for x in caught for y in re.findall(form, str(x.message))]


@pytest.fixture
def cpu_without_kernels(monkeypatch, warned):
    monkeypatch.delitem(registry.BY_PLATFORM, "cpu")
    yield
    assert warned() == ["cpu"]


def dense(x, **options):
    return jaxflash.dot_product_attention(x, x, x, is_causal=True, **options)


def packed(x):
    offsets = np.array([0, 3, 8])
    return jaxflash.varlen_attention(x[0], x[0], x[0], offsets, offsets)


def paged(x):
    pages, table = x.astype(jnp.float8_e4m3fn), np.array([[1], [0]])
    pages = jaxflash.write_pages(pages, pages[:, :1], table, np.array([2, 7]))
    return jaxflash.paged_attention(x[:, :1], pages, pages, table, np.array([3, 8]))


def ring(x):
    return rings.over_mesh(rings.mesh_of(ring=2))(query=x, key=x, value=x)


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


def tangent(x):
    return jax.jvp(functools.partial(dense, forward_mode=True), [x], [x])


def lower(function, platform):
    traced = jax.jit(lambda x: function(x)).trace(TOKENS)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("platform", "name", "functions"),
    [
        ("tpu", "tpu", [gradient(packed), paged]),
        ("rocm", "rocm", [dense, gradient(ring)]),
        ("cuda", "sm_75", [tangent, paged]),
    ],
)
def test_every_entry_point_lowers_with_one_warning(warned, platform, name, functions):
    for function in functions:
        text = lower(function, platform)
        assert "dot_general" in text and "custom_call @jaxflash" not in text
        assert warned() == [name]


def test_a_local_gpu_older_than_ampere_falls_back(monkeypatch, warned):
    monkeypatch.delenv("JAXFLASH_ARCH")
    volta = SimpleNamespace(compute_capability="7.0")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [volta])
    assert "custom_call @jaxflash" not in lower(dense, "cuda")
    assert warned() == ["sm_70"]


def test_asking_for_plain_jax_is_silent(warned):
    assert "dot_general" in lower(functools.partial(dense, implementation="xla"), "tpu")
    assert warned() == []


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA handler needs Linux")
def test_one_export_has_kernels_only_for_the_platforms_that_have_them(
    monkeypatch, no_compiler, warned
):
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_80")
    problem = random_problem(1, 9, 2, 8, is_causal=True)
    step, arguments = make_step(problem)
    exported = jax.export.export(
        jax.jit(step),
        platforms=("cpu", "cuda", "tpu", "rocm"),
        disabled_checks=ALLOWED,
    )(arguments)
    assert warned() == ["tpu", "rocm"]
    calls = re.findall(r"custom_call @(jaxflash\w+)", exported.mlir_module())
    assert {*calls} == TARGETS and len(calls) == 4
    assert_accurate(problem, jax.device_get(quick_jit(exported.call)(arguments)))


def test_a_sharded_training_step_is_right_and_gathers_nothing(cpu_without_kernels):
    problem = problem_with_every_option()
    step, arguments = make_step(problem)
    arguments = jax.device_put(arguments, shardings_of(make_mesh("automatic"), arguments))
    compiled = quick_jit(step).lower(arguments).compile()
    assert not re.search(f'{GATHERS}|target="jaxflash', compiled.as_text())
    assert_accurate(problem, jax.device_get(compiled(arguments)))


def test_pages_are_right(cpu_without_kernels):
    lengths = np.array([5, 19])
    problem = random_problem(2, 3, 2, 8, key_length=20, key_value_seq_lengths=lengths)
    assert_accurate(problem, run_paged(problem, 4))


def test_a_ring_is_right(cpu_without_kernels):
    problem = rings.problem_of(12, query_offset=-3, is_causal=True, **rings.PER_HEAD)
    attention = rings.over_mesh(rings.mesh_of(ring=2))
    assert_accurate(problem, rings.run(problem, attention))
