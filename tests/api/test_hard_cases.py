"""Inputs of the kinds on which other attention kernels have failed their users."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import ARRAYS, assert_accurate, make_step, run_jaxflash
from compiling import quick_jit
from reference import random_problem

import jaxflash

INT32 = np.iinfo(np.int32)


@pytest.mark.parametrize("length", [64, 192, 193])
@pytest.mark.parametrize("has_mask", [False, True], ids=["no_mask", "mask_of_all_true"])
def test_padding_of_a_tile_does_not_outweigh_very_negative_logits(backend, length, has_mask):
    """Logits are near -128, so a padded key's logit of 0 would overflow the exponential."""
    mask = np.ones((length, length), bool) if has_mask else None
    problem = random_problem(1, length, 1, 64, mask=mask)
    key = (0.1 * problem.key.astype(np.float32) - 4).astype(jnp.bfloat16)
    assert_accurate(replace(problem, query=np.full_like(problem.query, 4), key=key))


@pytest.mark.parametrize("length", [1, 256])
@pytest.mark.parametrize("scale", [None, 0.1], ids=["power_of_two_scale", "inexact_scale"])
def test_huge_equal_logits(backend, length, scale):
    """Logits are near 1e11, where one float32 rounding is thousands and log(sum) is lost."""
    problem = random_problem(1, length, 1, 64, scale=scale)
    huge = np.full_like(problem.query, 133120)
    results = assert_accurate(replace(problem, query=huge, key=huge, value=huge))
    np.testing.assert_array_equal(results["output"], huge)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("logit", [300, 1e4, -1e4])
def test_large_logits_that_differ_little(backend, dtype, logit):
    """One channel shifts every logit alike, which must leave the softmax as it was."""
    problem = random_problem(2, 200, 2, 64, dtype=np.dtype(dtype), is_causal=True)
    problem.query[..., 0] = np.sqrt(8 * abs(logit))
    problem.key[..., 0] = np.sqrt(8 * abs(logit)) * np.sign(logit)
    assert_accurate(problem)


@pytest.mark.parametrize("logit", [300, 1e4])
def test_large_logits_that_differ_widely(backend, logit):
    """The running maximum jumps by hundreds from tile to tile, and most weights underflow."""
    assert_accurate(random_problem(2, 400, 2, 64, scale=logit / 24, is_causal=True))


@pytest.mark.parametrize("slope", [-0.5, 0.02, 0.5])
def test_logits_that_rise_or_fall_along_the_keys(backend, slope):
    """Whichever way keys are walked, one direction moves the running maximum in every tile."""
    problem = random_problem(1, 130, 2, 64, key_length=1000)
    problem.query[..., 0] = 8
    problem.key[..., 0] = slope * np.arange(1000)[:, None]
    assert_accurate(problem)


@pytest.mark.parametrize("sink", [0.0, 256.5])
def test_logits_that_creep_up_in_small_and_large_rows_of_one_tile(backend, sink):
    """A running maximum may lag behind them, also as they cross to where scores count as large."""
    problem = random_problem(1, 64, 2, 64, key_length=640, sinks=np.full(2, sink, np.float32))
    problem.query[...] *= 0.1
    problem.query[..., 0], problem.key[..., 0] = 8, np.linspace(4, 0, 640)[:, None]
    problem.query[..., 1], problem.key[..., 1] = np.repeat([0, 254, 300, 249], 16)[:, None], 8
    assert_accurate(replace(problem, constant=("sinks",)))


@pytest.mark.parametrize(
    ("key_length", "query_offset", "expected"),
    [
        (5, "end", [2.5, 3]),
        (2, "end", [0, 0, 0, 1, 1.5]),
        (5, 0, [1, 1.5]),
        (2, 0, [1, 1.5, 1.5, 1.5, 1.5]),
    ],
)
def test_corner_at_which_the_diagonal_starts(backend, key_length, query_offset, expected):
    """With a zero query, each output is the mean of the visible values 1, 2, 3..."""
    problem = random_problem(
        1, len(expected), 1, 64, key_length=key_length, is_causal=True, query_offset=query_offset
    )
    problem.query[:] = 0
    problem.value[:] = np.arange(1, key_length + 1)[:, None, None]
    output = assert_accurate(problem)["output"][0, :, 0].astype(np.float32)
    np.testing.assert_array_equal(output, np.outer(expected, np.ones(64)))


