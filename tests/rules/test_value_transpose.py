"""The output is linear in the value, also where it comes from `jax.jvp` along the query."""

from functools import partial

import jax
import numpy as np
from layers import assert_same, normal

import jaxflash

QUERY, VALUE, D_OUT = (normal(1, 5, 2, 8, seed=seed) for seed in range(3))


def output_of_jvp(value):
    attend = partial(jaxflash.dot_product_attention, key=QUERY, value=value)
    return jax.jvp(attend, [QUERY], [QUERY])[0]


def test_the_output_of_jvp_can_be_transposed(on_cpu):
    weights = np.exp(np.einsum("btnh,bsnh->bnts", QUERY, QUERY) / 8**0.5)
    expected = np.einsum("bnts,btnh->bsnh", weights / weights.sum(-1, keepdims=True), D_OUT)
    (found,) = jax.jit(jax.linear_transpose(output_of_jvp, VALUE))(D_OUT)
    assert_same(found, expected.astype(np.float32))
