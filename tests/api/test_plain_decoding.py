"""Decoding with no mask but a causal one, where GPU kernels read `kv_lengths` as it was given."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate
from caches import ragged_problem, run_paged
from compiling import quick_jit
from kernel_choice import lowered_marks
from reference import random_array

import jaxflash

LATENT = dict(value_pages=None, value_dim=512)


@pytest.mark.parametrize(
    ("queries", "page_size", "options"),
    [
        (1, 1, {}),
        (3, 16, dict(is_causal=True, dtype="float16")),
        (2, 64, dict(alibi_slopes=np.float32([0.5, 0.1, 0.01, 0]), logits_soft_cap=5.0)),
        (2, 5, dict(is_causal=True, dtype="float32")),
        (4, 16, dict(is_causal=True, reproducible=True)),
    ],
)
def test_grouped_heads(backend, queries, page_size, options):
    problem = ragged_problem([queries] * 5, [1300, 1, 0, 513, 48], **options)
    assert_accurate(problem, run_paged(problem, page_size, query_seq_lengths=None))


@pytest.mark.parametrize("in_axes", [(0, None, None, None), (None, 0, None, 0), (0, None, 0, 0)])
@pytest.mark.parametrize("head_size", [64, 576])
def test_vmap_shares_what_it_does_not_map(backend, head_size, in_axes):
    def attend(query, pages, table, lengths):
        values = LATENT if head_size == 576 else dict(value_pages=pages)
        return jaxflash.paged_attention(
            query, pages, page_table=table, kv_lengths=lengths, **values
        ).astype("f4")

    table = np.random.default_rng(0).integers(9, size=(2, 3, 80), dtype=np.int32)
    table[1, 2, 40] = -1
    query, pages = (
        random_array(2, *x, head_size, dtype=jnp.bfloat16) for x in [(3, 1, 8), (9, 16, 1)]
    )
    stacks = query, pages, table, np.int32([[1280, 7, 900], [600, 1281, 1100]])
    items = [
        [x[0 if axis is None else n] for x, axis in zip(stacks, in_axes, strict=True)]
        for n in (0, 1)
    ]
    mapped = (x[0] if axis is None else x for x, axis in zip(stacks, in_axes, strict=True))
    alone = quick_jit(attend)
    expected = [alone(*x) for x in items]
    np.testing.assert_allclose(quick_jit(jax.vmap(attend, in_axes))(*mapped), expected, atol=8e-3)


@pytest.mark.parametrize(
    ("query_shape", "page_size", "options", "reads_lengths"),
    [
        ((1, 16, 576), 64, LATENT, True),
        ((2, 128, 576), 16, LATENT | dict(is_causal=True), True),
        ((3, 128, 576), 16, LATENT, False),
        ((1, 16, 576), 8, LATENT, False),
        ((4, 8, 128), 8, dict(is_causal=True), True),
        ((1, 8, 128), 64, dict(num_splits=1), False),
        ((1, 8, 128), 64, dict(local_window_size=(None, 3)), False),
        ((1, 8, 128), 64, dict(mask=jaxflash.masks.window(900, 0)), False),
        ((1, 8, 128), 64, dict(query_offset=7, is_causal=True), False),
        ((1, 8, 128), 64, dict(query_seq_lengths=np.int32([1, 0])), False),
        ((1, 8, 128), 64, dict(sinks=np.zeros(8)), False),
    ],
)
def test_which_calls_those_are(query_shape, page_size, options, reads_lengths):
    shapes = (2, *query_shape), (9, page_size, 1, query_shape[-1])
    query, pages = (jnp.zeros(x, jnp.bfloat16) for x in shapes)
    given = dict(
        value_pages=pages, page_table=np.zeros((2, 256), "i4"), kv_lengths=np.int32([9, 5])
    )
    marks = lowered_marks(partial(jaxflash.paged_attention, **given | options), query, pages)
    assert ("kReadsLengths=True" in marks) == reads_lengths


@pytest.mark.gpu
def test_xla_then_launches_nothing_of_its_own():
    query, pages = (jnp.zeros(x, jnp.bfloat16) for x in [(2, 1, 8, 64), (9, 16, 1, 64)])
    arguments = query, pages, pages, np.zeros((2, 256), "i4"), np.int32([9, 5])
    attend = jax.jit(jaxflash.paged_attention)
    assert " fusion(" not in attend.lower(*arguments).compile().as_text()
    assert " fusion(" in attend.lower(*arguments, sinks=np.zeros(8)).compile().as_text()
