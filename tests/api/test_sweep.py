"""A seeded sweep of head sizes and shapes, with no option but causality, against the accuracy rule.

Each variant costs a GPU compilation, so variants are a fixed list. What a kernel takes at run time
(lengths, batch, heads, causality, query offsets, layout, the scale's value) is drawn, and so is
what the keys and values have in common.
"""

import itertools
import zlib
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
from accuracy import assert_accurate
from hypothesis import strategies as st
from offsets import KINDS, assert_true_dq, with_offsets
from reference import CAN_JUDGE_FLOAT64, random_problem, residual_dtype


class Variant(NamedTuple):
    sizes: tuple[int, int]  # of the query's head and the value's
    dtype: str
    any_scale: bool  # traced, zero or negative, as opposed to a positive constant
    reproducible: bool

    def __str__(self):
        flags = [name for name, on in self._asdict().items() if on is True]
        return "-".join([f"{self.sizes[0]}x{self.sizes[1]}", self.dtype, *flags])


HEAD_SIZES = [(size, size) for size in (1, 7, 16, 32, 40, 64, 72, 80, 96, 128, 136, 192, 256)]
HEAD_SIZES += [(192, 128), (64, 256), (256, 32), (32, 128)]


SETTINGS = list(itertools.product(["bfloat16", "float16"], [False, True], [False, True]))
VARIANTS = [Variant(sizes, *SETTINGS[3 * (i + 3) % 8]) for i, sizes in enumerate(HEAD_SIZES)]
VARIANTS += [Variant((size, size), "bfloat16", False, False) for size in (128, 256)]
VARIANTS += [
    Variant((576, 512), "bfloat16", False, False),
    Variant((264, 320), "float16", True, True),
]
FLOAT32_VARIANTS = [
    variant._replace(dtype="float32") for variant in VARIANTS[1::4] + VARIANTS[-2:-1]
]
FLOAT64_VARIANTS = []
if CAN_JUDGE_FLOAT64:
    FLOAT64_VARIANTS = [variant._replace(dtype="float64") for variant in VARIANTS[1:5:3]]

TILE_SIZES = [16, 64, 80, 96, 128, 176, 192]


def seed_of(variant):
    """Depends on the variant alone, so that every back end draws alike."""
    return zlib.crc32(str(variant).encode())


def lengths(first_tile):
    # Hypothesis starts with the first choice of everything, so that one is made a demanding case.
    first = first_tile % len(TILE_SIZES)
    near_edges = st.builds(
        lambda tile, count, excess: tile * count + excess,
        st.sampled_from(TILE_SIZES[first:] + TILE_SIZES[:first]),
        st.sampled_from([2, 1, 3]),
        st.sampled_from([1, 0, -1]),
    )
    return st.one_of(near_edges, near_edges.map(lambda n: n + 37), st.integers(0, 48))


@st.composite
def scales(draw, variant):
    usual = variant.sizes[0] ** -0.5
    if not variant.any_scale:
        return draw(st.sampled_from([None, 0.3 * usual, 3 * usual]))
    scale = usual * draw(st.sampled_from([-1.3, 0.7, 2.0, -0.4, 1.0, 0.0]))
    traced = scale > 0 or draw(st.sampled_from([True, False]))
    return np.asarray(scale, residual_dtype(np.dtype(variant.dtype))) if traced else scale


def query_offsets(batch, query_length, key_length):
    offsets = st.integers(-query_length - 1, key_length + 1)
    per_example = st.lists(offsets, min_size=batch, max_size=batch)
    return st.one_of(
        st.sampled_from(["end", 0]), offsets, per_example.map(lambda x: np.array(x, np.int32))
    )


@st.composite
def cases(draw, variant):
    """Arguments for `random_problem`, which Hypothesis prints when a case fails."""
    batch, key_heads = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([2, 1, 3]))
    group = draw(st.sampled_from([2, 1, 3, 1, 4]))
    query_length, key_length = (draw(lengths(seed_of(variant) >> n)) for n in (0, 8))
    return {
        "batch": batch,
        "query_length": query_length,
        "key_length": key_length,
        "heads": key_heads * group,
        "key_heads": key_heads,
        "scale": draw(scales(variant)),
        "is_causal": draw(st.sampled_from([True, False])),
        "query_offset": draw(query_offsets(batch, query_length, key_length)),
        "layout": draw(st.sampled_from(["BTNH", "BNTH"])),
        "with_residual": draw(st.sampled_from([True, False])),
    }


