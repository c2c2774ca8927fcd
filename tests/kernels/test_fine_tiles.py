"""The small tiles that a GPU takes for a scattered layout of blocks."""

import mask_recipes as recipes
import numpy as np
import pytest
from accuracy import assert_accurate
from reference import random_array, random_problem

from jaxflash._backends.cuda import fine_tiles


@pytest.fixture
def any_size(monkeypatch):
    """Otherwise only far larger calls would take them."""
    monkeypatch.setattr(fine_tiles, "_LEAST_SCORES", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, (192, 64)])
@pytest.mark.parametrize("share", [0.2, 0.95])
def test_small_blocks_in_either_size_of_tile(any_size, size, share):
    rows = -(-700 // np.ravel(size)[0])
    layout = np.random.default_rng(0).random((4, rows, 11)) < share
    assert_accurate(
        random_problem(2, 700, 4, 128, mask=recipes.blocks(layout, size), is_causal=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [40, 64, 96])
@pytest.mark.parametrize("reproducible", [False, True])
def test_small_tiles_with_groups_lengths_and_sinks(any_size, dim, reproducible):
    layout = np.random.default_rng(0).random((6, 11, 15)) < 0.2
    lengths = dict(
        query_seq_lengths=np.int32([700, 333]), key_value_seq_lengths=np.int32([901, 650])
    )
    options = dict(
        mask=recipes.blocks(layout, 64), sinks=random_array(6), reproducible=reproducible
    )
    assert_accurate(
        random_problem(2, 700, 6, dim, key_length=950, key_heads=2, **lengths, **options)
    )


@pytest.mark.parametrize(
    "tiles", [fine_tiles.FORWARD, fine_tiles.BACKWARD], ids=lambda x: x.pass_name
)
def test_small_tiles_are_for_scattered_layouts(on_cpu, tiles):
    scattered = np.random.default_rng(0).random((2, 33, 33)) < 0.1
    assert fine_tiles._is_scattered(scattered, tiles)
    assert not fine_tiles._is_scattered(np.tri(33, dtype=bool), tiles)
