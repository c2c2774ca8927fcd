"""Calls lower where JAX is set to raise on any implicit promotion of rank or dtype."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import make_step
from listing import ROUTES, forced
from option_draws import problem_with_every_option

import jaxflash


def test_jax_may_forbid_promotions_of_rank_and_dtype():
    problem = problem_with_every_option()
    step, arguments = make_step(replace(problem, implementation="xla"))

    def the_rest(x):
        mask = jaxflash.masks.from_function(lambda b, h, q, k: k < q).classify(8)
        pages = jaxflash.write_pages(jaxflash.quantize(x), x, [[0], [1]], 0)
        attended = jaxflash.paged_attention(x, pages, pages, [[0], [1]], 8, mask=mask)
        return attended, (mask | jaxflash.masks.causal()).to_dense(8)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jax.jit(step).lower(arguments)
        jax.jit(the_rest).lower(problem.query)


def with_lists(x, ids, **options):
    lists = jaxflash.top_keys(x, x[:, :, :1], x[..., 0], k=4, is_causal=True, segment_ids=ids)
    target = jaxflash.sparse_weights(x, x, lists, is_causal=True, segment_ids=ids)
    scores = jaxflash.indexer_scores(x, x[:, :, :1], x[..., 0], lists)
    out = jaxflash.sparse_attention(x, x, x, lists, is_causal=True, segment_ids=ids, **options)
    return out.astype(np.float32).sum() + (target * scores).sum()


def with_listed_pages(x, ids):
    pages = jaxflash.write_pages(jaxflash.empty_pages(x.shape, np.int8), x, [[0], [1]], 0)
    lists = ids[..., None, None]
    return jaxflash.paged_attention(x, pages, pages, [[0], [1]], 8, indices=lists, block_size=2)


def in_a_ring(x, ids):
    options = dict(is_causal=True, return_max_logit=True, mask=jaxflash.masks.chunks(100))

    def attend(x, ids):
        return jaxflash.ring_attention(x, x, x, axis_name="ring", segment_ids=ids, **options)[0]

    halves = jnp.stack([x, x]), jnp.stack([ids, ids])
    return jax.vmap(attend, axis_name="ring")(*halves).astype(np.float32).sum()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "route"),
    [
        *((jax.grad(with_lists), route) for route in ROUTES),
        (jax.grad(functools.partial(with_lists, block_size=64)), "gather"),
        (jax.grad(functools.partial(with_lists, implementation="xla")), "gather"),
        (with_listed_pages, "gather"),
        (jax.grad(in_a_ring), "gather"),
    ],
)
def test_lists_and_rings_need_no_promotions_either(hopper, no_compiler, platform, function, route):
    shapes = jax.ShapeDtypeStruct((2, 300, 2, 64), "bfloat16"), np.zeros((2, 300), np.int32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), forced(route):
        jax.jit(function).trace(*shapes).lower(lowering_platforms=(platform,))
