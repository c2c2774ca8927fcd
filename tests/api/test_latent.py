"""Latent attention, whose values are the first channels of its keys."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quantizing
from accuracy import assert_accurate
from caches import over_all_keys, paginate, ragged_problem, run_paged
from compiling import quick_jit
from kernel_choice import chosen_kernels, lowered_marks
from reference import random_array

import jaxflash


def latent_problem(query_lengths, key_lengths, heads, head_size=576, **options):
    """Its keys grow towards the first, which is the order in which a GPU takes them."""
    problem = ragged_problem(
        query_lengths, key_lengths, heads, head_size, key_heads=1, value_size=512, **options
    )
    sizes = np.geomspace(6, 0.1, max(key_lengths))[:, None, None]
    key = (problem.key * sizes).astype(problem.key.dtype)
    return replace(problem, key=key, value=key[..., :512])


def run_latent(problem, page_size, is_ragged=False, **changes):
    return run_paged(problem, page_size, is_ragged, value_pages=None, value_dim=512, **changes)


def run_in_shares(problem, page_size, **changes):
    """A GPU splits no keys unless the page table has room for many."""
    pages = paginate(problem, page_size) | dict(value_pages=None)
    spare = (0, 0), (0, 1100 // page_size)
    pages["page_table"] = np.pad(pages["page_table"], spare, constant_values=-1)
    attend = partial(jaxflash.paged_attention, value_dim=512)
    assert "kTakesShare=True" in lowered_marks(lambda x: attend(**x), pages)
    return run_latent(problem, page_size, page_table=pages["page_table"], **changes)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_values_may_be_the_first_channels_of_the_keys(backend, implementation):
    problem = ragged_problem(
        [2, 1], [150, 65], 16, 576, key_heads=1, value_size=512, implementation=implementation
    )
    problem = replace(problem, value=problem.key[..., :512], is_causal=True)
    assert_accurate(problem, run_latent(problem, 64))


@pytest.mark.parametrize(
    ("sizes", "heads", "page_size", "options"),
    [
        ((576, 512), 128, 16, dict(is_causal=True)),
        (
            (512, 512),
            3,
            1,
            dict(local_window_size=(130, 0), sinks=random_array(3), dtype="float16"),
        ),
        ((448, 384), 4, 5, dict(logits_soft_cap=9.0, reproducible=True)),
    ],
)
def test_latent_tiles_whose_largest_scores_keep_rising(backend, sizes, heads, page_size, options):
    """Hopper takes tiles of 48 from the last. The group that scores them holds no output."""
    lengths = [2 if heads > 64 else 30, 1, 2, 1, 1], [330, 48, 97, 0, 250]
    problem = ragged_problem(*lengths, heads, sizes[0], key_heads=1, value_size=sizes[1], **options)
    key = (problem.key * np.geomspace(9, 0.1, 330)[:, None, None]).astype(problem.key.dtype)
    problem = replace(problem, key=key, value=key[..., : sizes[1]])
    assert_accurate(
        problem, run_paged(problem, page_size, True, value_pages=None, value_dim=sizes[1])
    )


@pytest.mark.parametrize(
    ("queries", "heads", "head_size", "page_size", "options"),
    [
        (1, 16, 576, 64, {}),
        (4, 4, 576, 1, dict(is_causal=True, sinks=random_array(4), dtype="float16")),
        (3, 5, 512, 7, dict(local_window_size=(100, 0), logits_soft_cap=9.0)),
        (2, 8, 576, 16, dict(alibi_slopes=np.float32(2) ** -np.arange(8))),
    ],
)
@pytest.mark.parametrize("longest", [700, 1100], ids=["whole", "in_shares"])
def test_at_most_16_rows(backend, longest, queries, heads, head_size, page_size, options):
    lengths = [queries, 1, queries, 0, queries], [longest, 17, 0, 40, 333]
    problem = latent_problem(*lengths, heads, head_size, **options)
    with chosen_kernels() as names:
        assert_accurate(problem, run_latent(problem, page_size))
    assert backend == "cpu" or names == {"sm80/latent_forward"}


@pytest.mark.parametrize("run", [run_latent, run_in_shares], ids=["whole", "in_shares"])
def test_a_tree_of_drafts_in_16_rows(backend, run):
    """The two teams of warps get equally and unequally many tiles, and one gets none."""
    tree = np.eye(4, dtype=bool) | np.eye(4, k=-2, dtype=bool)
    problem = latent_problem([4] * 4, [700, 4, 20, 333], 4)
    problem = replace(problem, mask=over_all_keys(problem, tree, 4))
    with chosen_kernels() as names:
        assert_accurate(problem, run(problem, 16, mask=tree))
    assert backend == "cpu" or names == {"sm80/latent_forward"}


def test_packed_queries_that_average_16_rows(backend):
    problem = latent_problem([7, 1, 0, 1], [300, 17, 5, 64], 4, is_causal=True)
    assert_accurate(problem, run_latent(problem, 16, is_ragged=True))


@pytest.mark.parametrize("heads", [16, 20])
@pytest.mark.parametrize(
    ("stored", "dtype"), [("int8", "bfloat16"), ("float8_e4m3fn", "bfloat16"), ("int8", "float16")]
)
@pytest.mark.parametrize("longest", [700, 1100], ids=["whole", "in_shares"])
def test_tokens_with_scales(backend, longest, stored, dtype, heads):
    problem = latent_problem([1, 1, 1], [longest, 33, 190], heads, dtype=dtype)
    quantizing.assert_is_over_restored_tokens(problem, stored, 16, is_latent=True, is_ragged=False)


@pytest.mark.parametrize("size", [2.0**-70, 2.0**70])
@pytest.mark.parametrize("stored", ["int8", "float8_e4m3fn"])
def test_queries_beyond_float16s_range_over_8_bit_keys(backend, stored, size):
    """A GPU scores them in float16. One channel is far larger than the rest, in every other row."""
    problem = latent_problem([1, 1], [100, 33], 16, scale=np.float32(0.04 / size))
    query = problem.query.astype(np.float32) * size
    query[..., ::2, 7] *= 100
    problem = replace(problem, query=query.astype(problem.query.dtype))
    quantizing.assert_is_over_restored_tokens(problem, stored, 16, is_latent=True, is_ragged=False)


@pytest.mark.parametrize("heads", [16, 20])
@pytest.mark.parametrize("stored", ["int8", "float8_e4m3fn"])
def test_every_8_bit_number_is_read_exactly(backend, stored, heads):
    channels = np.arange(576).reshape(1, 1, 1, -1)
    numbers = (channels + channels // 256).astype(np.uint8).view(jnp.dtype(stored))  # in both bytes
    numbers = np.where(np.isnan(numbers.astype(np.float32)), numbers[..., :1], numbers)
    pages = jaxflash.Quantized(numbers, np.full((1, 1, 1, 1), 4, np.float32))
    query = np.zeros((1, 1, heads, 576), jnp.bfloat16)
    out = jaxflash.paged_attention(query, pages, None, [[0]], [1], value_dim=512)
    np.testing.assert_array_equal(np.float32(out[0, 0, -1]), 4 * np.float32(numbers[0, 0, 0, :512]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_fixed_scale(backend, dtype):
    problem = latent_problem([2, 2], [300, 65], 8, is_causal=True)
    operands, problem = quantizing.quantized(problem, dtype)
    problem = replace(problem, value=problem.key[..., :512])
    narrow = replace(problem, key=operands["key"].values, value=operands["key"].values)
    pages = paginate(narrow, 32)
    out = run_latent(
        problem,
        32,
        query=operands["query"],
        key_pages=operands["key"]._replace(values=pages["key_pages"]),
        page_table=pages["page_table"],
    )
    quantizing.assert_accurate(problem, out["output"], np.dtype(dtype))


@pytest.mark.parametrize("heads", [1, 9])
@pytest.mark.parametrize(
    "key_lengths",
    [[1500], [0, 0, 600, 0], [300] * 33, [20 * n % 290 for n in range(70)]],
    ids=["one", "mostly_empty", "level", "many"],
)
def test_equal_shares_of_the_keys(backend, key_lengths, heads):
    """A GPU lays all sequences end to end, and gives each block as many keys."""
    problem = latent_problem([2] * len(key_lengths), key_lengths, heads, is_causal=True)
    assert_accurate(problem, run_in_shares(problem, 64))


def test_two_blocks_share_the_keys_of_128_heads(backend):
    """Each brings half of every next tile into L2."""
    problem = ragged_problem([1] * 3, [700, 49, 0], 128, 576, key_heads=1, value_size=512)
    problem = replace(problem, value=problem.key[..., :512])
    assert_accurate(problem, run_in_shares(problem, 16))


def test_drafts_share_a_tile_among_many_heads(backend):
    problem = latent_problem([2, 2], [530, 70], 64, is_causal=True)
    assert_accurate(problem, run_latent(problem, 64))


@pytest.mark.parametrize(
    ("queries", "heads", "options"),
    [
        (1, 16, {}),
        (3, 5, dict(is_causal=True)),
        (2, 8, dict(alibi_slopes=np.float32(2) ** -np.arange(8))),
        (1, 128, dict(is_causal=True)),
        (4, 16, dict(is_causal=True, dtype="float16")),
    ],
)
def test_kernels_that_read_the_lengths_themselves(backend, queries, heads, options):
    problem = latent_problem([queries] * 5, [700, 1, 0, 513, 48], heads, **options)
    assert_accurate(problem, run_in_shares(problem, 16, query_seq_lengths=None))


@pytest.mark.parametrize("heads", [16, 20])
@pytest.mark.parametrize("mapped", ["query", "key_pages"])
def test_vmap_over_one_sequence(backend, mapped, heads):
    """A GPU then finds each operand's entry without dividing."""
    problem = latent_problem([1], [1100], heads)
    flipped = replace(problem, query=-problem.query)
    if mapped == "key_pages":
        flipped = replace(problem, key=-problem.key, value=-problem.value)
    shared = paginate(problem, 16) | dict(value_pages=None, value_dim=512, return_residual=True)
    attend = quick_jit(jax.vmap(lambda x: jaxflash.paged_attention(**shared | {mapped: x})))
    out, residual = jax.device_get(attend(np.stack([shared[mapped], -shared[mapped]])))
    for n, each in enumerate([problem, flipped]):
        assert_accurate(each, dict(output=out[n], residual=residual[n]))


