"""What a call means and promises, beyond accuracy."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, run_jaxflash
from reference import random_problem

import jaxflash


def operands_of(problem):
    return problem.query, problem.key, problem.value


@pytest.mark.parametrize("layout", ["BTNH", "BNTH"])
@pytest.mark.parametrize("query_offset", [3, np.array([3])], ids=["int", "array"])
def test_the_batch_axis_is_optional(backend, layout, query_offset):
    operands = operands_of(random_problem(1, 20, 6, 64))
    attend = functools.partial(
        jaxflash.dot_product_attention,
        is_causal=True,
        return_residual=True,
        query_offset=query_offset,
        layout=layout,
    )
    batched = jax.device_get(attend(*operands))
    assert_same_bits(attend(*(x[0] for x in operands)), tuple(x[0] for x in batched))


def test_the_output_is_the_same_however_it_is_asked_for(backend):
    problem = random_problem(2, 150, 2, 64, is_causal=True)
    expected = run_jaxflash(problem)["output"]
    attend = functools.partial(jaxflash.dot_product_attention, is_causal=True)
    operands = operands_of(problem)

    assert_same_bits(attend(*operands), expected)
    assert_same_bits(attend(*operands, scale=64**-0.5), expected)
    assert_same_bits(attend(*operands, return_residual=True)[0], expected)
    assert_same_bits(attend(*operands, reproducible=True), expected)
    assert_same_bits(run_jaxflash(replace(problem, layout="BNTH"))["output"], expected)
    with jax.disable_jit():
        assert_same_bits(attend(*operands), expected)


def test_the_offset_has_no_effect_without_a_causal_mask(backend):
    assert_accurate(random_problem(2, 40, 2, 64, query_offset=np.array([-100, 5])))


@pytest.mark.parametrize("scale", [2, np.float32(0.3), np.asarray(0.3, jnp.bfloat16)], ids=repr)
def test_a_scale_may_be_any_real_scalar(backend, scale):
    problem = random_problem(2, 40, 2, 64, scale=float(scale))
    output = jaxflash.dot_product_attention(*operands_of(problem), scale=scale)
    assert_accurate(problem, {"output": np.asarray(output)})


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "query_length", "heads", "key_length"),
    [(0, 5, 4, 7), (2, 0, 4, 7), (2, 5, 4, 0), (2, 0, 4, 0)],
)
def test_empty_axes(backend, batch, query_length, heads, key_length, is_causal):
    problem = random_problem(
        *(batch, query_length, heads, 64),
        key_length=key_length,
        key_heads=2,
        scale=np.asarray(0.1, np.float32),
        is_causal=is_causal,
    )
    results = assert_accurate(problem)
    assert (results.pop("residual") == -np.inf).all()
    assert all((x == 0).all() for x in results.values())


@pytest.mark.parametrize("key_heads", [8, 2])
def test_memory_is_linear_in_length(backend, key_heads):
    def scratch_in_query_sizes(length):
        query = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.bfloat16)
        key = jax.ShapeDtypeStruct((1, length, key_heads, 64), jnp.bfloat16)

        def step(query, key, value, d_output):
            attend = functools.partial(jaxflash.dot_product_attention, is_causal=True)
            output, pullback = jax.vjp(attend, query, key, value)
            return output, pullback(d_output)

        compiled = jax.jit(step).lower(query, key, key, query).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (2 * query.size)

    # Float32 dq, the remainder, float32 dk and dv where heads are grouped, and the rows' terms.
    allowed = 2 + 1 + (4 * key_heads / 8 if key_heads < 8 else 0) + 0.5
    # While they fit a GPU's L2, each head of a group has a dk and a dv of its own.
    apart = 4 - 4 * key_heads / 8 if backend == "gpu" else 0
    assert scratch_in_query_sizes(4096) <= allowed + apart
    assert scratch_in_query_sizes(131072) <= allowed
