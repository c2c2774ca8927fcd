"""`sparse_attention` equals dense attention under the mask of its lists, by either route."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import offsets
import pytest
from accuracy import assert_accurate, assert_same_bits, make_step
from compiling import quick_jit
from kernel_choice import chosen_kernels
from listing import (
    ROUTES,
    as_latent,
    assert_equals_masked,
    assert_results_equal_masked,
    forced,
    random_lists,
    run_sparse,
    sparse_step,
    with_mask_of,
)
from reference import random_array, random_problem

import jaxflash
from jaxflash._backends.cuda import device
from jaxflash._backends.cuda.sm90 import listed_backward
from jaxflash._backends.listed import gathered

TOKENS, BLOCKS = "sm90/listed_backward", "sm90/listed_block_backward"
DOCUMENTS = np.int32([[0] * 70 + [1] * 45 + [-1] * 5 + [0] * 30, [3] * 150])
LENGTHS = dict(query_seq_lengths=np.int32([150, 90]), key_value_seq_lengths=np.int32([133, 150]))


def case(shape, entries, block=1, list_heads=None, latent=False, kernel=None, **options):
    """`kernel` is Hopper's for the backward."""
    return shape, entries, block, list_heads, latent, kernel, options


CASES = {
    "latent": case(
        (1, 3, 72, 576),
        150,
        latent=True,
        kernel=TOKENS,
        key_length=130,
        key_heads=1,
        value_size=512,
    ),
    "latent_with_options": case(
        (2, 150, 3, 512),
        40,
        latent=True,
        kernel=TOKENS,
        key_heads=1,
        is_causal=True,
        sinks=random_array(3),
        logits_soft_cap=5.0,
        segment_ids=DOCUMENTS,
        scale=np.float32(0.05),
    ),
    "tokens": case((2, 150, 6, 128), 70, kernel=TOKENS, key_heads=2, is_causal=True, **LENGTHS),
    "odd_heads": case(
        (1, 40, 3, 76),
        33,
        list_heads=1,
        kernel=TOKENS,
        value_size=200,
        key_length=90,
        dtype=jnp.float16,
        with_residual=False,
    ),
    "small_blocks": case((2, 150, 2, 32), 6, 12, kernel=TOKENS, local_window_size=(40, 9)),
    "blocks": case(
        (1, 260, 32, 128), 4, 64, kernel=BLOCKS, key_heads=2, is_causal=True, with_residual=False
    ),
    "blocks_with_options": case(
        (2, 150, 12, 80),
        3,
        64,
        list_heads=1,
        kernel=BLOCKS,
        key_heads=2,
        value_size=40,
        segment_ids=DOCUMENTS,
        sinks=random_array(12),
        logits_soft_cap=5.0,
        scale=np.float32(0.1),
        local_window_size=(100, 20),
        **LENGTHS,
    ),
    "many_queries": case((2, 140, 4, 64), 90, kernel=TOKENS, key_heads=2, key_length=300),
    "long_lists": case((1, 3, 2, 32), 4500, kernel=TOKENS, key_heads=1, key_length=5000),
    "long_blocks": case(
        (1, 200, 2, 64),
        3,
        128,
        kernel=BLOCKS,
        key_length=500,
        is_causal=True,
        query_offset="end",
        dtype=jnp.float16,
    ),
    "float32": case(
        (2, 30, 4, 32), 9, key_heads=2, key_length=70, dtype=np.float32, sinks=random_array(4)
    ),
    "reproducible": case(
        (1, 30, 8, 96), 9, latent=True, key_heads=1, value_size=64, reproducible=True
    ),
}


def build(name, seed=0, **changes):
    shape, entries, block, list_heads, latent, _, options = CASES[name]
    problem = random_problem(*shape, seed=seed, **options | changes)
    return problem, random_lists(problem, entries, block, list_heads, seed), block, latent


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_equal_those_under_the_mask(backend, name, route):
    with forced(route), chosen_kernels() as kernels:
        assert_equals_masked(*build(name))
    if backend == "gpu" and route == "gather" and device.card().runs_hopper_kernels:
        assert kernels & {TOKENS, BLOCKS} == {CASES[name][5]} - {None}


@pytest.mark.gpu
@pytest.mark.parametrize(("head_size", "latent"), [(32, False), (192, True)])
def test_sweeps_may_start_anywhere_in_a_list(monkeypatch, head_size, latent):
    """More queries than run at once, with lists of 0 to 8 tiles."""
    monkeypatch.setattr(listed_backward, "_FAR_PAST_L2", 0)
    problem = random_problem(1, 900, 2, head_size, key_heads=1, is_causal=True)
    with forced("gather"):
        assert_equals_masked(problem, random_lists(problem, 320), 1, latent)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["blocks_with_options", "reproducible"])
