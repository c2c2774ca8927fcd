"""`low_precision=True` errs as FP8 does on plain data, whatever offsets and outliers there are."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from accuracy import assert_same_bits, options_of
from caches import run_traced
from compiling import quick_jit
from kernel_choice import lowered_marks
from reference import exact_attention, random_array, random_problem

import jaxflash

MOST_ERROR = 0.065


def run(problem, return_residual=False, **options):
    """Without a residual, Hopper takes a kernel of its own."""
    arrays = {name: getattr(problem, name) for name in ("query", "key", "value")}
    if problem.layout == "BNTH":
        arrays = {name: x.swapaxes(1, 2) for name, x in arrays.items()}
    options |= dict(low_precision=True, return_residual=return_residual)
    arguments = arrays | options_of(problem) | options
    results = run_traced(jaxflash.dot_product_attention, arguments)
    return jax.tree.map(lambda x: x.swapaxes(1, 2) if problem.layout == "BNTH" else x, results)


@pytest.fixture(params=[False, True], ids=["alone", "with_residual"])
def results(request):
    """Gives a problem's output, and perhaps its residual, by each of Hopper's two kernels."""
    return lambda problem: jax.tree.leaves(run(problem, return_residual=request.param))


def exact_output(problem):
    return exact_attention(problem, with_gradients=False)["output"].value


def error(out, exact, mean=0):
    return np.linalg.norm(out.astype(np.float64) - exact) / np.linalg.norm(exact - mean)


def with_offsets(problem, query=4, key=30, value=0):
    def moved(x, offset):
        return (x + offset * (np.arange(x.shape[-1]) < 4)).astype(x.dtype)

    offsets = dict(query=query, key=key, value=value)
    return replace(problem, **{x: moved(getattr(problem, x), y) for x, y in offsets.items()})


def with_outliers(problem):
    rng = np.random.default_rng(1)

    def spiked(x):
        return (x + rng.normal(0, 10, x.shape) * (rng.random(x.shape) < 1e-3)).astype(x.dtype)

    return replace(problem, **{x: spiked(getattr(problem, x)) for x in ("query", "key", "value")})


@pytest.mark.parametrize("change", [lambda x: x, with_outliers, with_offsets])
def test_the_error_on_what_models_give(backend, change):
    problem = change(random_problem(1, 256, 2, 128, key_length=2048))
    exact = exact_output(problem)
    assert 0.01 < error(run(problem), exact) < MOST_ERROR
    assert 0.01 < error(run(problem, return_residual=True)[0], exact) < MOST_ERROR
    if change in (with_outliers, with_offsets):
        rounded = map(jaxflash.quantize, (problem.query, problem.key, problem.value))
        assert error(np.asarray(jaxflash.dot_product_attention(*rounded)), exact) > MOST_ERROR


@pytest.mark.parametrize("options", [{}, dict(key_value_seq_lengths=np.int32([16000]))])
def test_values_that_take_few_numbers_leave_no_bias(backend, results, options):
    """As those of `jax.random.normal` in bfloat16 do. Their rounding errors do not average out."""
    problem = random_problem(1, 16, 1, 64, key_length=16384, **options)
    problem = replace(problem, value=(np.round(problem.value * 4) / 4).astype(problem.value.dtype))
    assert error(results(problem)[0], exact_output(problem)) < MOST_ERROR


def test_an_offset_of_the_values_costs_nothing(backend, results):
    problem = with_offsets(random_problem(1, 64, 2, 64, key_length=512, dtype="float32"), value=200)
    mean = problem.value.mean(1, keepdims=True)
    assert error(results(problem)[0], exact_output(problem), mean) < 0.09


def test_examples_heads_and_channels_of_any_size_are_as_accurate(backend, results):
    problem = random_problem(2, 64, 2, 64, key_length=256)
    sizes = np.float32([[1e-6, 1e3], [1, 1e6]]).reshape(2, 1, 2, 1)
    widths = sizes * np.geomspace(1e-4, 1e4, 64, dtype=np.float32)
    arrays = dict(
        query=problem.query * sizes, key=problem.key / sizes, value=problem.value * widths
    )
    problem = replace(problem, **{name: x.astype(jnp.bfloat16) for name, x in arrays.items()})
    exact = exact_output(problem)
    assert error(results(problem)[0] / widths, exact / widths) < MOST_ERROR


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        (dict(is_causal=True, segment_ids=np.zeros((1, 600), "i4")), "forward_low_precision"),
        (dict(return_residual=True), "forward_fp8"),
        (dict(sinks=np.zeros(2)), "forward_fp8"),
        (dict(alibi_slopes=np.ones(2)), "forward_fp8"),
    ],
)
def test_hopper_keeps_exact_exponentials_for_residuals_and_biases(options, kernel):
    def attend(x):
        return jaxflash.dot_product_attention(x, x, x, low_precision=True, **options)

    marks = lowered_marks(attend, jnp.zeros((1, 600, 2, 128), jnp.bfloat16))
    assert kernel in marks
    assert "kOnlyNormalises=False" in marks  # or empty rows would get the values' mean


@pytest.mark.parametrize(
    ("length", "head_size", "options"),
    [
        (1000, 128, dict(is_causal=True, key_heads=1)),
        (3, 64, dict(key_length=5000, key_heads=1)),
        (700, 40, dict(segment_ids=np.arange(700)[None] // 333, dtype="float16")),
        (300, 192, dict(value_size=128, mask=np.tri(300, k=9, dtype=bool))),
    ],
)
def test_masks_grouped_heads_and_split_keys(backend, length, head_size, options):
    problem = random_problem(1, length, 4, head_size, **options)
    exact = exact_output(problem)
    assert error(run(problem), exact) < MOST_ERROR
    assert error(run(problem, num_splits=3), exact) < MOST_ERROR


@pytest.mark.parametrize("scale", [-0.1, 0.0, 1e-20])
def test_the_scale_may_have_any_sign(backend, scale):
    problem = with_offsets(random_problem(1, 200, 2, 96, scale=np.float32(scale)), 0, 0, 1)
    assert error(run(problem), exact_output(problem)) < MOST_ERROR


@pytest.mark.parametrize("scale", [0.3, 30.0, 1e5, 1e20])
def test_a_query_finds_its_own_key_however_large_the_scores(backend, scale):
    problem = random_problem(1, 300, 2, 128, scale=scale)
    problem = replace(problem, query=problem.key)
    assert error(run(problem), problem.value.astype(np.float64)) < 0.03


def test_rows_whose_scores_are_all_far_below_zero(backend):
    """The keys that they see lie on one side of the mean."""
    problem = random_problem(1, 256, 2, 64, key_length=512, is_causal=True)
    problem.query[..., 0] = 16
    problem.key[:, 256:, :, 0] += 64
    assert error(run(problem), exact_output(problem)) < 0.3


@pytest.mark.parametrize("place", [0, 8191])
def test_many_small_weights_count_beside_a_large_one(backend, place):
    """Each is too small for FP8 beside it, but together they have a twentieth of the weight."""
    problem = random_problem(1, 16, 1, 64, key_length=8192)
    problem.query[:], problem.key[:], problem.value[:] = 1, 0, 1
    problem.key[:, place], problem.value[:, place] = 1.5, 0
    exact = exact_output(problem)
    assert error(run(problem, num_splits=1), exact) < 0.25


OPTIONS = {
    "sinks": dict(sinks=np.float32([0, 3, -np.inf, 20]), dtype="float16", layout="BNTH"),
    "masks": dict(is_causal=True, query_offset=-3, local_window_size=(50, 0), key_heads=2),
    "scores": dict(
        bias=random_array(70, 150),
        alibi_slopes=np.float32([0.1, 0.01, 0, 0.001]),
        scale=np.array(-0.1, np.float32),
        implementation="xla",
    ),
}


@pytest.mark.parametrize("options", OPTIONS)
def test_the_residual_and_empty_rows_stay_right(backend, options):
    lengths = dict(
        query_seq_lengths=np.int32([70, 9, 5]), key_value_seq_lengths=np.int32([150, 80, 0])
    )
    problem = random_problem(3, 70, 4, 72, key_length=150, **lengths, **OPTIONS[options])
    problem = with_offsets(problem, query=0, value=1)
    exact = exact_attention(problem)
    for x, within in zip((problem.query, problem.key), problem.within_lengths(), strict=True):
        x[~within] = 6e4
    problem.value[~problem.within_lengths()[1]] = np.nan
    with_residual, residual = run(problem, return_residual=True)
    for out in with_residual, run(problem):
        assert out.dtype == problem.query.dtype
        assert error(out, exact["output"].value) < MOST_ERROR
        assert (out[exact["output"].magnitude == 0] == 0).all()
    np.testing.assert_allclose(residual, exact["residual"].value, rtol=0, atol=0.2)


def test_padding_that_a_mask_marks_has_no_effect(backend, results):
    ids = np.where(np.arange(96) % 48 < 40, np.arange(96) // 48, -1)[None]
    problem = random_problem(1, 96, 2, 32, segment_ids=ids)
    clean = results(problem)
    for x in problem.query, problem.key, problem.value:
        x[ids < 0] = 1e30
    assert_same_bits(results(problem), clean)


def test_nor_has_padding_in_a_mask_array_of_all_scores(backend, results):
    is_token = np.arange(48) % 20 < np.array([[15], [9]])
    problem = random_problem(
        2, 48, 2, 32, mask=is_token[:, None, None] & is_token[:, None, :, None]
    )
    clean = results(problem)
    assert error(clean[0], exact_output(problem)) < MOST_ERROR
    for x in problem.query, problem.key, problem.value:
        x[~is_token] = 1e30
    assert_same_bits(results(problem), clean)


@pytest.mark.parametrize(("query", "key", "offset"), [(100, 0, 0), (100, 0, 16), (0, 100, 0)])
def test_a_large_channel_that_changes_no_weight_costs_nothing(backend, results, query, key, offset):
    problem = random_problem(1, 64, 2, 64)
    problem.query[..., 3] *= query
    problem.key[..., 3] = problem.key[..., 3] * key + offset
    assert error(results(problem)[0], exact_output(problem)) < MOST_ERROR


def test_the_largest_values_stay_finite(backend, results):
    problem = random_problem(1, 64, 2, 64, is_causal=True, dtype="float16")
    problem.value[:] = np.sign(problem.value) * 65000
    assert error(results(problem)[0], exact_output(problem)) < MOST_ERROR


def test_sinks_have_no_derivatives_either():
    x = random_array(4, 2, 8).astype("f4")
    with pytest.raises(TypeError, match="`low_precision` is True, and such a call has no deriv"):
        jax.grad(
            lambda s: jaxflash.dot_product_attention(x, x, x, sinks=s, low_precision=True).sum()
        )(jnp.ones(2))


def test_an_infinity_shows_and_stays_in_its_head(backend, results):
    problem = random_problem(1, 16, 2, 32)
    problem.value[0, 3, 1, 0] = np.inf
    is_finite = np.isfinite(results(problem)[0].astype(np.float32))
    assert is_finite[..., 0, :].all() and not is_finite[..., 1, 0].any()


@pytest.mark.parametrize(("name", "spoiled"), [("query", np.s_[3]), ("key", np.s_[:])])
def test_an_infinity_is_not_rounded_to_the_largest_number(backend, results, name, spoiled):
    problem = random_problem(1, 1024, 2, 128)
    getattr(problem, name)[0, 3, 1, 0] = np.inf
    expected = np.zeros((1024, 2), bool)
    expected[spoiled, 1] = True
    np.testing.assert_array_equal(
        np.isnan(results(problem)[0][0].astype(np.float32)).any(-1), expected
    )


def test_a_query_head_near_the_least_normal_number_stays_finite(backend, results):
    problem = random_problem(1, 64, 2, 64, key_heads=1)
    problem.query[:, :, 0] /= 1024
    problem.query[:, :, 1] = 1e-37 * (np.arange(64) == 0)
    problem.key[...] *= 1024
    assert error(results(problem)[0], exact_output(problem)) < MOST_ERROR


def test_shared_keys_more_batch_axes_and_no_keys(on_cpu):
    query, key = random_array(2, 3, 20, 4, 16).astype("f4"), random_array(40, 2, 16).astype("f4")
    attend = quick_jit(jaxflash.dot_product_attention, static_argnames="low_precision")
    options = dict(key_value_seq_lengths=np.int32([40, 7, 20]))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        rough = attend(query, key, key, **options, low_precision=True)
    assert error(np.asarray(rough), np.asarray(attend(query, key, key, **options))) < 0.06
    assert (attend(query, key[:0], key[:0], low_precision=True) == 0).all()
    assert attend(query[:, :, :0], key, key, low_precision=True).shape == (2, 3, 0, 4, 16)


def test_a_fused_projection_is_rounded_as_its_parts_are(on_cpu):
    qkv, options = random_array(2, 20, 4, 16).astype("f4"), dict(low_precision=True)
    fused = quick_jit(lambda x: jaxflash.qkv_attention(x, num_kv_heads=1, **options))(qkv)
    apart = quick_jit(lambda x: jaxflash.dot_product_attention(*jnp.split(x, [2, 3], 2), **options))
    np.testing.assert_allclose(fused, apart(qkv), atol=1e-5)


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_batch_and_heads_shard(on_cpu, kind):
    problem = random_problem(2, 32, 4, 16, key_heads=2, dtype="float32")
    arrays = problem.query, problem.key, problem.value
    options = dict(low_precision=True, sinks=np.ones(4), mask=np.tri(32, k=-2, dtype=bool))
    attend = quick_jit(lambda *x: jaxflash.dot_product_attention(*x, **options))
    with jax.set_mesh(meshes.make_mesh(kind)):
        sharded = jax.device_put(arrays, meshes.ROWS)
        compiled = attend.lower(*sharded).compile()
    assert not re.search(f"{meshes.GATHERS}|all-reduce", compiled.as_text())
    np.testing.assert_allclose(compiled(*sharded), attend(*arrays), atol=1e-5)
