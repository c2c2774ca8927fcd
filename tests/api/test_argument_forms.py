"""The less usual forms of an argument mean the same in every function that takes it."""

import functools

import jax
import numpy as np
import pytest
from reference import random_array

import jaxflash
from jaxflash import masks

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_a_ring_reads_a_layout_by_key_head_where_shards_cut_its_blocks():
    """Head 0 of the keys shows only the first block, and head 1 only the last."""
    layout = np.zeros((2, 3, 3), bool)
    layout[0, :, 0] = layout[1, :, 2] = True
    query, key = np.zeros((2, 5, 4, 1), np.float32), np.zeros((2, 5, 2, 1), np.float32)
    value = key + np.arange(10, dtype=np.float32).reshape(2, 5, 1, 1)
    attend = functools.partial(jaxflash.ring_attention, mask=masks.blocks(layout, 4), axis_name="n")
    out = jax.jit(jax.vmap(attend, axis_name="n"))(query, key, value)
    np.testing.assert_allclose(out.reshape(10, 4), [[1.5, 1.5, 8.5, 8.5]] * 10, rtol=1e-6)


@pytest.mark.parametrize("offset", [[2**31], np.array([0, -(2**40)]), np.array([[2**30], [0]])])
def test_a_far_offset_is_refused_with_several_batch_axes(offset):
    x = np.zeros((2, 2, 4, 1, 8), np.float32)
    with pytest.raises(ValueError, match=r"`query_offset` holds .* needs the exact position"):
        jaxflash.dot_product_attention(x, x, x, alibi_slopes=[1.0], query_offset=offset)


def test_far_positions_on_the_host_saturate_with_several_batch_axes():
    x = np.ones((2, 2, 4, 1, 1), np.float32)
    far = dict(query_offset=np.array([2**32, -(2**32)]), key_value_seq_lengths=[2**32])
    out = jaxflash.dot_product_attention(x, x, x, is_causal=True, **far)
    np.testing.assert_array_equal(out[..., 0, 0], [[[1] * 4, [0] * 4]] * 2)


def test_a_page_table_may_be_a_list_of_traced_rows():
    new = random_array(1, 3, 1, 8, dtype=np.float32)

    @jax.jit
    def write_and_attend(row):
        pages = jaxflash.write_pages(np.zeros((3, 2, 1, 8), np.float32), new, [row], 0)
        return jaxflash.paged_attention(0 * new, pages, pages, [row], [3])

    mean = np.broadcast_to(new.mean(1, keepdims=True), new.shape)
    np.testing.assert_allclose(write_and_attend(np.array([2, 0])), mean, atol=1e-6)


def test_an_axis_number_is_refused_as_a_name():
    x = np.zeros((1, 4, 1, 8), np.float32)
    with pytest.raises(ValueError, match="`axis_name` is 1, but no such axis is mapped here"):
        jaxflash.ring_attention(x, x, x, axis_name=1)