def test_plain_jax_gives_the_same(backend, name, route):
    jax.clear_caches()
    with forced(route):
        assert_equals_masked(*build(name, implementation="xla"))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_copies_are_made_in_chunks_that_need_not_divide_the_queries(
    backend, monkeypatch, implementation
):
    monkeypatch.setattr(gathered, "_CHUNK_ELEMENTS", 2 * 9 * 2 * 64 * 8)
    with forced("gather"):
        assert_equals_masked(*build("float32", implementation=implementation, precision="highest"))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_gradients_of_keys_that_every_query_chose_are_summed_in_float32(on_cpu, implementation):
    problem = random_problem(1, 1500, 1, 16, key_length=20, implementation=implementation)
    with forced("gather"):
        assert_equals_masked(problem, np.tile(np.arange(3), (1, 1500, 1, 1)))


@pytest.mark.parametrize("seed", range(6))
def test_drawn_shapes_and_lists(backend, seed):
    """Few variants, since each costs a compilation."""
    rng = np.random.default_rng(seed)
    block, group = [(1, 4), (64, 16), (1, 20)][seed % 3]
    key_heads, keys = int(rng.integers(1, 3)), int(rng.integers(65, 400))
    shape = int(rng.integers(1, 3)), int(rng.integers(1, 90)), group * key_heads, 64
    problem = random_problem(
        *shape, key_length=keys, key_heads=key_heads, seed=seed, is_causal=True, query_offset="end"
    )
    lists = random_lists(problem, int(rng.integers(1, 6 if block > 1 else 200)), block, seed=seed)
    with forced("gather"):
        assert_equals_masked(problem, lists, block)


@pytest.mark.parametrize("offset", offsets.CASES)
@pytest.mark.parametrize(("block", "latent"), [(1, False), (1, True), (64, False)])
def test_dq_is_true_where_keys_and_values_share_offsets(backend, offset, block, latent):
    problem = offsets.CASES[offset]("bfloat16", heads=4, key_heads=1)
    problem = as_latent(problem) if latent else problem
    lists = random_lists(problem, 3 if block > 1 else 48, block)
    lists[..., 0] = 1 // block  # with key 0, the two sinks
    with forced("gather"):
        found = assert_equals_masked(problem, lists, block, latent)
    offsets.assert_true_dq(with_mask_of(problem, lists, block), found["dq"])


def test_the_gradient_of_sinks_is_true_where_every_output_rounds_the_same_way(backend):
    problem = offsets.CASES["two_sink_keys"]("float16", length=48, sinks=np.float32([12, 12]))
    with forced("gather"):
        assert_equals_masked(problem, np.tile(np.arange(20), (1, 48, 1, 1)))


@pytest.mark.parametrize(("heads", "value_dim"), [(4, 512), (32, 512), (2, 320)])
def test_it_is_with_latent_keys_too(backend, heads, value_dim):
    options = dict(length=48, heads=heads, key_heads=1, value_size=value_dim)
    problem = offsets.CASES["two_sink_keys"]("float16", sinks=np.full(heads, 12, "f4"), **options)
    query = np.pad(problem.query, [(0, 0)] * 3 + [(value_dim, 0)])
    key = np.concatenate([problem.value, problem.key], -1)
    problem = dataclasses.replace(problem, query=query, key=key, scale=problem.scale_value)
    with forced("gather"):
        assert_equals_masked(problem, np.tile(np.arange(20), (1, 48, 1, 1)), is_latent=True)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["tokens", "blocks_with_options"])
def test_what_no_query_sees_may_be_nan(backend, name, route):
    problem, lists, block, _ = build(name)
    lists[lists == (1 if block > 1 else 77)] = -1
    visible = with_mask_of(problem, lists, block).visible()
    is_padding = ~problem.within_lengths()[0] | (lists < 0).all((2, 3))
    is_padding |= np.less(problem.segment_ids if block > 1 else 0, 0)
    is_unseen = ~visible.any((1, 2))
    assert is_padding.any() and is_unseen[:, 77].all()

    def spoiled(x, where):
        return np.where(where[..., None, None], x.dtype.type(np.nan), x)

    dirty = dataclasses.replace(
        problem,
        query=spoiled(problem.query, is_padding),
        key=spoiled(problem.key, is_unseen),
        value=spoiled(problem.value, is_unseen),
    )
    with forced(route):
        found = run_sparse(dirty, lists, block)
    assert_results_equal_masked(with_mask_of(problem, lists, block), found)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["tokens", "blocks"])
