"""A seeded sweep over combinations of all mask and score options, against the accuracy rule."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, run_jaxflash, violations
from option_draws import FLAGS, VARIANTS, Shape, draw_problem, draws, generator, variants
from reference import CAN_JUDGE_FLOAT64

FLOAT32_VARIANTS = [variant._replace(dtype="float32") for variant in VARIANTS[::7] + VARIANTS[1:2]]
FLOAT64_VARIANTS = []
if CAN_JUDGE_FLOAT64:
    FLOAT64_VARIANTS.append(VARIANTS[0]._replace(dtype="float64"))

BUSY_VARIANTS = VARIANTS[:3] + variants("40x40", "96x96", "128x128-bfloat16-dropout", "192x192")
LONG_VARIANTS = variants("32x32", "40x40", "64x64-bfloat16-float32-array")


def summary(problem):
    def short(x):
        return f"{x.dtype}{list(x.shape)}" if np.size(x) > 6 else np.asarray(x).tolist()

    fields = replace(problem, mask=getattr(problem.mask, "kind", problem.mask)).__dict__
    return jax.tree.map(short, {name: x for name, x in fields.items() if x is not None})


def sweep(problems):
    """Runs every draw even if one fails, since which ones fail says much about the fault."""
    failures = [
        f"{name}: {found}\n  in {summary(problem)}"
        for name, problem in problems
        if (found := violations(problem, run_jaxflash(problem)))
    ]
    assert not failures, "\n".join(failures)


def test_variants_cover_every_pair_of_options():
    def columns(variant):
        size, value_size = variant.sizes
        size_class = np.searchsorted([64, 96, 128, 192], size) if size == value_size else "unequal"
        return size_class, *variant[1:4], *(flag in variant.flags for flag in FLAGS)

    table = zip(*(columns(v) for v in VARIANTS if v.pattern != "all"), strict=True)
    for first, second in itertools.combinations(table, 2):
        assert set(zip(first, second, strict=True)) == set(itertools.product(first, second))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_16_bit_variants(backend, variant):
    sweep(draws(variant))


@pytest.mark.parametrize("variant", FLOAT32_VARIANTS, ids=str)
def test_float32_variants_at_the_highest_precision(backend, variant):
    chosen = itertools.islice(draws(variant), 1, 4 if backend == "gpu" else 3)
    sweep((name, replace(problem, precision="highest")) for name, problem in chosen)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", FLOAT32_VARIANTS, ids=str)
def test_float32_variants_at_the_default_precision(variant):
    sweep(itertools.islice(draws(variant), 4))


@pytest.mark.parametrize("variant", FLOAT64_VARIANTS, ids=str)
def test_float64_variants(on_cpu, variant):
    sweep(itertools.islice(draws(variant), 1, 3))


def test_every_option_at_the_largest_head_size(backend):
    sweep(itertools.islice(draws(VARIANTS[0]._replace(sizes=(576, 512))), 1, 2))


@pytest.mark.parametrize("variant", BUSY_VARIANTS, ids=str)
def test_more_tiles_than_a_gpu_has_multiprocessors(backend, variant):
    """Each block of a persistent kernel takes several tiles here, some of them with no work."""
    rng = generator(variant, "many tiles")
    kinds = {"banded": True, "ragged": True, "packed": variant.can_be_packed, "key_heads": 6}
    shape = Shape(12 if backend == "gpu" else 4, 12, 200, 170)
    assert_accurate(draw_problem(rng, variant, shape, **kinds))


@pytest.mark.parametrize("variant", LONG_VARIANTS, ids=str)
def test_more_than_32_tiles_each_way_under_a_sparse_pattern(backend, variant):
    """The classes of a row's or a column's tiles take more than one word."""
    rng = generator(variant, "long")
    for lengths in [(6200, 300), (300, 4300)] if variant.pattern != "blocks" else [(4230, 4230)]:
        assert_accurate(draw_problem(rng, variant, Shape(1, 1, *lengths), banded=False))
