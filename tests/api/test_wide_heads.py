"""Heads above 256, and above what the GPU kernels take."""

from dataclasses import replace

import numpy as np
import pytest
import rings
from accuracy import assert_accurate, assert_same_bits, run_jaxflash
from caches import run_paged
from kernel_choice import chosen_kernels
from offsets import KINDS, assert_true_dq, with_offsets
from option_draws import VARIANTS, Shape, draw_problem, draws, generator
from reference import random_array, random_problem

from jaxflash._backends.cuda import device
from jaxflash._backends.cuda.sm90 import sliced

SIZES = (512, 512), (264, 320), (1024, 1024), (64, 392), (576, 512), (648, 72)
WIDE_VARIANTS = [v._replace(sizes=SIZES[i % len(SIZES)]) for i, v in enumerate(VARIANTS[:14])]
WIDE_VARIANTS += [v._replace(sizes=(320, 192), dtype="float32") for v in VARIANTS[2:4]]


@pytest.fixture
def implementations(backend):
    return [None, "xla"] if backend == "cpu" else ["xla"]


def problem_of(head_size, value_size, **options):
    sizes = dict(key_length=140, key_heads=1, value_size=value_size)
    return random_problem(
        2, 70, 2, head_size, is_causal=True, precision="highest", **sizes | options
    )


@pytest.mark.parametrize(
    ("head_size", "value_size", "dtype"),
    [(640, 4099, "bfloat16"), (1024, 8, "float16"), (577, 72, "float32")],
)
def test_padded_batches(implementations, head_size, value_size, dtype):
    problem = problem_of(head_size, value_size, dtype=dtype, bias=random_array(70, 140))
    for implementation in implementations if value_size > 1024 else [None, "xla"]:
        assert_accurate(replace(problem, implementation=implementation))


def test_thousands_of_float32_channels(on_cpu):
    """On a GPU, XLA's own product over so many is less accurate than NumPy's."""
    problem = problem_of(577, 4099, dtype="float32", bias=random_array(70, 140))
    for implementation in (None, "xla"):
        assert_accurate(replace(problem, implementation=implementation))


def test_packed_tokens(implementations):
    problem = problem_of(1024, 640, key_value_seq_lengths=np.int32([9, 140]), spare_rows=(1, 2))
    for implementation in implementations:
        assert_accurate(replace(problem, implementation=implementation))


def test_pages_whose_values_are_within_the_keys(implementations):
    problem = problem_of(1088, 1024, query_offset="end")
    for implementation in implementations:
        problem = replace(problem, value=problem.key[..., :1024], implementation=implementation)
        assert_accurate(problem, run_paged(problem, 16, value_pages=None, value_dim=1024))


@pytest.mark.parametrize("head_size", [896, 1024])
def test_the_widest_latent_pages(backend, head_size):
    problem = problem_of(head_size, 512, query_offset="end")
    problem = replace(problem, value=problem.key[..., :512])
    assert_accurate(problem, run_paged(problem, 16, value_pages=None, value_dim=512))


def assert_wide_and_accurate(problem):
    with chosen_kernels() as names:
        results = assert_accurate(problem)
    assert ("sm90/sliced_backward" in names) == device.card().runs_hopper_kernels
    return results


@pytest.fixture
def small_panels(monkeypatch):
    """Three tiles of queries, where a real call would need thousands of tokens to have several."""
    monkeypatch.setattr(sliced, "_MOST_BYTES", 0)
    monkeypatch.setattr(sliced, "_LEAST_TILES", 3)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", WIDE_VARIANTS, ids=str)
def test_options_on_a_gpu(variant):
    for name, problem in draws(variant):
        if name in ("banded", "packed"):
            assert_wide_and_accurate(problem)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", WIDE_VARIANTS[3:7], ids=str)
@pytest.mark.parametrize(("length", "key_heads"), [(100, 2), (150, 1), (520, 4)])
def test_several_panels(small_panels, variant, length, key_heads):
    kinds = dict(banded=True, ragged=True, packed=variant.can_be_packed, key_heads=key_heads)
    problem = draw_problem(generator(variant, length), variant, Shape(2, 4, length, 300), **kinds)
    results = assert_wide_and_accurate(problem)
    if problem.reproducible:
        assert_same_bits(results, run_jaxflash(problem))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_dq_with_offsets_over_a_long_row(kind):
    problem = random_problem(1, 130, 1, 512, key_length=4500)
    problem = with_offsets(problem, kind=kind, keys=8, values=4)
    assert_true_dq(problem, assert_wide_and_accurate(problem)["dq"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_tiles_of_keys_whose_scores_lie_far_apart(dtype):
    """Whichever comes first, and even where the least weighted hold the largest values."""
    levels = np.float32([[0, -6, -12, -40, -90, -1e9], [-1e9, -90, -40, -12, -6, 0], [3e4] * 6])
    bias = levels.repeat(256, 1)[:, None, None]
    is_half = dtype == "float16"
    problem = random_problem(3, 140, 1, 320, key_length=1536, bias=bias, dtype=dtype)
    large = np.where(levels.repeat(256, 1) == -1e9, 100 if is_half else 1e30, 1)
    value = (problem.value * large[..., None, None]).astype(dtype)
    assert_wide_and_accurate(replace(problem, value=value, constant=("bias",)))


def test_a_ring(on_cpu):
    problem = problem_of(640, 1024)
    assert_accurate(problem, rings.run(problem, rings.over_mesh(rings.mesh_of(ring=2))))
