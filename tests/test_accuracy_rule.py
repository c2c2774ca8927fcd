"""The rule must reject the faults that kernels really have, and the reference must be right."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import run_baseline, run_plain_attention, violations
from reference import exact_attention, random_problem, replay_plain_attention

RESULTS = {"output", "residual", "dq", "dk", "dv"}
each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])


def causal_problem(dtype=jnp.bfloat16, **options):
    return random_problem(2, 200, 4, 64, key_heads=2, dtype=dtype, is_causal=True, **options)


@each_dtype
def test_correctly_rounded_results_pass(dtype):
    problem = causal_problem(dtype)
    exact = exact_attention(problem)
    rounded = {name: exact[name].value.astype(x.dtype) for name, x in run_baseline(problem).items()}
    assert not violations(problem, rounded)


@each_dtype
@pytest.mark.parametrize("shift", [-1, 1])
def test_a_mask_that_is_off_by_one_fails(dtype, shift):
    problem = causal_problem(dtype, key_length=400, query_offset=200)
    shifted = run_baseline(replace(problem, query_offset=200 + shift))
    assert violations(problem, shifted).keys() >= RESULTS


@each_dtype
def test_one_dropped_key_in_1024_fails(dtype):
    problem = random_problem(1, 256, 2, 64, key_length=1024, dtype=dtype)
    visible = problem.visible()
    visible[..., -1] = False
    assert violations(problem, run_plain_attention(problem, visible)).keys() >= RESULTS


@pytest.mark.parametrize("name", [*sorted(RESULTS), "dscale"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_one_element_that_is_not_finite_fails(name, poison):
    problem = causal_problem()
    result = run_baseline(problem)[name].copy()
    result.flat[-1] = poison
    assert violations(problem, {name: result}).keys() == {name}


@pytest.mark.parametrize(
    ("name", "nearly"), [("output", 1e-30), ("dq", 1e-30), ("residual", -3e38)]
)
def test_a_query_without_keys_must_be_exact(name, nearly):
    problem = causal_problem(query_offset=-1)
    result = run_baseline(problem)[name].copy()
    assert not violations(problem, {name: result})
    result[0, 0] = nearly
    assert violations(problem, {name: result}).keys() == {name}


def test_a_residual_rounded_to_the_inputs_dtype_fails():
    problem = causal_problem()
    rounded = run_baseline(problem)["residual"].astype(jnp.bfloat16)
    assert violations(problem, {"residual": rounded})
    assert violations(problem, {"residual": rounded.astype(np.float32)})


def test_ignoring_the_residuals_cotangent_fails():
    problem = causal_problem()
    ignoring = run_baseline(replace(problem, d_residual=None))
    assert violations(problem, ignoring).keys() == {"dq", "dk", "dscale"}


@each_dtype
def test_a_scale_gradient_that_is_two_percent_too_large_fails(dtype):
    problem = causal_problem(dtype)
    problem.d_residual[:] = 1  # so that the rows add up instead of cancelling
    assert violations(problem, {"dscale": run_baseline(problem)["dscale"] * np.float32(1.02)})


def test_the_reference_agrees_with_automatic_differentiation():
    problem = random_problem(
        *(3, 9, 4, 5),
        key_length=7,
        key_heads=2,
        value_size=3,
        dtype=np.float64,
        scale=-0.7,
        is_causal=True,
        query_offset=np.array([-4, 0, 3]),
    )
    exact = exact_attention(problem)
    for name, result in run_plain_attention(problem).items():
        np.testing.assert_allclose(exact[name].value, result, rtol=0, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_numpy_replay_rounds_as_jax_numpy_does(dtype):
    problem = causal_problem(dtype, value_size=40, query_offset=np.array([-5, 30]))
    exact, plain = exact_attention(problem), run_plain_attention(problem)
    replayed = replay_plain_attention(problem)
    for name in ("output", "dq", "dk", "dv"):
        assert (replayed[name] == plain[name]).mean() > 0.98, name
        errors = [abs(x[name].astype(np.float64) - exact[name].value) for x in (replayed, plain)]
        assert errors[0].mean() == pytest.approx(errors[1].mean(), rel=0.01), name
    np.testing.assert_allclose(replayed["residual"], plain["residual"], rtol=0, atol=2e-6)
    assert abs(replayed["dscale"] - plain["dscale"]) < 1e-5 * exact["dscale"].magnitude
