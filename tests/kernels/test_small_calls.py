"""Long rows in a call so small that Hopper's forward takes no hopeful steps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import offsets
import pytest
from accuracy import assert_accurate
from kernel_choice import lowered_marks
from reference import random_array, random_problem

import jaxflash


@pytest.fixture
def steps_of_large_calls():
    """Leaves the plan as it is."""


@pytest.mark.parametrize(("batch", "hopes"), [(1, False), (8, True)])
def test_only_a_call_with_many_steps_hopes(batch, hopes):
    x = jax.ShapeDtypeStruct((batch, 1024, 32, 128), jnp.bfloat16)
    attend = partial(jaxflash.dot_product_attention, is_causal=True)
    assert f"kHopes={hopes}" in lowered_marks(attend, x, x, x)


def test_a_reproducible_call_hopes_whatever_its_batch():
    x = jax.ShapeDtypeStruct((1, 1024, 32, 128), jnp.bfloat16)
    attend = partial(jaxflash.dot_product_attention, is_causal=True, reproducible=True)
    assert "kHopes=True" in lowered_marks(attend, x, x, x)


def test_so_does_one_with_pages():
    query, pages = jnp.ones((1, 256, 4, 128), "bfloat16"), jnp.ones((64, 16, 1, 128), "bfloat16")
    attend = partial(jaxflash.paged_attention, reproducible=True)
    assert "kHopes=True" in lowered_marks(attend, query, pages, pages, np.arange(64)[None], 1024)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 80, 128, 160])
@pytest.mark.parametrize(
    "options",
    [
        dict(is_causal=True, query_offset="end"),
        dict(key_length=4500, dtype=np.float16, sinks=random_array(2)),  # whose sums settle
        dict(logits_soft_cap=20.0, key_value_seq_lengths=np.int32([1000])),
    ],
    ids=lambda x: next(iter(x)),
)
def test_they_are_accurate(dim, options):
    options = dict(key_length=1100, key_heads=1) | options
    assert_accurate(offsets.with_offsets(random_problem(1, 400, 2, dim, **options)))