def problem_for(variant, **case):
    return random_problem(
        head_size=variant.sizes[0],
        value_size=variant.sizes[1],
        dtype=np.dtype(variant.dtype),
        reproducible=variant.reproducible,
        **case,
    )


def seeded(variant, examples):
    # There is no shrinking, since each step of it would compile a new shape.
    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=True,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=[
            hypothesis.HealthCheck.too_slow,
            hypothesis.HealthCheck.filter_too_much,
        ],
    )
    return lambda check: hypothesis.seed(seed_of(variant))(settings(check))


def sweep(variant, **options):
    @seeded(variant, 5)
    @hypothesis.given(cases(variant))
    def check(case):
        assert_accurate(problem_for(variant, **case, **options))

    check()


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_16_bit_variants(backend, variant):
    sweep(variant)


OFFSETS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(KINDS),
        "keys": st.sampled_from([8, 2, 30]),
        "values": st.sampled_from([4, 0, 10]),
    }
)


@pytest.mark.parametrize("variant", [v for v in VARIANTS if v.sizes[0] >= 16], ids=str)
def test_dq_with_offsets_in_keys_and_values(backend, variant):
    @seeded(variant, 2)
    @hypothesis.given(cases(variant), OFFSETS)
    def check(case, offsets):
        # Two errors compare only over many scores.
        hypothesis.assume(min(case["query_length"], case["key_length"]) >= 32)
        problem = with_offsets(problem_for(variant, **case | {"query_offset": "end"}), **offsets)
        assert_true_dq(problem, assert_accurate(problem)["dq"])

    check()


@pytest.mark.parametrize("variant", FLOAT32_VARIANTS, ids=str)
def test_float32_variants_at_the_highest_precision(backend, variant):
    sweep(variant, precision="highest")


@pytest.mark.gpu
@pytest.mark.parametrize("variant", FLOAT32_VARIANTS, ids=str)
def test_float32_variants_at_the_default_precision(variant):
    sweep(variant)


@pytest.mark.parametrize("variant", FLOAT64_VARIANTS, ids=str)
def test_float64_variants(on_cpu, variant):
    sweep(variant)


@pytest.mark.parametrize(
    "variant",
    [v for v in VARIANTS if v.sizes in [(64, 64), (128, 128), (256, 256), (192, 128)]],
    ids=str,
)
def test_more_tiles_than_a_gpu_has_multiprocessors(backend, variant):
    """Each block of a persistent kernel takes several tiles here, some of them with no keys."""
    batch, heads = 7, 20 if backend == "gpu" else 4
    usual = variant.sizes[0] ** -0.5
    problem = problem_for(
        variant,
        batch=batch,
        query_length=200,
        key_length=200,
        heads=heads,
        key_heads=heads // 2 if variant.any_scale else heads,
        is_causal=True,
        scale=np.asarray(usual, np.float32) if variant.any_scale else None,
        query_offset=np.linspace(-200, 120, batch).astype(np.int32),
    )
    assert_accurate(problem)


@pytest.mark.gpu
@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("query_length", "key_length", "head_size"),
    [(2500, 77, 64), (1900, 112, 40), (2100, 300, 128), (197, 197, 64), (290, 700, 72)],
)
def test_few_keys_and_short_queries(query_length, key_length, head_size, reproducible):
    """A GPU divides the first three among blocks by queries, and fits its tiles to the others."""
    problem = random_problem(
        3,
        query_length,
        2,
        head_size,
        key_length=key_length,
        key_value_seq_lengths=np.array([key_length, 0, key_length // 2], np.int32),
        query_seq_lengths=np.array([query_length, 5, query_length // 3], np.int32),
        with_residual=not reproducible,
        reproducible=reproducible,
    )
    assert_accurate(problem)
