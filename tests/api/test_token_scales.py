"""8-bit caches from `empty_pages`, in which each token's head has its own scale."""

from functools import partial

import accuracy
import jax
import jax.numpy as jnp
import mask_recipes
import numpy as np
import pytest
from caches import ragged_problem
from compiling import quick_jit
from kernel_choice import lowered_marks
from quantizing import assert_is_over_restored_tokens, filled, restored
from reference import random_array

import jaxflash
from jaxflash._backends.cuda.work import widening

FP8 = "float8_e4m3fn"
in_both_formats = pytest.mark.parametrize("stored", ["int8", FP8])


def half_steps(stored, tokens):
    """The most by which rounding to the format may move each element."""
    largest = abs(tokens).max(-1, keepdims=True)
    return largest / 254 if stored == "int8" else np.maximum(abs(tokens) / 16, largest / 448 / 1024)


@in_both_formats
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_tokens_of_any_size_come_back_within_the_rounding(backend, stored, dtype):
    sizes = np.geomspace(1e-3, 1e3, 48 * 2).reshape(2, 48).T.reshape(3, 16, 2, 1)
    tokens = (random_array(3, 16, 2, 64) * sizes).astype(dtype).astype(np.float32)
    tokens[0, 5], tokens[..., 7] = 0, 0
    cache = filled(stored, tokens)
    assert (abs(restored(cache) - tokens) <= 1.001 * half_steps(stored, tokens)).all()

    own_token = jaxflash.masks.window(0, 0)
    attend = quick_jit(lambda *x: jaxflash.paged_attention(*x, mask=own_token))
    out = attend(np.zeros((1, 48, 2, 64), dtype), cache, cache, np.arange(3)[None], 48)
    out, info = np.asarray(out, np.float32).reshape(tokens.shape), jnp.finfo(dtype)
    rounding = 0.6 * float(info.eps) * abs(out) + float(info.smallest_subnormal)
    assert (abs(out - restored(cache)) <= rounding).all()
    assert (out[tokens == 0] == 0).all()


@pytest.mark.parametrize(
    ("stored", "dtype", "head_size", "page_size", "options"),
    [
        ("int8", "bfloat16", 128, 16, dict(local_window_size=(150, 0))),
        ("int8", "float16", 72, 1, dict(logits_soft_cap=9.0, sinks=random_array(4))),
        ("int8", "float32", 32, 3, dict(precision="highest")),
        ("int8", "bfloat16", 576, 64, dict(key_heads=1, value_size=512)),
        ("int8", "float32", 1024, 16, {}),  # which a small GPU reads from global memory
        (FP8, "bfloat16", 64, 16, dict(value_size=48)),
        (
            FP8,
            "float32",
            32,
            5,
            dict(implementation="xla", precision="highest", local_window_size=(150, 0)),
        ),
    ],
)
def test_attention_is_that_over_the_restored_tokens(
    backend, stored, dtype, head_size, page_size, options
):
    lengths = [70, 1, 0, 4], [70, 300, 9, 131]
    problem = ragged_problem(*lengths, head_size=head_size, dtype=dtype, is_causal=True, **options)
    assert_is_over_restored_tokens(problem, stored, page_size, is_latent=head_size == 576)


@pytest.mark.parametrize(
    ("stored", "dtype", "sizes", "page_size", "options"),
    [
        ("int8", "bfloat16", (128, 128), 16, dict(is_causal=True)),
        (FP8, "float16", (72, 40), 3, dict(local_window_size=(150, 0), sinks=random_array(8))),
    ],
)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_long_prefill(backend, stored, dtype, sizes, page_size, options, is_ragged):
    """A GPU first widens the tokens that it reads, into arrays of its own."""
    lengths = [260, 1, 0, 200], [700, 300, 9, 200]
    problem = ragged_problem(*lengths, 8, sizes[0], value_size=sizes[1], dtype=dtype, **options)
    assert_is_over_restored_tokens(problem, stored, page_size, is_ragged=is_ragged)


