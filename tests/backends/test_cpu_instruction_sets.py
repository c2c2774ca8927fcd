"""The CPU kernels are accurate in instruction sets that this machine would not choose."""

import platform

import pytest
from fresh_process import run_python

CHECK_EVERY_DTYPE = """
import numpy as np
from accuracy import assert_accurate
from jaxflash import _native
from reference import random_problem

for dtype in ("bfloat16", "float16", "float32", "float64"):
    options = dict(key_length=203, key_heads=2, value_size=23, is_causal=True, query_offset=-3)
    assert_accurate(random_problem(2, 150, 4, 40, dtype=np.dtype(dtype), **options))
print(_native.cpu_instruction_set())
"""


@pytest.mark.parametrize("instructions", ["baseline", "avx2"])
def test_narrower_cpu_instruction_sets(instructions):
    """The instruction set is chosen once, so each needs a process of its own."""
    ran = run_python(CHECK_EVERY_DTYPE, JAXFLASH_CPU_ISA=instructions, JAX_PLATFORMS="cpu")
    assert ran.strip() == (instructions if platform.machine() == "x86_64" else "baseline")
