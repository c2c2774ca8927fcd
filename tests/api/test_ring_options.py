"""Masks, biases, functions and dropout in a ring, against the reference of the unsharded call."""

import dataclasses
import functools

import function_recipes
import jax
import jax.numpy as jnp
import mask_recipes as recipes
import numpy as np
import pytest
from accuracy import assert_accurate
from calls import equations, training_calls
from compiling import quick_jit
from reference import random_array, random_problem
from rings import documents, loops, mesh_of, over_mesh, problem_of, run, run_mapped

import jaxflash
from jaxflash import masks
from jaxflash._api.ring.blocks import Block

pytestmark = pytest.mark.usefixtures("on_cpu")

LENGTH = 4 * 19


def booleans(*shape):
    return random_array(*shape, seed=3) > -0.3


CASES = {
    "bias, array and dropout": dict(
        key_length=4 * 37,
        bias=random_array(4, LENGTH, 4 * 37, dtype=jnp.bfloat16),
        mask=booleans(2, 1, LENGTH, 4 * 37),
        dropout_rate=0.3,
        query_offset=np.array([-5, 9]),
    ),
    "mirrored mixture": dict(
        mask=(recipes.causal() | recipes.prefix(np.array([30, 3])))
        & (~recipes.segments(documents(LENGTH)) | ~recipes.chunks(7))
        & recipes.array(booleans(LENGTH, LENGTH)),
        bias=random_array(2, 1, 1, LENGTH, dtype=jnp.bfloat16),
        dropout_rate=0.2,
        dropout_broadcast=True,
        layout="BNTH",
    ),
    "blocks and chunks that line up, or are divided": dict(
        length=4 * 24,
        mask=recipes.blocks(booleans(4, 6, 12), (16, 8)) | recipes.chunks(12),
        bias=random_array(4 * 24, 1),
        query_offset=-7,
    ),
    "functions, in plain JAX": dict(
        mask=function_recipes.stripes(np.arange(3, 11).reshape(2, 4))
        | (
            function_recipes.prefix_lm(np.array([9, 40])) & recipes.blocks(booleans(2, 1, 5, 5), 16)
        ),
        score_mod=function_recipes.GATED,
        table=random_array(2, 4, 5),
        dropout_rate=0.2,
        query_offset=np.array([-5, 9]),
        implementation="xla",
        dtype=np.float32,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_the_unsharded_call(case):
    problem = problem_of(**CASES[case])
    assert_accurate(problem, run(problem))


def test_dropout_in_blocks_that_start_anywhere(backend):
    """Shards start at 0, 152 and 304, of which one is no multiple of the generator's 16 keys."""
    problem = problem_of(3 * 152, dropout_rate=0.25)
    results = run_mapped(problem, lambda step: quick_jit(jax.vmap(step, axis_name="ring")))
    assert_accurate(problem, results)


def test_masks_a_bias_and_a_function_on_one_device(backend):
    """An axis of vmap stands for the devices, so that a GPU's kernels can run it."""
    problem = problem_of(
        3 * 152,
        mask=recipes.chunks(100) | recipes.prefix(np.array([170, 3])),
        bias=random_array(2, 1, 1, 3 * 152, dtype=jnp.bfloat16),
        score_mod=function_recipes.GATED,
        table=random_array(2, 4, 5),
    )

    def attention(query, key, value, **options):
        attend = functools.partial(jaxflash.ring_attention, axis_name="ring", **options)
        shards = (x.reshape(2, 3, 152, *x.shape[2:]) for x in (query, key, value))
        results = jax.vmap(attend, 1, 1, axis_name="ring")(*shards)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), results)

    assert_accurate(problem, run(problem, attention))


def test_keys_that_no_chunk_reaches_have_no_effect():
    problem = problem_of(length=4 * 3, key_length=4 * 11, mask=recipes.chunks(8), query_offset=12)
    is_used = problem.visible().any(2).swapaxes(1, 2)[..., None]
    nan = np.array(np.nan, jnp.bfloat16)
    spoiled = {x: np.where(is_used, getattr(problem, x), nan) for x in ("key", "value")}
    assert_accurate(problem, run(dataclasses.replace(problem, **spoiled)))


@pytest.fixture
def kernel_runs(monkeypatch):
    """Gets each pass's name and its block's corner, when a device runs it."""
    found, run_block = [], Block.run

    def note(name, *corner):
        found.append((name, *map(int, corner)))

    def noted(block, pass_, **fields):
        corner = block.place.queries.start, block.place.keys.start
        jax.debug.callback(functools.partial(note, pass_.name), *corner)
        return run_block(block, pass_, **fields)

    monkeypatch.setattr(Block, "run", noted)
    return found


