"""The launch handler on a real GPU: unusual grids, CUDA graphs, and failures of the driver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate
from caches import run_paged
from function_recipes import T5
from jax.experimental import serialize_executable
from reference import random_array, random_problem

import jaxflash
from jaxflash._backends.cuda import device
from jaxflash._backends.cuda.jit import build
from jaxflash._backends.cuda.launch import launch_list
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._rules import lowering

pytestmark = pytest.mark.gpu


@pytest.fixture
def patch(fresh_traces, monkeypatch):
    return monkeypatch.setattr


@pytest.fixture
def patch_grid(patch):
    """The portable kernels have a block for each item, and none waits for another."""
    if not device.card().runs_hopper_kernels:
        pytest.skip("only the Hopper kernels are persistent")
    return lambda blocks: patch(launch_list, "persistent_grid", lambda *_: blocks)


def attend_to_ones():
    ones = np.ones((1, 8, 1, 64), jnp.bfloat16)
    return np.asarray(jaxflash.dot_product_attention(ones, ones, ones), np.float32)


@pytest.mark.parametrize("blocks", [1, 3, 1000])
@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("head_size", [64, 256])
def test_no_kernel_needs_its_blocks_resident_together(patch_grid, blocks, reproducible, head_size):
    patch_grid(blocks)
    offsets = np.array([0, -200], np.int32)
    options = dict(is_causal=True, query_offset=offsets, reproducible=reproducible)
    length = 1700 if head_size == 64 else 450  # long enough that key tiles add to dq, in turns
    assert_accurate(random_problem(2, length, 4, head_size, key_heads=2, **options))


@pytest.mark.parametrize("blocks", [1, 3])
def test_nor_with_a_pattern_and_a_bias_gradient(patch_grid, blocks):
    patch_grid(blocks)
    rng = np.random.default_rng(0)
    ids = np.sort(rng.integers(0, 3, (2, 450))).astype(np.int32)
    bias = rng.standard_normal((1, 4, 450, 450)).astype(jnp.bfloat16)
    options = dict(bias=bias, segment_ids=ids, reproducible=True)
    assert_accurate(random_problem(2, 450, 4, 64, key_heads=2, **options))


@pytest.mark.parametrize("blocks", [1, 3])
def test_nor_with_split_keys_in_pages(patch_grid, blocks):
    patch_grid(blocks)
    lengths = dict(query_seq_lengths=np.int32([70, 1]), key_value_seq_lengths=np.int32([90, 1500]))
    problem = random_problem(2, 70, 4, 64, key_length=1500, key_heads=2, **lengths)
    assert_accurate(problem, run_paged(problem, 16, is_ragged=True))


def test_scratch_serves_a_call_that_was_lowered_for_several_devices(patch):
    patch(lowering, "automatic_devices", lambda ctx: 4)
    options = dict(score_mod=T5, table=random_array(4, 32), key_length=1500, key_heads=2)
    assert_accurate(random_problem(2, 3, 4, 64, **options))


def count_custom_calls(dump):
    """All of a program's, and those in CUDA graphs. XLA dumps its thunks before it gathers them
    into command buffers, and again if it made any, with their thunks indented below them."""
    calls = captured = 0
    for path in dump.glob("*thunk_sequence*.txt"):
        text = path.read_text("utf-8")
        indented = [x.startswith(" ") for x in text.splitlines() if ": kCustomCall" in x]
        calls = max(calls, len(indented))
        captured = max(captured, sum(indented) if "kCommandBuffer" in text else 0)
    return calls, captured


def test_replays_of_a_cuda_graph_follow_new_inputs(tmp_path):
    def loss(x):
        for _ in range(3):
            x = jaxflash.dot_product_attention(x, x, x, is_causal=True, reproducible=True)
        return x.astype(jnp.float32).sum()

    inputs = [jax.random.normal(jax.random.key(i), (8, 400, 8, 64), jnp.bfloat16) for i in range(3)]

    def compiled(name, captured):
        options = {"xla_gpu_enable_command_buffer": captured, "xla_gpu_graph_min_graph_size": 1}
        options["xla_dump_to"] = str(tmp_path / name)
        return jax.jit(jax.grad(loss)).lower(inputs[0]).compile(options)

    in_graph, plain = compiled("in_graph", "FUSION,CUSTOM_CALL"), compiled("plain", "")
    assert count_custom_calls(tmp_path / "in_graph") == (6, 6)
    assert count_custom_calls(tmp_path / "plain") == (6, 0)
    for x in inputs * 2:
        np.testing.assert_array_equal(in_graph(x), plain(x))


def test_a_restored_executable_follows_new_inputs():
    def attend(x):
        return jaxflash.dot_product_attention(x, x, x, is_causal=True, reproducible=True)

    inputs = [jax.random.normal(jax.random.key(i), (8, 400, 8, 64), jnp.bfloat16) for i in range(3)]
    stored = serialize_executable.serialize(jax.jit(attend).lower(inputs[0]).compile())

    def restore():
        return serialize_executable.deserialize_and_load(
            *stored, execution_devices=jax.devices()[:1]
        )

    in_use = restore()
    for x in inputs:  # a first execution reads the launch list, and a later one only its addresses
        np.testing.assert_array_equal(in_use(x), restore()(x))


def test_a_cubin_for_another_gpu_is_an_exception(patch):
    other = "sm_80" if device.card().capability >= 90 else "sm_90"
    foreign = (
        build.nvrtc.find().compile("__global__ void kernel() {}", {}, [f"-arch={other}"]).cubin
    )
    with pytest.MonkeyPatch.context() as inner:
        inner.setattr(build, "cubin", lambda *_: foreign)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"cannot load .* sm_\d+: CUDA_ERROR"):
            attend_to_ones()
    jax.clear_caches()
    assert (attend_to_ones() == 1).all()


def test_a_failed_launch_is_an_exception(patch):
    patch(GpuCall, "grid", lambda *_: 0)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"cuLaunchKernel(Ex)? failed: CUDA_ERROR"):
        attend_to_ones()


def test_a_launch_list_from_a_later_release_is_refused(patch):
    patch(launch_list, "VERSION", 1000)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"version 1000.*upgrade jaxflash"):
        attend_to_ones()
