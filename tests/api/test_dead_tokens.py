"""What no query sees, and what sees no key, has no effect on any result, even if it is NaN."""

import dataclasses

import mask_recipes
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, run_jaxflash
from caches import paginate, run_paged, run_traced
from dead_tokens import spoiled
from reference import random_problem

import jaxflash

LENGTH = 300


def ids_with_padding():
    """In the middle, at both ends, over whole tiles, and scattered."""
    runs = [(20, 0), (10, -1), (18, 1), (200, -1), (52, 2)], [(70, -2), (190, 0), (40, -1)]
    rows = [np.concatenate([np.full(*run) for run in row]) for row in runs]
    return np.int32([*rows, np.random.default_rng(0).integers(-1, 2, LENGTH)])


PADDED = {
    "plain": {},
    "wide": dict(head_size=256),
    "reproducible": dict(head_size=128, reproducible=True, is_causal=True),
    "float32": dict(dtype=np.float32),
    "scores": dict(
        logits_soft_cap=5.0,
        scale=np.float32(0.2),
        sinks=np.float32([1, -1]),
        alibi_slopes=np.float32([0.1, 0.02]),
        bias=np.zeros((LENGTH, LENGTH), np.float32),
    ),
    "xla": dict(implementation="xla", logits_soft_cap=5.0, sinks=np.float32([1, -1])),
}


@pytest.mark.parametrize("name", PADDED)
def test_segment_padding(backend, name):
    options = dict(head_size=64, key_heads=1, segment_ids=ids_with_padding()) | PADDED[name]
    problem = random_problem(3, LENGTH, 2, **options)
    assert_accurate(problem, run_jaxflash(spoiled(problem)))


@pytest.mark.parametrize("shape", [(3, 1, 1, LENGTH), (3, 1, LENGTH, 1)], ids=["keys", "queries"])
def test_a_padding_mask(backend, shape):
    places = np.arange(LENGTH)
    mask = (places >= np.c_[[0, 70, 140]]) & (places < np.c_[[190, LENGTH, 150]])
    problem = random_problem(3, LENGTH, 2, 64, mask=mask.reshape(shape))
    assert_accurate(problem, run_jaxflash(spoiled(problem)))


@pytest.mark.parametrize("filling", [np.nan, np.inf, 1e4])
@pytest.mark.parametrize("length", [LENGTH, 512])
def test_the_bias_of_padding_changes_no_bit(backend, length, filling):
    lengths = np.int32([length - 5, 70, 128])
    is_token = np.arange(length) < lengths[:, None]
    bias = random_problem(3, 2, length, length).query
    options = dict(query_seq_lengths=lengths, key_value_seq_lengths=lengths, reproducible=True)
    problem = random_problem(3, length, 2, 32, bias=bias, sinks=np.float32([1, -1]), **options)
    clean = assert_accurate(problem)
    counts = is_token[:, None, :, None] & is_token[:, None, None]
    bias = np.where(counts, bias, filling).astype(bias.dtype)
    assert_same_bits(run_jaxflash(dataclasses.replace(spoiled(problem), bias=bias)), clean)


def test_a_negated_padding_mask(backend):
    is_padding = (np.arange(LENGTH) >= np.c_[[190, LENGTH, 150]])[:, None, None]
    mask = ~(mask_recipes.window(-1, None) | mask_recipes.array(is_padding))
    problem = random_problem(3, LENGTH, 2, 64, mask=mask)
    assert_accurate(problem, run_jaxflash(spoiled(problem)))


BY_POSITION = {
    "window": dict(local_window_size=(299, 0)),
    "chunks": dict(mask=mask_recipes.chunks(300), is_causal=True),
    "streaming": dict(mask=mask_recipes.window(299, 0) | mask_recipes.prefix(4)),
    "left padding": dict(mask=~mask_recipes.prefix(np.int32([333, 0]))),
}


def cached_problem(queries, **options):
    lengths = dict(key_length=1024, key_value_seq_lengths=np.int32([1024, 700]))
    return random_problem(2, queries, 4, 64, key_heads=2, **lengths, **options)


@pytest.mark.parametrize("spare_rows", [None, (3, 2)], ids=["padded", "packed"])
@pytest.mark.parametrize("name", BY_POSITION)
def test_keys_that_the_queries_have_left(backend, name, spare_rows):
    problem = cached_problem(150, query_offset="end", spare_rows=spare_rows, **BY_POSITION[name])
    assert_accurate(problem, run_jaxflash(spoiled(problem)))


def test_keys_that_no_query_has_reached(backend):
    problem = random_problem(
        2, 50, 2, 64, key_length=LENGTH, is_causal=True, query_offset=np.int32([0, 100])
    )
    assert_accurate(problem, run_jaxflash(spoiled(problem)))


@pytest.mark.parametrize(
    ("name", "page_size", "queries"),
    [
        ("window", 16, 1),
        ("window", 16, 16),
        ("window", 1, 1),
        ("window", 256, 150),
        ("chunks", 16, 1),
        ("streaming", 16, 16),
        ("left padding", 16, 1),
    ],
)
def test_cache_that_the_queries_have_left(backend, name, page_size, queries):
    problem = cached_problem(queries, query_offset="end", **BY_POSITION[name])
    assert_accurate(problem, run_paged(spoiled(problem), page_size, is_ragged=queries == 16))


@pytest.mark.parametrize("is_latent", [False, True])
def test_an_fp8_cache_that_a_window_has_left(backend, is_latent):
    def run(problem):
        arrays = paginate(problem, 16)
        for name in ("key_pages", "value_pages"):
            arrays[name] = arrays[name].astype("float8_e4m3fn")
        latent = dict(value_pages=None, value_dim=48) if is_latent else {}
        return run_traced(jaxflash.paged_attention, arrays | latent | BY_POSITION["window"])

    problem = cached_problem(1, query_offset="end", **BY_POSITION["window"])
    clean = run(problem).astype(np.float32)
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(run(spoiled(problem)).astype(np.float32), clean)
