"""Every kernel family compiles with both NVRTC versions, without spills or serialised products."""

import dataclasses
import itertools
import re

import pytest

from jaxflash import _plan
from jaxflash._cuda import launches
from jaxflash._jit import build, nvrtc, source
from jaxflash._variant import Sizes, Variant

# The largest sizes of each class in the plan, which need the most registers, and some odd ones.
HEAD_SIZES = [
    *((dim, dim) for dim in (16, 32, 64, 72, 80, 96, 128, 136, 192, 256)),
    *((192, 128), (8, 128), (128, 8), (64, 256), (256, 32)),
]


def complaints(log):
    spills = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert len(spills) == 3, f"ptxas no longer reports spills in this form:\n{log}"
    found = ["spills"] if any(map(int, spills)) else []
    return found + [
        line for line in log.splitlines() if re.search(r"Performance Loss|warning", line)
    ]


def compile_all(launch_lists, cuda_version):
    compiler = nvrtc.from_wheel(cuda_version)
    if compiler is None:
        pytest.skip(f"NVRTC {cuda_version} is not installed")
    found = {}
    for kernel, offsets in itertools.chain(*(launch_list.kernels for launch_list in launch_lists)):
        text = source.entry_point(kernel, offsets)
        log = compiler.compile(text, source.headers(kernel.dtype), build.flags("sm_90a")).log
        if problems := complaints(log):
            found[kernel.name] = problems
    return found


def make_call(head_dim, value_dim, dtype="bfloat16", kv_heads=16, **options):
    sizes = Sizes((1,), 16, kv_heads, 4096, 4096, head_dim, value_dim)
    return launches.Call(Variant(**options), sizes, dtype)


def forward(call, **changes):
    plan = dataclasses.replace(_plan.plan_forward(call.sizes, call.variant), **changes)
    return launches.forward(call, plan)


def backward(call, raw_dq=False):
    plan = _plan.plan_backward(call.sizes, call.variant)
    return launches.backward(call, plan, has_d_lse=False, raw_dq=raw_dq)


@pytest.mark.parametrize("cuda_version", nvrtc.WHEELS)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dims", HEAD_SIZES, ids=str)
def test_each_head_size(dims, is_causal, cuda_version):
    dtype = "float16" if is_causal == (cuda_version == 12) else "bfloat16"
    call = make_call(*dims, dtype, is_causal=is_causal)
    assert compile_all([forward(call), backward(call)], cuda_version) == {}


@pytest.mark.parametrize("cuda_version", nvrtc.WHEELS)
@pytest.mark.parametrize("options", [dict(reproducible=True), dict(kv_heads=1)], ids=str)
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
def test_each_way_to_sum_gradients(dim, options, cuda_version):
    call = make_call(dim, dim, is_causal=True, **options)
    assert compile_all([backward(call, raw_dq=True)], cuda_version) == {}


def test_a_tile_too_large_for_the_registers_is_caught():
    found = compile_all([forward(make_call(64, 64), tile_q=128, tile_kv=256, stages=2)], 13)
    problems = found["jaxflash_sm90_forward"]
    assert "spills" in problems
    assert any("serialized" in line for line in problems)
