"""The benchmarks' workloads: their names, their inputs and the count of their work."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_workloads import DECODE, PREFILL, TINY, WITH_FUNCTIONS, WITH_OPTIONS

from benchmarks import runners, suites
from benchmarks.extras import make_extras
from benchmarks.workloads import FP8, Workload


def test_work_counts_only_visible_pairs():
    assert TINY.visible_pairs() == 2 * int(jnp.tri(24).sum())
    cross = Workload("cross", 2, 10, 3, 16, key_length=7, key_heads=1, value_size=8)
    assert cross.flops("forward") == 2 * 3 * (2 * 10 * 7 * 16 + 2 * 10 * 7 * 8)
    assert cross.flops("training") == 3.5 * cross.flops("forward")


@pytest.mark.parametrize("name", ["window", "padded", "segment_ids", "mask"])
def test_work_follows_the_masks_that_runners_get(name):
    workload = WITH_OPTIONS[name]
    length = workload.query_length
    zeros = jnp.zeros((workload.batch, length, 1, 1))
    options = runners.jax_nn_options(workload, make_extras(workload))
    # With equal scores, the residual is the log of the number of keys seen.
    _, residual = jax.nn.dot_product_attention(zeros, zeros, zeros, return_residual=True, **options)
    is_token = np.arange(length) < workload.lengths()[:, None]
    assert workload.visible_pairs() == np.exp(residual[..., 0]).round()[is_token].sum()


def test_sparse_layouts_keep_a_tenth_of_the_work():
    for workload in suites.SUITES["sparse"]:
        assert workload.visible_pairs() == pytest.approx(0.1 * 16384**2, rel=1e-3)


@pytest.mark.parametrize("name", [name for name, w in WITH_FUNCTIONS.items() if w.mask_function])
def test_work_follows_the_mask_functions(name):
    workload = WITH_FUNCTIONS[name]
    mask = make_extras(workload).function_mask
    assert mask.classes is not None
    assert workload.visible_pairs() == mask.to_dense(144, batch=2).sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(score_function="soft_cap"), "score function must match"),
        (dict(mask_function="prefix_lm"), "mask function must match"),
        (dict(mask_function="causal", window=3), "plain self-attention"),
        (dict(mask_function="neighbourhood", is_causal=False), "square"),
    ],
)
def test_functions_that_would_be_miscounted_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(TINY, **changes)


def test_serving_work_counts_from_the_end_and_each_cached_byte_once():
    assert PREFILL.visible_pairs() == 2 * sum(range(17, 25))
    tokens = DECODE.lengths().sum()
    assert DECODE.visible_pairs() == tokens < 2 * 64
    assert DECODE.cache_bytes() == tokens * 2 * (64 + 64) * 4
    assert replace(DECODE, cache_dtype=FP8).cache_bytes() == tokens * 2 * (64 + 64)
    assert replace(DECODE, page_size=4, is_latent=True).cache_bytes() == tokens * 2 * 64 * 4


def test_shuffled_fp8_pages_hold_the_same_tokens():
    paged = replace(DECODE, page_size=4, cache_dtype=FP8)
    (query, *cache), _ = DECODE.make_inputs()
    (same_query, *pages), _ = paged.make_inputs()
    table = make_extras(paged).page_table
    assert (np.diff(table) < 0).any()
    np.testing.assert_array_equal(same_query, query, strict=True)
    for stored, tokens in zip(pages, cache, strict=True):
        assert (stored[table].reshape(tokens.shape) == tokens.astype(FP8)).all()


def test_no_two_workloads_have_one_name():
    names = [workload.name for suite in suites.SUITES.values() for workload in suite]
    assert len(names) == len(set(names))


def test_suites_and_workloads_are_selected_by_name():
    selected = suites.select(["gpt2-1k", "dense", "d64-full-1024"])
    assert list(selected.values()) == ["models"] + 18 * ["dense"]