@pytest.mark.parametrize(("heads", "batch"), [(16, 150), (16, 130), (64, 150)])
def test_shares_of_random_lengths(backend, heads, batch):
    """Whatever the lengths, each key is in one part, and each part is merged once. Of 130 nearly
    equal sequences, an H100 cuts none."""
    batch, columns, rng = batch if backend == "gpu" else batch // 30, 96, np.random.default_rng(0)
    pages, query = np.zeros((7, 16, 1, 576), jnp.bfloat16), np.zeros((batch, 1, heads, 576), "f4")
    pages[..., 0, 0] = rng.integers(8, size=(7, 16))
    table = rng.integers(7, size=(batch, columns), dtype=np.int32)
    totals = np.cumsum(np.float64(pages[table, :, 0, 0]).reshape(batch, -1), 1)
    attend = quick_jit(partial(jaxflash.paged_attention, value_dim=512, return_residual=True))
    for _ in range(200 if backend == "gpu" else 2):
        shortest, longest = np.sort(rng.integers(16 * columns + 1, size=2))
        lengths = rng.integers(shortest, longest + 1, batch, np.int32)
        lengths[rng.random(batch) > rng.choice([0.02, 0.3, 0.85, 1])] = 0
        out, lse = jax.device_get(attend(query.astype(pages.dtype), pages, None, table, lengths))
        means = np.where(lengths, totals[np.arange(batch), lengths - 1], 0) / np.maximum(lengths, 1)
        assert (np.rint(np.exp(lse[:, 0].T)) == lengths).all()
        assert (abs(np.float64(out[:, 0, :, 0].T) - means) <= means / 250).all()
