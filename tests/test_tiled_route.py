"""`implementation="xla"`, against the accuracy rule."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import ARRAYS, assert_accurate, run_jaxflash
from option_draws import Shape, draw_problem, generator, problem_with_every_option, variants
from reference import Problem, random_array, random_problem

import jaxflash

pytestmark = pytest.mark.usefixtures("on_cpu")

attend = functools.partial(jaxflash.dot_product_attention, implementation="xla")


def tiled(problem):
    return replace(problem, implementation="xla")


def poisoned(problem, rows_of):
    """`rows_of(name)` picks the rows of that array that become NaN."""
    arrays = {name: x.copy() for name in ARRAYS if (x := getattr(problem, name)) is not None}
    for name, x in arrays.items():
        x[rows_of(name)] = np.nan
    return replace(problem, **arrays)


def test_every_option_and_pattern_with_nan_past_the_lengths():
    """Three blocks of queries, of which the last overhangs."""
    variant = variants("64x64-bfloat16-16_bit-all")[0]._replace(sizes=(24, 8), dtype="float32")
    shape = Shape(3, 4, 263, 150)
    problem = replace(
        draw_problem(generator(variant), variant, shape, banded=True, key_heads=2),
        query_seq_lengths=np.array([263, 131, 9], np.int32),
        key_value_seq_lengths=np.array([141, 150, 0], np.int32),
        sinks=random_array(4),
        layout="BNTH",
        dropout_broadcast=True,
    )
    used = problem.within_lengths()
    with_nan = poisoned(problem, lambda name: ~used[name in ("key", "value")])
    assert_accurate(problem, run_jaxflash(tiled(with_nan)))


def test_packed_sequences(backend):
    variant = variants("96x96-float16-positions")[0]._replace(sizes=(16, 16))
    problem = replace(
        draw_problem(generator(variant), variant, Shape(6, 2, 150, 140), banded=False, packed=True),
        query_seq_lengths=np.array([3, 150, 0, 70, 9, 5], np.int32),
        key_value_seq_lengths=np.array([9, 140, 4, 101, 2, 0], np.int32),
        query_offset="end",
        is_causal=True,
        sinks=random_array(2),
        dropout_broadcast=False,
        spare_rows=(5, 3),
    )
    with jax.default_matmul_precision("highest"):
        assert_accurate(tiled(problem))


def test_nan_stays_within_its_sequence():
    lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), np.array([3, 7, 5]))
    problem = random_problem(3, 7, 2, 8, spare_rows=(0, 0), **lengths)
    results = run_jaxflash(tiled(poisoned(problem, lambda name: np.s_[::2])))
    alone = {name: getattr(problem, name)[1:2] for name in ARRAYS}
    assert_accurate(Problem(**alone), {name: x[1:2] for name, x in results.items()})


def test_a_huge_finite_bias(backend):
    bias = np.zeros((16, 16), np.float32)
    bias[:, 12:] = bias[5] = np.finfo(np.float32).min
    bias[7] = -1e9
    assert_accurate(tiled(random_problem(1, 16, 2, 16, bias=bias, with_residual=False)))


def test_a_huge_score_with_an_inexact_scale():
    problem = random_problem(1, 1, 1, 64, scale=0.1)
    huge = np.full_like(problem.query, 133120)
    assert_accurate(tiled(replace(problem, query=huge, key=huge, value=huge)))


@pytest.mark.parametrize("sizes", [(0, 5, 7), (2, 0, 7)], ids=str)
def test_empty_axes(sizes):
    assert_accurate(tiled(problem_with_every_option(*sizes)))


@pytest.mark.parametrize(("platform", "dtype"), [("tpu", "bfloat16"), ("cuda", "float64")])
def test_it_lowers_where_the_kernels_do_not(platform, dtype):
    def loss(x):
        offsets, rng = jnp.array([0, 3, 9]), jax.random.key(0)
        packed = jaxflash.varlen_attention(x, x, x, offsets, offsets, implementation="xla")
        return attend(packed, x, x, dropout_rate=0.1, dropout_rng=rng).sum()

    with jax.enable_x64(dtype == "float64"):
        traced = jax.jit(jax.grad(loss)).trace(jax.ShapeDtypeStruct((9, 2, 8), dtype))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "dot_general" in text
    assert "custom_call @jaxflash" not in text