def test_an_index_past_the_keys_spoils_only_its_rows(backend, name, route):
    problem, lists, block, _ = build(name)
    wrong = lists.copy()
    wrong[0, 5, 1, 0], wrong[0, 99, 0, 2] = -(-problem.key.shape[1] // block), 2**31 - 1
    step, arguments = sparse_step(problem, lists, block)
    with forced(route):
        run = quick_jit(step)
        clean, found = (np.array(run(arguments | {"indices": x})["output"]) for x in (lists, wrong))
    group = problem.query.shape[2] // 2
    clean[0, 5, group:] = clean[0, 99, :group] = np.nan
    np.testing.assert_array_equal(found.astype(np.float32), clean.astype(np.float32))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_reproducible_gradients_have_the_same_bits(backend, implementation):
    problem = random_problem(1, 200, 4, 64, key_heads=1, reproducible=True)
    problem = dataclasses.replace(problem, implementation=implementation)
    step, arguments = sparse_step(problem, random_lists(problem, 12))
    with forced("gather"):
        run = quick_jit(step)
        first = jax.device_get(run(arguments))
        for _ in range(5):
            assert_same_bits(jax.device_get(run(arguments)), first)


def test_merged_with_a_window_it_is_one_softmax_over_both(backend):
    problem = random_problem(1, 80, 4, 64, key_heads=1, sinks=random_array(4), is_causal=True)
    lists = random_lists(problem, 12)
    lists[lists > np.arange(80)[:, None, None] - 8] = -1

    def attend(query, key, value, sinks, **_):
        arrays, options = (query, key, value), dict(return_residual=True)
        far = jaxflash.sparse_attention(*arrays, lists, sinks=sinks, **options)
        near = jaxflash.dot_product_attention(*arrays, local_window_size=(7, 0), **options)
        return jaxflash.merge_attention(*zip(far, near, strict=True))

    step, arguments = make_step(problem, attend)
    with forced("gather"):
        found = jax.device_get(quick_jit(step)(arguments))
    is_near = np.arange(80) > np.arange(80)[:, None] - 8
    assert_accurate(
        dataclasses.replace(problem, mask=with_mask_of(problem, lists).mask | is_near), found
    )


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "entries"),
    [(0, 3, 4, 2), (1, 0, 4, 2), (1, 3, 0, 2), (1, 3, 4, 0)],
)
def test_empty_axes_give_zeros(on_cpu, batch, queries, keys, entries):
    query, key = jnp.ones((batch, queries, 2, 8)), jnp.ones((batch, keys, 1, 8))
    lists = np.full((batch, queries, 1, entries), -1)
    out, pull_back = jax.vjp(
        lambda *x: jaxflash.sparse_attention(*x, None, lists, value_dim=4), query, key
    )
    assert out.shape == (batch, queries, 2, 4)
    assert not any(x.any() for x in (out, *pull_back(jnp.ones_like(out))))


LISTS = np.zeros((2, 3, 1, 4), np.int32)
ERRORS = {
    "floats": (
        dict(indices=LISTS * 1.0),
        TypeError,
        "`indices` is an array of float64.*-1 for padding",
    ),
    "no_heads": (
        dict(indices=LISTS[:, :, 0]),
        ValueError,
        r"shape \(2, 3, 4\).*\(2, 3, 2 or 1, k\)",
    ),
    "query_heads": (dict(indices=LISTS.repeat(4, 2)), ValueError, "for each query and key head"),
    "one_query": (dict(indices=LISTS[:, :1]), ValueError, r"`indices` has shape \(2, 1, 1, 4\)"),
    "past_the_keys": (dict(indices=LISTS + 5), ValueError, "holds 5, but there are 5 keys"),
    "wide": (dict(indices=np.full(LISTS.shape, 2**32)), ValueError, "holds 4294967296"),
    "past_the_blocks": (dict(indices=LISTS + 3, block_size=2), ValueError, "3 blocks of 2 keys"),
    "no_block": (dict(block_size=0), ValueError, "`block_size` is 0"),
    "traced_block": (dict(block_size=np.ones(2, int)), TypeError, "`block_size`.*static_argnames"),
    "no_values": (dict(value=None), ValueError, "`value` is None and `value_dim` is None"),
    "values_twice": (dict(value_dim=4), ValueError, "exactly one"),
    "three_axes": (
        dict(query=np.zeros((3, 4, 8), np.float32)),
        ValueError,
        "`query` has shape.*vmap",
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_bad_arguments_are_named(name):
    changes, error, message = ERRORS[name]
    query, key = np.zeros((2, 3, 4, 8), np.float32), np.zeros((2, 5, 2, 8), np.float32)
    with pytest.raises(error, match=message):
        jaxflash.sparse_attention(**dict(query=query, key=key, value=key, indices=LISTS) | changes)