@pytest.mark.parametrize(
    ("query_length", "key_length", "heads", "is_causal"),
    [
        *((n, n, 8, is_causal) for n in (1, 63, 65, 127, 129, 192) for is_causal in (False, True)),
        (512, 2048, 2, False),
        (4092, 4092, 1, True),
    ],
)
def test_lengths_that_are_no_multiple_of_a_tile(
    backend, query_length, key_length, heads, is_causal
):
    problem = random_problem(1, query_length, heads, 16, key_length=key_length, is_causal=is_causal)
    step, arguments = make_step(problem)
    first, second = jax.device_get([*map(quick_jit(step), [arguments] * 2)])
    assert_accurate(problem, first)
    np.testing.assert_array_equal(first["output"], second["output"])


@pytest.mark.parametrize(
    "offset",
    [
        pytest.param(np.array([INT32.min, INT32.min + 1, -131, -130, -129], np.int32), id="low"),
        pytest.param(np.array([INT32.max, INT32.max - 100, 2**30, 149, 148], np.int32), id="high"),
        pytest.param(np.array([2**32 - 1, 2**31, 0, 1, 5], np.uint32), id="unsigned"),
        pytest.param(np.array([-128, 127, 0, -1, 5], np.int8), id="narrow"),
        INT32.min,
        INT32.max,
        2**40,
        -(2**40),
    ],
)
def test_extreme_offsets(backend, offset):
    problem = random_problem(5, 130, 2, 64, key_length=150, is_causal=True, query_offset=offset)
    assert_accurate(problem)


@pytest.mark.parametrize("reproducible", [False, True])
def test_queries_without_keys_and_keys_without_queries(backend, reproducible):
    """Whole tiles have no work here, yet must be written, even over memory that held NaN."""
    problem = random_problem(
        3, 400, 4, 64, key_heads=2, is_causal=True, query_offset=np.array([-400, -270, -1])
    )
    problem = replace(problem, reproducible=reproducible)
    run_jaxflash(replace(problem, query=np.full_like(problem.query, np.nan), query_offset=0))
    results = assert_accurate(problem)

    blind, unseen = ~problem.visible().any((1, 3)), ~problem.visible().any((1, 2))
    assert (results["residual"][blind] == -np.inf).all()
    for name, rows in {"output": blind, "dq": blind, "dk": unseen, "dv": unseen}.items():
        assert (results[name][rows] == 0).all(), name


@pytest.mark.parametrize("layout", ["BTNH", "BNTH"])
def test_nan_stays_within_its_example_and_head(backend, layout):
    """A tile that overhangs its sequence lies next to another's data, and 0 * NaN is NaN."""
    clean = random_problem(3, 70, 3, 64, layout=layout)
    poisoned = {}
    for name in ARRAYS:
        poisoned[name] = np.full_like(getattr(clean, name), np.nan)
        poisoned[name][1, :, 1] = getattr(clean, name)[1, :, 1]
    results = run_jaxflash(replace(clean, **poisoned))

    def middle(arrays):
        return {name: x[1:2, :, 1:2] for name, x in arrays.items()}

    assert_accurate(replace(clean, **middle(poisoned)), middle(results))


def test_many_sequences_of_one_token(backend):
    """Scratch whose rows are padded to a tile of 128 would pass 2**31 elements at batch 8300."""
    batch = 8300 if backend == "gpu" else 300
    problem = random_problem(batch, 1, 16, 128, with_residual=False)
    problem.d_output[:] = 1
    results = run_jaxflash(problem)

    assert (results["output"].astype(np.float32) == problem.value.astype(np.float32)).all()
    assert (results["dv"].astype(np.float32) == 1).all()
    # The exact value is 0, and the terms that cancel are of the order of 1.
    for name in ("dq", "dk"):
        assert abs(results[name].astype(np.float32)).max() < jnp.finfo(jnp.bfloat16).eps, name


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads"), [(65537, 1, 1), (1, 65537, 65537), (1, 65537, 1)]
)
def test_more_examples_or_heads_than_a_grid_axis_holds(backend, batch, heads, key_heads):
    assert_accurate(random_problem(batch, 4, heads, 16, key_heads=key_heads))


def test_vmap_over_more_examples_than_a_grid_axis_holds(backend):
    problem = random_problem(257 * 256, 4, 1, 16, with_residual=False)

    @jax.jit
    def step(*arrays):
        *operands, d_output = (x.reshape(257, 256, *x.shape[1:]) for x in arrays)
        output, pullback = jax.vjp(jax.vmap(jaxflash.dot_product_attention), *operands)
        return jax.tree.map(
            functools.partial(jnp.reshape, shape=arrays[0].shape), (output, *pullback(d_output))
        )

    results = jax.device_get(step(problem.query, problem.key, problem.value, problem.d_output))
    assert_accurate(problem, dict(zip(("output", "dq", "dk", "dv"), results, strict=True)))