@pytest.mark.parametrize(
    "lengths",
    [
        ([260, 1, 300, 0, 270], [700, 300, 400, 9, 900]),  # the last finds no room
        ([200, 200, 200, 200, 31], [700, 300, 400, 200, 900]),  # none is long enough
        ([260, 290, 0, 0, 281], [260, 300, 0, 0, 900]),  # all are
        ([260, 1, 300, 0, 270], [0, 1, 100, 9, 200]),  # with too few keys to split them
    ],
)
def test_packed_prefills_share_a_copy_of_limited_size(backend, monkeypatch, lengths):
    monkeypatch.setattr(widening, "_MOST_BYTES", 0)
    monkeypatch.setattr(widening, "_MOST_QUERIES", 1)
    problem = ragged_problem(*lengths, 8, 64, is_causal=True, mask=mask_recipes.chunks(500))
    assert_is_over_restored_tokens(problem, "int8", 16)


@pytest.mark.parametrize(
    ("tokens", "sequences", "is_widened"), [(300, 4, True), (300, 200, False), (300, 0, False)]
)
def test_only_a_packed_call_that_may_hold_a_prefill_makes_a_copy(tokens, sequences, is_widened):
    cache, query = (
        jaxflash.empty_pages((4, 16, 2, 64), "int8"),
        jnp.ones((tokens, 8, 64), "bfloat16"),
    )
    table, offsets = np.zeros((sequences, 4096), np.int32), np.arange(sequences + 1)
    attend = partial(jaxflash.paged_attention, cu_seqlens_q=offsets)
    marks = lowered_marks(attend, query, cache, cache, table, 1)
    assert ("widen_chosen" in marks) == is_widened


@in_both_formats
def test_a_token_that_is_not_finite_or_a_missing_page_spoils_only_its_sequence(backend, stored):
    tokens = random_array(6, 8, 1, 16).astype(np.float32)
    tokens[1, 2, 0, 5], tokens[2, 0, 0, 0] = np.inf, np.nan
    table, start = np.int32([[0], [1], [2], [-1], [4], [5]]), np.int32([0, 0, 0, 0, -1, 0])

    @quick_jit
    def step(tokens, table, start):
        pages = jaxflash.write_pages(
            jaxflash.empty_pages(tokens.shape, stored), tokens, table, start
        )
        return jaxflash.paged_attention(jnp.ones((6, 1, 2, 16), "bfloat16"), pages, pages, table, 7)

    is_nan = np.isnan(np.asarray(step(tokens, table, start), np.float32)).reshape(6, -1)
    assert is_nan.all(1).tolist() == is_nan.any(1).tolist() == [False, *[True] * 4, False]


def test_an_fp8_query_means_what_it_stands_for(backend):
    cache, table = filled("int8", random_array(2, 16, 2, 32).astype("f4")), np.int32([[1, 0]])
    query = jaxflash.Quantized(random_array(1, 3, 4, 32).astype(FP8), np.float32(2))
    attend = quick_jit(lambda x: jaxflash.paged_attention(x, cache, cache, table, 30))
    accuracy.assert_same_bits(attend(query), attend(restored(query).astype("bfloat16")))


def test_vmap_over_the_scales_alone(backend):
    cache, query = filled("int8", random_array(2, 4, 1, 16).astype("f4")), random_array(1, 2, 2, 16)

    def attend(scale):
        pages = cache._replace(scale=scale)
        return jaxflash.paged_attention(query.astype("f4"), pages, pages, np.int32([[1, 0]]), 7)

    scales = np.stack([cache.scale, 2 * cache.scale[::-1]])
    each = np.stack([*map(quick_jit(attend), scales)])
    np.testing.assert_allclose(quick_jit(jax.vmap(attend))(scales), each, rtol=1e-5, atol=1e-6)


def test_wider_caches_are_plain_zeros():
    pages = jaxflash.empty_pages((2, 3, 4, 1, 8), jnp.bfloat16)
    accuracy.assert_same_bits(np.asarray(pages), np.zeros((2, 3, 4, 1, 8), jnp.bfloat16))
