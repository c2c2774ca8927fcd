"""Few queries over many keys: a GPU packs heads into one tile, and splits the keys among blocks."""

import dataclasses
import functools

import jax
import mask_recipes
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, make_step, options_of
from caches import run_paged
from compiling import quick_jit
from reference import random_array, random_problem

import jaxflash
from jaxflash._backends.cuda import device

# The CPU kernels do neither, and other tests give them the same options.
pytestmark = pytest.mark.gpu


def decoding(queries, heads, key_heads, lengths=(2500, 0, 1, 700), head_size=64, **options):
    options = {"is_causal": True, "query_offset": "end"} | options
    return random_problem(
        len(lengths),
        queries,
        heads,
        head_size,
        key_length=max(lengths),
        key_heads=key_heads,
        key_value_seq_lengths=np.int32(lengths),
        **options,
    )


def with_splits(problem, num_splits):
    step, arguments = make_step(problem, options=options_of(problem) | {"num_splits": num_splits})
    return jax.device_get(quick_jit(step)(arguments))


@pytest.mark.parametrize(
    ("queries", "heads", "key_heads", "options"),
    [
        (1, 4, 4, {}),
        (1, 8, 2, {"head_size": 128, "layout": "BNTH"}),
        (5, 14, 2, {"dtype": "float16", "query_seq_lengths": np.int32([5, 1, 0, 3])}),
        (30, 6, 1, {"head_size": 256}),
        (2, 160, 1, {"head_size": 16, "lengths": (1100, 3)}),
        (3, 4, 2, {"dtype": "float32"}),
        (3, 4, 2, {"dtype": "float32", "precision": "highest"}),
        (2, 4, 2, {"reproducible": True, "head_size": 320, "lengths": (1100, 3)}),
    ],
    ids=str,
)
def test_groups_of_any_size(queries, heads, key_heads, options):
    assert_accurate(decoding(queries, heads, key_heads, **options))


@pytest.mark.parametrize("length", [0, 1, 300, 2049, 4200])
@pytest.mark.parametrize("options", [{}, {"local_window_size": (1500, 0)}], ids=str)
def test_one_sequence_in_equal_parts(length, options):
    problem = decoding(3, 32, 8, (4200,), sinks=np.linspace(-2, 6, 32, dtype="f"), **options)
    lengths = dict(key_value_seq_lengths=np.int32([length]), query_seq_lengths=np.int32([2]))
    problem = dataclasses.replace(problem, **lengths)
    assert_accurate(problem)
    assert_accurate(problem, run_paged(problem, 16))


def test_equal_parts_that_outnumber_the_multiprocessors(fresh_traces, monkeypatch):
    card = device.card
    monkeypatch.setattr(device, "card", lambda: card()._replace(multiprocessors=900))
    assert_accurate(random_problem(3, 200, 10, 32, key_length=4100))


KEYS = np.arange(2500)
OPTIONS = {
    "scores": dict(
        logits_soft_cap=5.0,
        alibi_slopes=np.geomspace(0.01, 1e-4, 6, dtype=np.float32),
        sinks=5 + random_array(6),
        local_window_size=(1500, 0),
    ),
    "hidden parts": dict(mask=(KEYS < 100) | (KEYS > 2300)),
    "mask for each head": dict(mask=random_array(6, 3, 2500) > 0),
    "chunks": dict(mask=mask_recipes.chunks(1249)),
    "bias and dropout": dict(
        bias=random_array(3, 2500), dropout_rate=0.25, dropout_rng=np.uint32([1, 2])
    ),
    "huge scores": dict(scale=300.0),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    assert_accurate(decoding(3, 6, 2, **OPTIONS[name]))


@pytest.mark.parametrize("num_splits", [1, 3, 10**12])
def test_num_splits_serves_any_number_of_queries(num_splits):
    problem = decoding(300, 2, 1, (2200, 310), sinks=random_array(2))
    assert_accurate(problem, with_splits(problem, num_splits))


def test_num_splits_overrides_the_plan():
    query, key = random_array(1, 1, 8, 64), random_array(1, 4096, 8, 64)
    attend = functools.partial(
        quick_jit(jaxflash.dot_product_attention, static_argnames="num_splits"), query, key, key
    )
    chosen, whole, halves = (np.asarray(attend(num_splits=n)) for n in (None, 1, 2))
    assert len({x.tobytes() for x in (chosen, whole, halves)}) == 3
    assert_same_bits(np.asarray(attend()), chosen)


def test_packed_sequences_split_on_request():
    lengths = np.int32([200, 0, 77]), np.int32([900, 5, 300])
    problem = decoding(200, 4, 2, lengths[1], query_seq_lengths=lengths[0])
    tokens = [
        x[problem.within_lengths()[i > 0]]
        for i, x in enumerate((problem.query, problem.key, problem.value))
    ]
    offsets = [np.cumsum([0, *x], dtype=np.int32) for x in lengths]
    out = np.zeros_like(problem.query)
    out[problem.within_lengths()[0]] = jaxflash.varlen_attention(
        *tokens, *offsets, is_causal=True, num_splits=3
    )
    assert_accurate(problem, {"output": out})


def test_one_long_sequence_among_many_short_ones():
    lengths = np.random.default_rng(0).integers(0, 40, 300)
    lengths[170] = 1500
    problem = decoding(1, 4, 1, lengths, head_size=16, query_seq_lengths=np.ones(300, np.int32))
    for is_ragged in (False, True):
        assert_accurate(problem, run_paged(problem, 16, is_ragged))
