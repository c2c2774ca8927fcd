"""Packed tokens. `run_jaxflash` fills their spare rows with NaN, and checks that those give 0."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import ARRAYS, assert_accurate, assert_same_bits, run_jaxflash
from reference import random_array, random_problem

import jaxflash

INT32 = np.iinfo(np.int32)


def packed_problem(query_lengths, key_lengths=None, head_size=64, spare_rows=(0, 0), **options):
    key_lengths = query_lengths if key_lengths is None else key_lengths
    return random_problem(
        *(len(query_lengths), max(query_lengths, default=0), 4, head_size),
        key_length=max(key_lengths, default=0),
        key_heads=2,
        query_seq_lengths=np.array(query_lengths, np.int32),
        key_value_seq_lengths=np.array(key_lengths, np.int32),
        spare_rows=spare_rows,
        **{"query_offset": "end"} | options,
    )


@jax.jit
def step(x, cu_seqlens_q, cu_seqlens_k):
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    attend = functools.partial(
        jaxflash.varlen_attention, is_causal=True, reproducible=True, **offsets
    )
    output, pullback = jax.vjp(attend, x[0], x[1], x[2])
    return output, *pullback(x[3])


@pytest.mark.parametrize("spare_rows", [(0, 26), (300, 400)], ids=str)
def test_rows_outside_every_sequence_are_written(backend, spare_rows):
    """The first call leaves NaN in the memory that the second may be given."""
    full = packed_problem([100, 130 + sum(spare_rows)])
    run_jaxflash(replace(full, query=np.full_like(full.query, np.nan)))
    assert_accurate(packed_problem([100, 130], spare_rows=spare_rows))


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("lengths", [([1], [3]), ([0, 1, 0], [2, 3, 1]), ([1], [1])], ids=str)
def test_a_single_query(backend, lengths, implementation):
    assert_accurate(packed_problem(*lengths, sinks=random_array(4), implementation=implementation))


@pytest.mark.parametrize("spare_rows", [(0, 0), (70, 300)], ids=str)
@pytest.mark.parametrize("head_size", [64, 256, 320])
def test_offsets_that_end_in_many_empty_sequences(backend, head_size, spare_rows):
    lengths = [130, 0, 256, 5, *[0] * 40]
    assert_accurate(packed_problem(lengths, None, head_size, spare_rows, is_causal=True))


def test_a_mask_over_no_sequences(backend):
    x = jnp.ones((2, 1, 8))
    assert (jaxflash.varlen_attention(x, x, x, [0], [0], is_causal=True) == 0).all()


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_sequences_without_queries_or_keys(backend, head_size, is_causal):
    lengths = [0, 0, 193, 1, 0, 128, 70, 0], [0, 5, 64, 200, 0, 129, 0, 0]
    options = {"is_causal": is_causal, "sinks": random_array(4), "spare_rows": (0, 3)}
    assert_accurate(packed_problem(*lengths, head_size, **options))


@pytest.mark.parametrize(
    ("query_lengths", "key_lengths", "spare_rows"),
    [([], [], 5), ([0, 0], [0, 0], 5), ([0], [0], 0), ([3, 2], [0, 0], 0), ([0, 0], [3, 2], 0)],
)
def test_empty_calls(backend, query_lengths, key_lengths, spare_rows):
    options = {"spare_rows": (0, spare_rows), "sinks": random_array(4)}
    assert_accurate(packed_problem(query_lengths, key_lengths, **options))


def test_thousands_of_short_sequences(backend):
    lengths = np.random.default_rng(0).integers(4, size=(2, 2500))
    assert_accurate(packed_problem(*lengths, 16, is_causal=True))


def test_one_long_sequence_among_short_ones(backend):
    assert_accurate(packed_problem([2, 700, 1, 30], is_causal=True))


@pytest.mark.parametrize("head_size", [64, 96, 256])
def test_nan_stays_within_its_sequence(backend, head_size):
    """A tile that overhangs its sequence holds its neighbour's rows, and 0 * NaN is NaN."""
    lengths = [3, 70, 5, 200, 1, 1, 130], [9, 33, 1, 129, 2, 64, 150]
    clean = packed_problem(*lengths, head_size, reproducible=True)
    expected = assert_accurate(clean)
    for poison in (np.nan, np.inf):
        poisoned = {name: getattr(clean, name).copy() for name in ARRAYS}
        for x in poisoned.values():
            x[::2] = poison
        for name, result in run_jaxflash(replace(clean, **poisoned)).items():
            assert np.array_equal(result[1::2], expected[name][1::2]), f"{poison} changes {name}"


def test_the_last_query_lines_up_with_the_last_key_by_default(backend):
    """With a zero query, each output is the mean of the visible values."""
    zeros = np.zeros((7, 1, 64), jnp.bfloat16)
    value = zeros + np.array([1, 2, 3, 4, 5, 1, 2], jnp.bfloat16)[:, None, None]
    output = jaxflash.varlen_attention(zeros, zeros, value, [0, 2, 7], [0, 5, 7], is_causal=True)
    assert output[:, 0, 0].tolist() == [2.5, 3, 0, 0, 0, 1, 1.5]


SOUND = np.int32([0, 90, 210, 290])


@pytest.mark.parametrize(
    ("falling", "meant"),
    [([0, 200, 250, 0], [0, 200, 250, 250]), ([300, 200, 100, -1], [300, 300, 300, 300])],
)
def test_offsets_on_the_device_that_only_fall_name_empty_sequences(backend, falling, meant):
    x = random_array(4, 300, 2, 64, dtype=jnp.bfloat16)
    assert_same_bits(step(x, np.int32(falling), SOUND), step(x, np.int32(meant), SOUND))
    assert_same_bits(step(x, SOUND, np.int32(falling)), step(x, SOUND, np.int32(meant)))


@pytest.mark.parametrize(
    "wrong",
    [[-7, 100, 200, 250], [0, 100, 200, 999], [0, 200, 100, 250], [INT32.min, INT32.max, 0, 5]],
)
def test_sequences_on_the_device_that_overlap_or_overhang_give_nan(backend, wrong):
    query = jnp.asarray(random_array(300, 2, 64), jnp.bfloat16)
    for offsets in ((wrong, SOUND), (SOUND, wrong)):
        out = jaxflash.varlen_attention(query, query, query, *jnp.int32(np.array(offsets)))
        assert jnp.isnan(out[:250]).all()


@pytest.mark.parametrize("in_axes", [(0, 0, 0), (0, None, None), (None, 0, None)], ids=str)
def test_vmap_equals_a_loop(backend, in_axes):
    offsets = np.array([[0, 100, 100, 200], [5, 6, 150, 170], [0, 0, 64, 128]], np.int32)
    items = random_array(3, 4, 200, 2, 64, dtype=jnp.bfloat16), offsets, offsets[::-1]
    pairs = list(zip(items, in_axes, strict=True))
    mapped = jax.vmap(step, in_axes)(*(x[0] if axis is None else x for x, axis in pairs))
    for item in range(3):
        alone = step(*(x[0 if axis is None else item] for x, axis in pairs))
        assert_same_bits(tuple(x[item] for x in jax.device_get(mapped)), alone)
