"""`spare_multiprocessors` makes room for another stream. test_launch_handler.py has the grids."""

import struct
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, make_step
from calls import training_calls
from compiling import quick_jit
from reference import random_problem
from sanitizer import capture, cases, interpreter
from sanitizer.driver import Driver

import jaxflash
from jaxflash._backends.cuda import device, registry
from jaxflash._backends.cuda.jit import build, nvrtc
from jaxflash._backends.cuda.plan.request import Request

ONES = np.ones((1, 200, 2, 64), jnp.bfloat16)


def run_sparing(problem, count):
    spared = partial(jaxflash.dot_product_attention, spare_multiprocessors=count)
    step, arguments = make_step(problem, spared)
    return jax.device_get(quick_jit(step)(arguments))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_it_changes_nothing_off_a_gpu(on_cpu, implementation):
    problem = random_problem(1, 20, 2, 8, implementation=implementation)
    assert_same_bits(*(run_sparing(problem, count) for count in (0, 1000)))


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "is_causal"), [(16, True), (125, False), (131, True)])
def test_fewer_blocks_are_as_accurate(on_hopper, count, is_causal):
    problem = random_problem(2, 1300, 4, 128, key_heads=2, is_causal=is_causal)
    assert_accurate(problem, run_sparing(problem, count))


@pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
def test_only_persistent_kernels_plan_for_fewer(monkeypatch, architecture):
    monkeypatch.setenv("JAXFLASH_ARCH", architecture)
    monkeypatch.delenv("JAXFLASH_PORTABLE", raising=False)
    card = device.card()
    for name, call in zip(
        ("forward", "backward"),
        training_calls(jaxflash.dot_product_attention, lengths=(300, 4096)),
        strict=True,
    ):

        def plan(spare, missing, name=name, call=call):
            own = replace(call, spec=replace(call.spec, spare_multiprocessors=spare))
            smaller = card._replace(multiprocessors=card.multiprocessors - missing)
            request = Request.of(own, 1, smaller)
            return registry.choose(name, request).plan(request)

        assert plan(0, 100) != plan(0, 0)
        assert plan(100, 0) == plan(0, 100 if card.runs_hopper_kernels else 0)


def test_what_it_refuses(hopper):
    def attend(count, x=ONES):
        return jaxflash.dot_product_attention(x, x, x, spare_multiprocessors=count)

    with pytest.raises(ValueError, match="`spare_multiprocessors` is -1, but must be at least 0"):
        attend(-1)
    for count in (0.1, True, None):
        with pytest.raises(TypeError, match=r"`spare_multiprocessors` is .* must be a Python int"):
            attend(count)
    with pytest.raises(ValueError, match="is 132, but the GPU has at most 132"):
        jax.jit(partial(attend, 132)).trace(ONES).lower(lowering_platforms=("cuda",))


# So many that each block takes dozens of tiles, for some milliseconds each.
QUERIES, KEYS, DIM, SAMPLES = 2**19, 2**19, 128, 4096
ROW_BYTES = 2 * DIM

# Counts the rows of the output that have been written, among evenly spaced ones.
PROBE = f"""
struct Params {{ const volatile int* out; int* count; }};
extern "C" __global__ void probe(Params params) {{
  const long long words_apart = {QUERIES // SAMPLES * ROW_BYTES // 4};
  int count = 0;
  for (int n = threadIdx.x; n < {SAMPLES}; n += blockDim.x)
    count += params.out[n * words_apart] != 0;
  atomicAdd(params.count, count);
}}
"""


def long_forward(monkeypatch, spare):
    """The launch list of one forward, with its arguments. No CPU could compute it in time."""
    query, key = (np.ones((1, rows, 1, DIM), jnp.bfloat16) for rows in (QUERIES, KEYS))
    options = dict(query=query, key=key, value=key, spare_multiprocessors=spare, num_splits=1)

    def zeros(pass_, call):
        types = pass_.result_types(jax.tree.map(jax.typeof, call))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)

    monkeypatch.setattr(capture, "_run_on_cpu", zeros)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        found = capture.record("long", cases.Case(jaxflash.dot_product_attention, options, {}))
    jax.clear_caches()
    return found["long"][0]


def probe_image():
    """With its shared memory, it cannot join a block of ours on one multiprocessor."""
    architecture = device.card().architecture
    cubin, _ = nvrtc.find(architecture).compile(PROBE, {}, build.flags(architecture))
    return interpreter.Image(b"probe", b"probe", 32 * 1024, cubin)


@pytest.mark.gpu
@pytest.mark.parametrize("spare", [0, 8])
def test_a_second_stream_runs_beside_ours_only_if_room_is_left(on_hopper, monkeypatch, spare):
    """The probe is let go once the first tile is written, and reports how far attention has got."""
    call, probe = long_forward(monkeypatch, spare), probe_image()
    ours, other = Driver(), Driver()
    buffers = call["arguments"] + call["results"]
    *addresses, count = (ours.allocate(size) for size in [*(x["size"] for x in buffers), 4])
    out, out_bytes = addresses[len(call["arguments"])], QUERIES * ROW_BYTES
    try:
        for address, argument in zip(addresses, call["arguments"], strict=False):
            ours.upload(address, argument["data"])
        for is_loaded in (False, True):  # loading a kernel may wait for the GPU
            ours.fill(out, 0, out_bytes)
            ours.fill(count, 0, 4)
            ours.synchronize()
            interpreter.run(ours, call, addresses)
            if is_loaded:
                other.await_positive(out + out_bytes - ROW_BYTES)  # the last queries go first
            other.launch(probe, 1, 256, struct.pack("<2Q", out, count), early=False)
            ours.synchronize()
        (written,) = struct.unpack("<i", ours.download(count, 4))
    finally:
        for address in [*addresses, count]:
            ours.free(address)
    # Without room, it starts when a block finds no more work. Each of the others has a few tiles.
    assert 0 < written < SAMPLES / 2 if spare else written > SAMPLES * 3 / 4
