"""Segment ids that a GPU turns into packed sequences, and those that it must leave alone."""

import math
import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, make_step, run_jaxflash
from dead_tokens import spoiled
from kernel_choice import lowered_marks
from reference import random_array, random_problem

import jaxflash
from jaxflash._backends.cuda.work import documents

LENGTH = 1100  # which has room for nine documents


@pytest.fixture
def any_size(monkeypatch):
    """Otherwise only far larger calls would look for them."""
    monkeypatch.setattr(documents, "_LEAST_ELEMENTS", 0)


def runs(*pairs):
    """Each is an id and its length. The last runs to the end."""
    ids = np.concatenate([np.full(length, id_) for id_, length in pairs])
    return np.pad(ids, (0, LENGTH - len(ids)), "edge").astype(np.int32)


REGULAR = np.stack(
    [
        runs((7, 333), (2, 1), (2**31 - 1, 178), (0, 16), (8, 3), (4, 2), (3, 1), (5, 565), (1, 1)),
        runs((-1, 70), (3, 300), (-5, 140), (4, 450), (-1, 1)),
    ]
)
IRREGULAR = {
    "an id that comes back": runs((0, 300), (1, 500), (0, 1)),
    "one that comes back after padding": runs((0, 300), (-1, 1), (0, 1)),
    "one that comes back for the last token": runs((0, 300), (1, 799), (0, 1)),
    "a tenth document": runs(*((n, 100) for n in range(10))),
    "a document for each token": np.arange(LENGTH, dtype=np.int32),
}
LENGTHS = dict(query_seq_lengths=np.int32([1000, 600]), key_value_seq_lengths=np.int32([520, 1100]))
OPTIONS = {
    "causal": dict(is_causal=True),
    "full": dict(head_size=64, key_heads=2, layout="BNTH"),
    "lengths": dict(head_size=80, **LENGTHS),
    "window": dict(local_window_size=(100, 20), query_offset=np.int32([-30, 40])),
    "scores": dict(
        logits_soft_cap=5.0,
        scale=np.float32(0.2),
        sinks=np.float32([1, -1]),
        alibi_slopes=np.float32([0.1, 0.02]),
        constant=("alibi_slopes",),
    ),
    "reproducible": dict(is_causal=True, reproducible=True),
    "own_pass_for_dq": dict(head_size=256, is_causal=True, sinks=np.float32([1, -1])),
    "other_tiles": dict(head_size=192, value_size=128, key_heads=2),
    "float32": dict(head_size=64, dtype=np.float32),
}


def problem_of(ids, **options):
    return random_problem(
        2, LENGTH, 2, **dict(head_size=128, key_heads=1, segment_ids=ids) | options
    )


def finds_documents(problem):
    return "find_documents" in lowered_marks(*make_step(replace(problem, layout="BTNH")))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_runs_of_ids(any_size, name):
    problem = problem_of(REGULAR, **OPTIONS[name])
    assert_accurate(problem, run_jaxflash(spoiled(problem, by=problem_of(REGULAR))))


