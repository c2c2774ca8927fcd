"""Masks of integers, and of the shapes that tokenizers and models give."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, make_step
from caches import run_paged
from compiling import quick_jit
from reference import random_array, random_problem
from refusals import trace

from jaxflash import _values, masks

pytestmark = pytest.mark.usefixtures("on_cpu")

SHOWN = random_array(2, 1, 5, 7) > 0


def test_a_tokenizers_mask_hides_padding_whatever_that_holds(backend):
    attention_mask = np.int64([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    problem = random_problem(2, 5, 2, 8, mask=attention_mask[:, None, None] == 1)
    step, arguments = make_step(problem)
    is_padding = attention_mask[..., None, None] == 0
    for name in "key", "value":
        arguments[name] = np.where(is_padding, np.nan, arguments[name]).astype(problem.key.dtype)
    results = quick_jit(step)(arguments | {"mask": attention_mask[:, None, None]})
    assert_accurate(problem, jax.device_get(results))


@pytest.mark.parametrize(
    "integers",
    [
        SHOWN.astype(jnp.uint4),
        SHOWN * np.uint8(254),
        SHOWN * np.int64(2**32),
        SHOWN * np.uint64(2**63),
        (SHOWN * np.int64(2**40)).tolist(),
    ],
    ids=["uint4", "even", "int64", "uint64", "list"],
)
def test_any_positive_integer_shows_a_score(integers):
    """The masks go through `jit`, which would wrap integers of 64 bits."""
    made = masks.prefix(7) & integers, integers | masks.prefix(0), masks.blocks(integers, 1)
    for dense in _write_out(made):
        np.testing.assert_array_equal(dense, SHOWN)


@jax.jit
def _write_out(made):
    return [mask.to_dense(5, 7) for mask in made]


def test_a_jax_array_keeps_its_64_bits_and_its_negative_entries_hide():
    with jax.enable_x64(True):
        integers = jnp.asarray(np.where(SHOWN, 2**32, -(2**32)))
    np.testing.assert_array_equal((masks.prefix(7) & integers).to_dense(5, 7), SHOWN)


def test_a_tree_of_integers():
    problem = random_problem(2, 5, 2, 8, key_length=9)
    tree = SHOWN[..., :5]
    assert_same_bits(run_paged(problem, 4, mask=3 * tree), run_paged(problem, 4, mask=tree))


@pytest.mark.parametrize("integers", [[[0, -10000]], ~np.int32([[0, 1]]), -np.int64([[0, 2**32]])])
def test_negative_integers_on_the_host_are_refused(integers):
    message = rf"holds {np.min(integers)}, .*as `bias`.* == 0`"
    with pytest.raises(ValueError, match=f"`mask` {message}"):
        trace(mask=integers)
    with pytest.raises(ValueError, match=f"`layout` {message}"):
        masks.blocks(integers, 4)


@pytest.mark.parametrize(
    ("shape", "batch", "offers"),
    [
        ((2, 9, 11), (2,), ["mask[:, None]"]),
        ((2, 1, 11), (2,), ["mask[:, None]"]),
        ((2, 11), (2,), ["mask[:, None, None]"]),
        ((2, 9, 11), (3, 2), ["mask[:, None]"]),
        ((3, 2, 9, 11), (3, 2), ["mask[:, :, None]"]),
        ((3, 2, 11), (3, 2), ["mask[:, :, None, None]"]),
        ((2, 9, 11), (), []),
        ((3, 11), (2,), []),
        ((10,), (2,), []),
    ],
    ids=str,
)
def test_the_error_offers_the_axes_that_make_a_mask_fit(shape, batch, offers):
    with pytest.raises(ValueError, match="does not broadcast") as raised:
        _values.check_broadcast("mask", shape, (*batch, 6, 9, 11), "the scores' axes")
    assert re.findall("pass `(.*?)`", str(raised.value)) == offers


def test_a_tokenizers_mask_as_it_is_gets_that_offer():
    with pytest.raises(ValueError, match=r"\(batch, keys\), pass `mask\[:, None, None\]`"):
        trace(mask=np.ones((2, 11), np.int64))
