"""`jaxflash.masks` as values: written out, combined, and passed through JAX's transformations."""

import functools
import itertools
import operator
import pickle
from dataclasses import replace

import jax
import mask_recipes as recipes
import numpy as np
import pytest
from accuracy import assert_accurate, make_step, options_of
from compiling import quick_jit
from reference import random_array, random_problem
from refusals import trace, trace_packed

import jaxflash
from jaxflash import masks

pytestmark = pytest.mark.usefixtures("on_cpu")

QUERIES, KEYS = 11, 14
QUERY_IDS = np.array([[0, 0, 1, 1, 1, -1, 0, 2, 2, -3, 5], [7] * 11])
KEY_IDS = np.array([0, 1, 1, 0, -1, 2, 2, 7, 7, -3, 0, 1, 2, 7])
ARRAY = random_array(2, 1, QUERIES, KEYS) > 0
BLOCKS = recipes.blocks(random_array(3, 3, 4) > 0, 4)
SEGMENTS = recipes.segments((QUERY_IDS, KEY_IDS))
PREFIX = recipes.prefix(np.array([3, 9]))

RECIPES = {
    "causal": recipes.causal(),
    "window": recipes.window(3, 1),
    "open_window": recipes.window(-2, None),
    "chunks": recipes.chunks(4),
    "prefix": recipes.prefix(5),
    "prefix_for_each_example": PREFIX,
    "segments": SEGMENTS,
    "blocks": BLOCKS,
    "oblong_blocks": recipes.blocks(random_array(2, 1, 6, 3) > 0, (2, 5)),
    "prefix_language_model": recipes.causal() | PREFIX,
    "two_windows": recipes.window(5, 0) & recipes.window(2, 2) | recipes.window(-4, 5),
    "nested": (BLOCKS | recipes.chunks(3)) & (SEGMENTS | recipes.array(ARRAY)) & recipes.causal(),
    "negated_segments": ~SEGMENTS,
    "negated_everything": ~recipes.window(None, None) | ~recipes.causal(),
    "array_first": recipes.array(ARRAY) & recipes.causal() | PREFIX,
}


def problem_for(recipe, **options):
    return random_problem(2, QUERIES, 3, 8, key_length=KEYS, mask=recipe, **options)


@pytest.mark.parametrize("name", RECIPES)
def test_to_dense(name):
    for offset in (0, -5, "end", np.array([2, -1])):
        dense = RECIPES[name].build(masks).to_dense(QUERIES, KEYS, query_offset=offset)
        expected = problem_for(RECIPES[name], query_offset=offset).visible()
        assert dense.dtype == bool and dense.shape[1:] == expected.shape[1:]
        np.testing.assert_array_equal(np.broadcast_to(dense, expected.shape), expected)
        negated = (~RECIPES[name]).build(masks).to_dense(QUERIES, KEYS, query_offset=offset)
        np.testing.assert_array_equal(negated, ~np.asarray(dense))


@pytest.mark.parametrize("name", RECIPES)
def test_attention_under_each_mask(name):
    assert_accurate(problem_for(RECIPES[name], query_offset=np.array([2, -5])))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_attention_under_a_negated_combination(backend, implementation):
    by_head = recipes.array(random_array(3, QUERIES, KEYS) > -1)
    mask = ~(RECIPES["nested"] | PREFIX & by_head | recipes.window(1, 0))
    assert_accurate(problem_for(mask, query_offset="end", implementation=implementation))


def test_negation_survives_a_pickle_and_jit_and_undoes_itself():
    recipe = RECIPES["nested"] | RECIPES["two_windows"] & PREFIX
    loaded = pickle.loads(pickle.dumps(~recipe.build(masks)))
    dense = jax.jit(lambda mask: (~mask).to_dense(QUERIES, KEYS))(loaded)
    np.testing.assert_array_equal(dense, problem_for(recipe).visible())


@pytest.mark.parametrize("offset", [1 - 2**30, 0, 2**30 - 1])
def test_a_negated_window_is_exact_at_the_extremes(offset):
    for left, right in itertools.product([-(2**31), -2, 2**31 - 1], repeat=2):
        mask = masks.window(jax.numpy.int32(left), jax.numpy.int32(right))
        shown, hidden = (x.to_dense(4, query_offset=offset) for x in (mask, ~mask))
        np.testing.assert_array_equal(hidden, ~np.asarray(shown))


def test_the_most_parts_that_one_call_takes():
    diagonals = [recipes.window(n, -n) for n in range(-15, 16, 2)]
    assert_accurate(problem_for(functools.reduce(operator.or_, diagonals)))