@pytest.mark.parametrize("name", OPTIONS)
def test_those_calls_look_for_documents(any_size, name):
    assert finds_documents(problem_of(REGULAR, **OPTIONS[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", IRREGULAR)
def test_ids_that_are_no_documents(any_size, name):
    assert_accurate(problem_of(np.stack([REGULAR[0], IRREGULAR[name]]), is_causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize("key_id", [-1, 3])
def test_a_key_whose_id_is_not_its_query(any_size, key_id):
    key_ids = REGULAR.copy()
    key_ids[1, 700] = key_id
    assert_accurate(problem_of((REGULAR, key_ids), is_causal=True))


@pytest.mark.gpu
def test_keys_that_a_window_has_left_may_hold_anything(any_size):
    problem = problem_of(REGULAR, **OPTIONS["window"] | dict(query_offset=np.int32([250, 130])))
    left = spoiled(problem, by=replace(problem, segment_ids=None))
    assert_accurate(problem, run_jaxflash(replace(problem, key=left.key, value=left.value)))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 130])
def test_documents_give_the_bits_of_packed_sequences(on_hopper, any_size, batch):
    """Tiles that start elsewhere would round otherwise. An irregular last example shows that."""
    x = jnp.asarray(random_problem(3, LENGTH, 1, 64).query)
    offsets = np.flatnonzero(np.diff(REGULAR[0], prepend=-1, append=-1))
    packed = jaxflash.varlen_attention(*x, offsets, offsets, is_causal=True)
    attend = jax.jit(partial(jaxflash.dot_product_attention, is_causal=True))
    operands, ids = x[:, None].repeat(batch, 1), np.tile(REGULAR[0], (batch, 1))
    assert_same_bits(np.asarray(attend(*operands, segment_ids=ids)[0]), np.asarray(packed))
    ids[-1, -1] = ids[-1, 0]
    assert (attend(*operands, segment_ids=ids)[0, :-1] != packed[:-1]).any()


def fused(x, ids, **options):
    qkv = jnp.concatenate(x, -2)
    options |= dict(is_causal=True, return_max_logit=True)
    attend = partial(jaxflash.qkv_attention, segment_ids=ids, **options)
    out, pull_back, largest = jax.vjp(attend, qkv, has_aux=True)
    return out, largest, pull_back(x[0])


def mapped_over_ids(x, ids, **options):
    attend = partial(jaxflash.dot_product_attention, *x, **options)
    return jax.vmap(lambda own: attend(segment_ids=own))(ids)


def in_8_bits(x, ids, **options):
    x = map(jaxflash.quantize, x)
    return jaxflash.dot_product_attention(*x, segment_ids=ids, spare_multiprocessors=8, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "tolerance"), [(fused, 0.01), (mapped_over_ids, 0.01), (in_8_bits, 0.05)]
)
def test_other_forms_of_call(on_hopper, any_size, function, tolerance):
    x = [*random_array(3, 2, LENGTH, 2, 128, dtype=jnp.bfloat16)]
    assert "find_documents" in lowered_marks(function, x, REGULAR)
    found, plain = (
        jax.tree.leaves(jax.jit(partial(function, implementation=name))(x, REGULAR))
        for name in (None, "xla")
    )
    for own, other in zip(found, plain, strict=True):
        own, other = np.float32(own), np.float32(other)
        assert np.linalg.norm(own - other) < tolerance * np.linalg.norm(other)


@pytest.mark.parametrize(
    "options",
    [
        dict(bias=np.zeros((1, 1, 1, LENGTH), np.float32)),
        dict(dropout_rate=0.1),
        dict(mask=np.ones(LENGTH, bool)),
        dict(head_size=320),
        dict(key_length=1200, segment_ids=(REGULAR, np.zeros((2, 1200), np.int32))),
    ],
    ids=lambda x: next(iter(x)),
)
def test_calls_that_keep_the_pattern(any_size, options):
    assert not finds_documents(problem_of(REGULAR, **options))


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_reproducible_forward_keeps_the_pattern(any_size, reproducible):
    """Or its bits would depend on the other examples' ids."""
    x = problem_of(REGULAR).query
    attend = partial(jaxflash.dot_product_attention, segment_ids=REGULAR, reproducible=reproducible)
    assert ("find_documents" in lowered_marks(attend, x, x, x)) != reproducible


def test_a_small_call_keeps_the_pattern():
    assert not finds_documents(problem_of(REGULAR))


def test_both_ways_share_their_results_and_sums(monkeypatch, hopper, no_compiler):
    x, ids = jax.ShapeDtypeStruct((2, 8192, 16, 128), jnp.bfloat16), np.zeros((2, 8192), np.int32)

    def result_bytes():
        attend = partial(jaxflash.dot_product_attention, segment_ids=ids)
        step = jax.jit(lambda x: jax.vjp(attend, x, x, x)[1](x))
        text = step.trace(x).lower(lowering_platforms=("cuda",)).as_text()
        results = "".join(re.findall(r"@jaxflash_cuda_launch.*-> (.*)", text))
        arrays = re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)>", results)
        return sum(math.prod(map(int, shape.split("x"))) * int(bits) / 8 for shape, bits in arrays)

    of_both = result_bytes()
    monkeypatch.setattr(documents, "_LEAST_ELEMENTS", np.inf)
    assert 1 < of_both / result_bytes() < 1.15  # a second copy of the sums would be 1.39
