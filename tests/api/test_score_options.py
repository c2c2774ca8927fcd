"""The soft cap, ALiBi and sinks, where their arithmetic is hardest."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import ARRAYS, assert_accurate, run_jaxflash
from random_options import alibi_slopes
from reference import random_array, random_problem


@pytest.mark.parametrize("cap", [5.0, 64.0, 1000.0])
@pytest.mark.parametrize("logits_in_caps", [1, 4, 100])
@pytest.mark.parametrize("with_residual", [False, True])
def test_a_saturating_cap(backend, cap, logits_in_caps, with_residual):
    """An error in tanh is multiplied by the cap, and 1 - tanh**2 cancels."""
    options = {"scale": cap * logits_in_caps / 8, "logits_soft_cap": cap, "is_causal": True}
    options["with_residual"] = with_residual
    assert_accurate(random_problem(2, 300, 2, 64, dtype=jnp.float16, **options))


@pytest.mark.parametrize("cap", [1e-30, 50.0, 1e4, 1e30])
def test_a_cap_far_from_the_logits(backend, cap):
    """Far below the cap, tanh must keep its relative precision."""
    options = {"logits_soft_cap": cap, "is_causal": True}
    assert_accurate(random_problem(2, 200, 2, 64, dtype=jnp.float16, **options))


def test_the_cap_leaves_the_bias_and_the_mask_alone(backend):
    options = {"bias": 5 * random_array(130, 130), "logits_soft_cap": 0.5, "is_causal": True}
    assert_accurate(random_problem(2, 130, 2, 64, **options))


@pytest.mark.parametrize("is_causal", [False, True])
def test_alibi_far_along_a_sequence(backend, is_causal):
    """Distances are small near the diagonal, where positions times slopes are not."""
    options = {"alibi_slopes": alibi_slopes(3), "is_causal": is_causal, "query_offset": "end"}
    assert_accurate(random_problem(1, 40, 3, 64, key_length=20000, key_heads=1, **options))


def test_alibi_with_queries_far_from_all_keys(backend):
    options = {"alibi_slopes": alibi_slopes(4), "query_offset": np.array([-3000, 5000])}
    assert_accurate(random_problem(2, 150, 4, 64, **options))


def test_slopes_and_sinks_keep_their_dtype(backend):
    slopes, sinks = alibi_slopes(4).astype(jnp.bfloat16), random_array(4, dtype=jnp.float16)
    results = assert_accurate(random_problem(2, 70, 4, 64, alibi_slopes=slopes, sinks=sinks))
    assert (results["dslopes"].dtype, results["dsinks"].dtype) == (jnp.bfloat16, jnp.float16)


def test_sinks_far_from_the_scores(backend):
    sinks = np.array([-np.inf, -3e38, -1e4, -30, 5, 30, 300, 1e4, 3e38], np.float32)
    problem = random_problem(1, 200, len(sinks), 64, sinks=sinks, is_causal=True, query_offset=-2)
    results = run_jaxflash(problem)
    # Head by head, or one would set the floor for all. In the last three, weights underflow.
    for head in range(6):
        alone = {name: getattr(problem, name)[:, :, [head]] for name in ARRAYS}
        own = {name: x[[head]] if x.ndim == 1 else x[:, :, [head]] for name, x in results.items()}
        assert_accurate(replace(problem, sinks=sinks[[head]], **alone), own)
    for name in ("output", "dq", "dk", "dv"):
        assert not results[name][:, :, 6:].any(), name
    np.testing.assert_allclose(results["residual"][0, :, 6:] / sinks[6:], 1, rtol=2e-7)
    expected = problem.d_residual[0, :, 6:].sum(0, np.float64)
    np.testing.assert_allclose(results["dsinks"][6:], expected, rtol=0, atol=1e-4)


def test_a_row_without_keys_has_its_sink_unless_it_is_past_its_length(backend):
    sinks = np.array([-1.5, 2], np.float32)
    lengths = {"query_seq_lengths": np.array([250, 100]), "key_value_seq_lengths": np.array([9, 0])}
    problem = random_problem(2, 400, 2, 64, sinks=sinks, is_causal=True, **lengths)
    residual = assert_accurate(replace(problem, query_offset=-200))["residual"]
    for example, blind, length in [(0, 200, 250), (1, 100, 100)]:
        np.testing.assert_allclose(residual[example, :blind] / sinks, 1, rtol=2e-7)
        assert (residual[example, length:] == -np.inf).all()