def test_to_dense_is_square_by_default():
    dense = (masks.window(1, 0) | masks.prefix(1)).to_dense(4)
    assert dense.tolist() == [[[[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]]]]


def test_to_dense_refuses_a_batch_or_heads_that_the_mask_does_not_fit():
    with pytest.raises(ValueError, match=r"`lengths` has shape \(3,\).* = \(2,\)"):
        masks.prefix([1, 2, 3]).to_dense(4, batch=2)
    with pytest.raises(ValueError, match=r"`layout` has shape \(3, 1, 1\).* = \(1, 2, 1, 1\)"):
        masks.blocks(np.ones((3, 1, 1), bool), 4).to_dense(4, heads=2)


def test_lists_of_ids_are_a_pair_in_a_tuple_and_rows_in_a_list():
    first, second = [0, 1], [1, 1]
    assert masks.segments((first, second)).to_dense(2).tolist() == [[[[0, 0], [1, 1]]]]
    assert masks.segments([first, second]).to_dense(2).shape == (2, 1, 2, 2)


@pytest.mark.parametrize("size", [-1, (-1, -1), [-1, 0], np.array([2, -3])], ids=str)
def test_a_window_that_is_known_to_be_empty_is_refused(size):
    """-1 is how FlashAttention leaves a side open."""
    left, right = np.broadcast_to(size, 2)
    message = rf", \({left}, {right}\), hides every key.*pass None"
    with pytest.raises(ValueError, match=f"`local_window_size`{message}"):
        trace(local_window_size=size)
    with pytest.raises(ValueError, match=f"`left` and `right`{message}"):
        masks.window(left, right)


@pytest.mark.parametrize("call", [trace, trace_packed])
def test_a_function_in_place_of_a_mask_is_refused(call):
    with pytest.raises(TypeError, match=r"`mask` is the function causal.*Call it.*from_function"):
        call(mask=masks.causal)


@pytest.mark.parametrize("combine", [operator.and_, operator.or_])
@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray])
def test_an_array_may_stand_on_either_side(combine, convert):
    expected = combine(ARRAY, np.tri(QUERIES, KEYS, dtype=bool))

    def both_orders(array):
        return combine(array, masks.causal()), combine(masks.causal(), array)

    for mask in both_orders(convert(ARRAY)) + jax.jit(both_orders)(ARRAY):
        assert isinstance(mask, masks.Mask)
        np.testing.assert_array_equal(mask.to_dense(QUERIES, KEYS), expected)


def varying_recipe(seed):
    blocks = recipes.blocks(random_array(3, 4, seed=seed) > 0, 4)
    segments = recipes.segments((np.roll(QUERY_IDS, seed), KEY_IDS))
    return (blocks | recipes.window(seed, 1) & segments) | recipes.prefix(seed) & recipes.chunks(6)


@pytest.mark.parametrize("transformation", ["jit", "vmap", "scan"])
def test_masks_are_pytrees(transformation):
    problem, traces = problem_for(None), []
    items = [varying_recipe(seed) for seed in range(3)]
    built = [recipe.build(masks) for recipe in items]
    stacked = jax.tree.map(lambda *x: np.stack(x), *built)

    def attend(mask):
        traces.append(mask)
        output = jaxflash.dot_product_attention(
            problem.query, problem.key, problem.value, mask=mask
        )
        return output, mask.to_dense(QUERIES, KEYS)

    if transformation == "jit":
        outputs, denses = zip(*map(jax.jit(attend), built), strict=True)
    elif transformation == "vmap":
        outputs, denses = jax.vmap(attend)(stacked)
    else:
        outputs, denses = jax.lax.scan(lambda _, mask: (None, attend(mask)), None, stacked)[1]
    assert len(traces) == 1
    for recipe, output, dense in zip(items, outputs, denses, strict=True):
        np.testing.assert_array_equal(dense, replace(problem, mask=recipe).visible())
        assert_accurate(replace(problem, mask=recipe), {"output": np.asarray(output)})


def test_a_layout_for_each_key_head(backend):
    layout = random_array(2, 3, 3) > -0.5
    problem = random_problem(1, 40, 6, 16, key_heads=2)
    written = replace(problem, mask=np.kron(layout, np.ones((3, 16, 16), bool))[:, :40, :40])
    mask = masks.blocks(layout, 16)
    step, arguments = make_step(problem, options=options_of(problem) | dict(mask=mask))
    assert_accurate(written, jax.device_get(quick_jit(step)(arguments)))
    np.testing.assert_array_equal(mask.to_dense(40, 40, heads=6)[0], written.mask)
    with pytest.raises(ValueError, match=r"`layout` has shape .* heads or key heads"):
        mask.to_dense(40, 40, heads=5)
