"""Scores that jump, in the forward's steps that do not look for a larger maximum first."""

from functools import partial

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, make_step, options_of
from compiling import quick_jit
from kernel_choice import lowered_marks
from reference import random_array, random_problem

import jaxflash

QUERIES, KEYS = 576, 1100

# Each head's keys that stand out, and by how much. Keys are walked from the last.
JUMPS = [
    {500: 9, 370: 18, 240: 27},  # within the slack of either dtype's sums, and then beyond
    {500: 200},  # overflows the exponential
    {500: 2000, 130: 2001},  # to scores that count as large
    {0: 45},  # a sink among the first keys
    {40: 30},  # and one past them
    {640: 25, 512: 50, 384: 75, 128: 100},  # in one step after another
]


def jumping(dim, keys=KEYS, **options):
    """Only some warps of a group meet the jumps, and in one of those only a single row."""
    problem = random_problem(1, QUERIES, len(JUMPS), dim, key_length=keys, **options)
    rows = np.arange(QUERIES) % 64
    problem.query[..., 0] = np.where((rows // 16 == 1) | (rows == 61), 8, 0)[:, None]
    problem.key[..., 0] = 0
    for head, jumps in enumerate(JUMPS):
        for key, jump in jumps.items():
            problem.key[0, key, head, 0] = jump * np.sqrt(dim) / 8
    return problem


CAUSAL = dict(is_causal=True, query_offset="end")
DOCUMENTS = tuple(np.int32(np.arange(n)[None] < 30) for n in (QUERIES, KEYS))
CASES = {
    "three_groups": partial(jumping, 64, **CAUSAL),
    "three_stages": partial(jumping, 24, dtype=np.float16),
    "tiles_of_112": partial(jumping, 80, 1120),
    "early_weights": partial(jumping, 128, **CAUSAL),
    "early_weights_in_float16": partial(jumping, 128, dtype=np.float16),
    "tiles_of_160_channels": partial(jumping, 160),
    "window": partial(jumping, 128, local_window_size=(900, 0), query_offset="end"),
    "documents": partial(jumping, 128, segment_ids=DOCUMENTS),
    "documents_of_three_groups": partial(jumping, 64, segment_ids=DOCUMENTS),
    "lengths": partial(jumping, 128, query_seq_lengths=np.int32([340])),
    "cap": partial(jumping, 128, logits_soft_cap=1000.0),
    "slopes": partial(jumping, 128, alibi_slopes=np.full(len(JUMPS), 0.1, np.float32)),
    "bias": partial(jumping, 128, bias=random_array(QUERIES, KEYS)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_case_hopes(name):
    assert "kHopes=True" in lowered_marks(*make_step(CASES[name]()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_results_are_accurate_and_the_same_without_a_gradient(name):
    problem = CASES[name]()
    options = options_of(problem) | dict(return_residual=False)
    attend = quick_jit(partial(jaxflash.dot_product_attention, **options))
    output = jax.device_get(attend(problem.query, problem.key, problem.value))
    assert_same_bits(output, assert_accurate(problem)["output"])


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_jumps_before_and_after_the_sums_settle(dim):
    """And in the very step in which they do, 4,096 keys after the first tile."""
    problem = jumping(dim, 512 + 4096 + 128)
    problem.key[0, 3000, 3, 0] = 30 * np.sqrt(dim) / 8
    options = options_of(problem) | dict(num_splits=1)
    step, arguments = make_step(problem, options=options)
    assert_accurate(problem, jax.device_get(quick_jit(step)(arguments)))