SHARD = 64  # with a head size that no other test has, so that no trace is shared
TOKENS = np.arange(4 * SHARD)
SPARSE = {
    "documents, padding and a length": dict(
        segment_ids=np.where(TOKENS < 200, TOKENS // 100, -1)[None],
        mask=~recipes.array(TOKENS < SHARD),
        query_seq_lengths=np.array([3 * SHARD]),
    ),
    "a layout, or a traced window": dict(
        mask=recipes.blocks(np.eye(8, k=5, dtype=bool), 32) | recipes.window(np.array(0), 0)
    ),
    "a classified function": dict(
        mask=recipes.function(
            lambda: masks.from_function(lambda b, h, q, k: k == 3 * q).classify(4 * SHARD),
            lambda b, h, q, k: k == 3 * q,
        )
    ),
}


@pytest.mark.parametrize("case", SPARSE)
def test_only_blocks_with_a_visible_score_run_a_kernel(kernel_runs, case):
    problem = random_problem(1, 4 * SHARD, 1, 11, **SPARSE[case])
    assert_accurate(problem, run(problem))
    jax.effects_barrier()
    corners = SHARD * np.argwhere(problem.visible().reshape(4, SHARD, 4, SHARD).any((1, 3)))
    assert 0 < len(corners) < 8
    expected = [(name, *x) for name in ("backward", "forward") for x in corners.tolist()]
    assert sorted(kernel_runs) == expected


@pytest.mark.parametrize(
    ("mask", "steps"),
    [
        (masks.causal() & masks.chunks(2048), 2),
        (masks.window(0, 0) | masks.blocks(np.roll(np.eye(4, dtype=bool), 1, 1), 1024), 2),
        (masks.causal() | masks.prefix(5), 4),
    ],
)
def test_steps_that_a_static_mask_hides_are_not_run(mask, steps):
    assert [x.params["length"] + 1 for x in loops(mask=mask)] == [steps, steps]


def test_every_device_has_the_largest_logit_of_the_whole_sequence():
    """One head of one example has a NaN, the other example sees nothing, and sinks do not count."""
    problem = problem_of(is_causal=True, dtype=np.float32)
    query = problem.query.copy()
    query[0, 50, 1, 0] = np.nan
    options = dict(is_causal=True, query_seq_lengths=[70, 0], sinks=np.full(4, 99, np.float32))

    def loss(query, key):
        attend = over_mesh(mesh_of(ring=4))
        out, largest = attend(query=query, key=key, value=key, return_max_logit=True, **options)
        return out.sum(), largest

    _, found = quick_jit(jax.grad(loss, has_aux=True))(query, problem.key)
    scores = np.einsum("qhd,khd->hqk", query[0], problem.key[0].repeat(2, 1)) / 4
    expected = np.where(np.tri(LENGTH, dtype=bool), scores, -np.inf)[:, :70].max((1, 2))
    assert np.isnan(expected).tolist() == [False, True, False, False]
    for copy in found.addressable_shards:
        np.testing.assert_allclose(copy.data, [expected, [-np.inf] * 4], rtol=1e-6)


@pytest.mark.parametrize(("devices", "given", "spare"), [(4, None, 8), (1, None, 0), (4, 0, 0)])
def test_a_ring_leaves_multiprocessors_free_for_its_transfers(devices, given, spare):
    attend = functools.partial(
        jaxflash.ring_attention, axis_name="ring", spare_multiprocessors=given
    )
    calls = training_calls(jax.vmap(attend, axis_name="ring"), batch=devices)
    assert [x.spec.spare_multiprocessors for x in calls] == [spare, spare]


def trace(**options):
    x = np.zeros((4, 2, 8, 2, 8), np.float32)
    attend = functools.partial(jaxflash.ring_attention, axis_name="ring", **options)
    return jax.make_jaxpr(jax.vmap(attend, axis_name="ring"))(x, x, x)


def test_plain_jax_calls_no_kernel():
    def kernels(**options):
        return [x for x in equations(trace(**options)) if x.primitive.name == "jaxflash_forward"]

    assert kernels()
    assert not kernels(implementation="xla")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            dict(bias=np.zeros((8, 8))),
            r"`bias` has shape \(8, 8\).*all devices\) = \(2, 2, 8, 32\)",
        ),
        (dict(mask=np.ones((32, 32), bool)), r"`mask` has shape \(32, 32\).*this device's queries"),
        (dict(mask=masks.blocks(np.ones((2, 2), bool), 4)), r"`layout` .* need \(8, 8\)"),
        (dict(mask=masks.segments(np.zeros(32, int))), r"`ids` has shape \(32,\).*\(2, 8\)"),
        (
            dict(mask=masks.from_function(lambda b, h, q, k: q > k), query_offset=2**31),
            "`query_offset` holds 2147483648",
        ),
    ],
)
def test_arrays_of_the_wrong_extent_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        trace(**options)
