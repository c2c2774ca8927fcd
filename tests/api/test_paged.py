"""`paged_attention` against dense attention on the same tokens."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import mask_recipes
import meshes
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits
from caches import over_all_keys, paginate, ragged_problem, run_paged, run_traced
from compiling import quick_jit
from jax import P
from reference import random_array

import jaxflash

on_both_routes = pytest.mark.parametrize("implementation", [None, "xla"])

attend = quick_jit(jaxflash.paged_attention, static_argnames=("reproducible", "implementation"))


@pytest.mark.parametrize(
    ("page_size", "dtype", "implementation"),
    [
        (1, "bfloat16", None),
        (3, "float32", None),
        (16, "float16", None),
        (64, "bfloat16", None),
        (256, "bfloat16", None),
        (3, "bfloat16", "xla"),
    ],
)
def test_shuffled_and_shared_pages(backend, page_size, dtype, implementation):
    lengths = [300, 280, 129, 0]
    problem = ragged_problem(
        [3, 3, 1, 2], lengths, dtype=dtype, is_causal=True, implementation=implementation
    )
    for x in (problem.key, problem.value):
        x[1, :256] = x[0, :256]
    table = paginate(problem, page_size)["page_table"]
    assert table[0, 0] == table[1, 0] != table[2, 0]
    assert_accurate(problem, run_paged(problem, page_size))


OPTIONS = {
    "causal": {"is_causal": True},
    "scores": {
        "scale": np.array(0.3, np.float32),
        "local_window_size": (70, 2),
        "logits_soft_cap": 5.0,
        "alibi_slopes": np.float32([0.5, 0.1, 0.01, 0]),
        "sinks": random_array(4),
    },
    "positions": {
        "query_offset": np.int32([0, 100, 7, 3, -1]),
        "mask": mask_recipes.chunks(48) | mask_recipes.prefix(np.int32([1, 2, 3, 4, 0])),
    },
}


@pytest.mark.parametrize(
    ("options", "implementation"), [*((name, None) for name in OPTIONS), ("scores", "xla")]
)
def test_one_call_mixes_prefill_speculation_and_decoding(backend, options, implementation):
    lengths = [70, 33, 0, 4, 1], [70, 200, 9, 131, 150]
    problem = ragged_problem(
        *lengths, value_size=24, implementation=implementation, **OPTIONS[options]
    )
    assert_accurate(problem, run_paged(problem, 16, is_ragged=True))


@pytest.mark.parametrize(
    ("dtype", "precision", "head_size", "page_size"),
    [
        ("bfloat16", None, 72, 8),
        ("float16", None, 256, 48),
        ("bfloat16", None, 20, 5),
        ("float32", "highest", 64, 16),
        ("float32", None, 576, 2),
    ],
)
def test_other_sizes_and_dtypes(backend, dtype, precision, head_size, page_size):
    options = dict(dtype=dtype, precision=precision, is_causal=True)
    problem = ragged_problem([45, 1], [300, 530], 6, head_size, **options)
    assert_accurate(problem, run_paged(problem, page_size, is_ragged=True))


@pytest.mark.parametrize(
    ("shape", "is_ragged", "implementation"),
    [
        ((4, 4, 40, 40), False, None),
        ((40, 1), False, None),
        ((4, 1, 35, 35), True, None),
        ((4, 1, 35), True, "xla"),
    ],
)
def test_an_array_masks_only_the_new_tokens(backend, shape, is_ragged, implementation):
    tree = random_array(*shape) > 0
    problem = ragged_problem(
        [40, 7, 1, 9], [150, 131, 1, 5], local_window_size=(99, 30), implementation=implementation
    )
    problem = replace(problem, mask=over_all_keys(problem, tree, max(shape[-2:])))
    assert_accurate(problem, run_paged(problem, 16, is_ragged, mask=tree))


@pytest.mark.parametrize(
    ("shape", "is_ragged", "implementation"),
    [
        ((4, 1, 9, 45), False, None),
        ((1, 12), False, None),
        ((3, 40), True, None),
        ((3, 7), True, "xla"),
    ],
)
def test_more_columns_cover_drafts_that_are_cached(backend, shape, is_ragged, implementation):
    """One sequence has fewer cached tokens than that, and one more new tokens than 3."""
    tree, size = random_array(*shape) > 0, shape[-2] if is_ragged else 9
    problem = ragged_problem([9, 2, 1, 3], [150, 131, 3, 64], implementation=implementation)
    problem = replace(problem, mask=over_all_keys(problem, tree, size, shape[-1] - size))
    assert_accurate(problem, run_paged(problem, 16, is_ragged, mask=tree))


def test_an_array_combines_with_position_masks(backend):
    tree, problem = random_array(6, 6) > 0, ragged_problem([6, 6], [40, 6])
    dense = mask_recipes.array(over_all_keys(problem, tree, 6))
    problem = replace(problem, mask=dense | mask_recipes.window(0, 0))
    assert_accurate(problem, run_paged(problem, 16, mask=tree | jaxflash.masks.window(0, 0)))


def test_the_complement_of_an_array_shows_no_older_key(backend):
    tree, problem = random_array(6, 6) > 0, ragged_problem([6, 6], [40, 6])
    dense = mask_recipes.array(over_all_keys(problem, tree, 6))
    problem = replace(problem, mask=~(dense & mask_recipes.chunks(8)))
    assert_accurate(problem, run_paged(problem, 16, mask=~(tree & jaxflash.masks.chunks(8))))


@on_both_routes
def test_unused_slots_have_no_effect(backend, implementation):
    problem = ragged_problem([1] * 4, [1, 13, 64, 97], 8, 64)
    clean, *dirty = (
        attend(**paginate(problem, 16, filler), implementation=implementation)
        for filler in (0, np.nan, np.inf)
    )
    assert_accurate(problem, {"output": np.asarray(clean)})
    assert_same_bits([clean, clean], dirty)


@on_both_routes
def test_sequences_that_repeat_pages_may_be_longer_than_the_cache(backend, implementation):
    key, value = random_array(2, 3, 5, 2, 32, dtype=jnp.bfloat16)
    table, lengths = np.random.default_rng(0).integers(3, size=(3, 40)), np.array([200, 0, 131])
    tokens = (x[table].reshape(3, 200, 2, 32) for x in (key, value))
    problem = replace(ragged_problem([1] * 3, lengths), key=next(tokens), value=next(tokens))
    table[1], table[2, 27:] = -(2**62), 2**32 + 1
    out = jaxflash.paged_attention(
        problem.query, key, value, table, lengths, implementation=implementation
    )
    assert_accurate(problem, {"output": np.asarray(out)})


def test_more_requests_than_a_grid_axis_holds(backend):
    requests = 65537
    values = random_array(requests, 1, 1, 8, dtype=jnp.bfloat16)
    table = np.arange(requests, dtype=np.int32)[::-1, None]
    assert_same_bits(attend(values, values, values, table, 1), values[::-1])


def test_a_request_does_not_depend_on_its_batch_mates(backend):
    rng = np.random.default_rng(0)
    key, value = random_array(2, 16, 64, 8, 128, dtype=jnp.bfloat16)
    query = random_array(64, 1, 8, 128, dtype=jnp.bfloat16)
    table, lengths = rng.integers(0, 16, (64, 128)), rng.integers(0, 600, 64)
    lengths[[3, 40]] = 5000, 8192
    together, alone = (
        attend(query[rows], key, value, table[rows], lengths[rows], reproducible=True)
        for rows in (np.s_[:], np.s_[40:41])
    )
    assert_same_bits(np.asarray(together)[40:41], alone)


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_nor_on_their_queries_or_the_width_of_the_table(backend, queries):
    problem = ragged_problem(
        [50, queries, 2], [3000, 1500, 7], 8, 64, is_causal=True, reproducible=True
    )
    arguments = paginate(problem, 16)
    own = {name: arguments[name][1:2] for name in ("query", "page_table", "kv_lengths")}
    own |= {"query": own["query"][:, :queries], "page_table": own["page_table"][:, :94]}
    options = {"is_causal": True, "reproducible": True}
    alone = run_traced(jaxflash.paged_attention, arguments | own | options)
    for is_ragged in (False, True):
        assert_same_bits(run_paged(problem, 16, is_ragged)["output"][1:2, :queries], alone)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("shape", "value_dim"),
    [
        ((2**21, 16, 2, 64), None),
        ((2**21, 16, 2, 64), 48),
        ((2**21, 16, 1, 64), None),
        ((2**25, 1, 1, 64), 48),
        ((1, 2**10, 1, 64), None),
    ],
)
def test_the_cache_is_not_copied(backend, dtype, shape, value_dim):
    """It may have more than 2**31 elements, and is never allocated."""
    query = jax.ShapeDtypeStruct((2, 1, 4, 64), "bfloat16")
    pages, table = jax.ShapeDtypeStruct(shape, dtype), np.zeros((2, min(shape[0], 64)), "i4")
    step = quick_jit(functools.partial(jaxflash.paged_attention, value_dim=value_dim))
    lowered = step.lower(query, pages, None if value_dim else pages, table, 1)
    most_bytes = 2**17 if backend == "gpu" else 4096  # a GPU keeps the parts of split keys
    assert lowered.compile().memory_analysis().temp_size_in_bytes < most_bytes


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("shape", [(2**12, 16, 1, 64), (2**12, 16, 2, 1)])
def test_nor_under_vmap_on_a_cpu(on_cpu, shape, axis):
    query = jax.ShapeDtypeStruct((3, 2, 1, 4, shape[-1]), "bfloat16")
    pages = jax.ShapeDtypeStruct(shape if axis is None else (3, *shape), "float8_e4m3fn")
    step = quick_jit(jax.vmap(jaxflash.paged_attention, (0, axis, axis, None, None)))
    lowered = step.lower(query, pages, pages, np.zeros((2, 64), "i4"), 1)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4096


def test_no_sequences(on_cpu):
    pages, query = np.ones((2, 4, 1, 8), "f4"), np.ones((3, 2, 8), "f4")
    call = jaxflash.paged_attention
    others = pages, pages, np.zeros((0, 2), "i4"), np.zeros(0, "i4")
    assert call(np.ones((0, 3, 2, 8), "f4"), *others).shape == (0, 3, 2, 8)
    assert_same_bits(call(query, *others, cu_seqlens_q=[0]), 0 * query)


@pytest.mark.parametrize(
    ("mapped", "implementation"),
    [
        (("query", "page_table", "kv_lengths"), None),
        (("key_pages",), None),
        (("key_pages", "kv_lengths"), "xla"),
    ],
)
def test_vmap(backend, mapped, implementation):
    if implementation and backend == "gpu":
        pytest.skip("there, XLA's own products round differently with a batch")
    arguments = paginate(ragged_problem([1] * 4, [1, 13, 64, 97], 8, 64), 16, filler=0)
    given = arguments | {"implementation": implementation}

    def step(item):
        return jaxflash.paged_attention(**given | item)

    items = [{name: np.roll(arguments[name], i, 0) for name in mapped} for i in range(3)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *items)
    assert_same_bits(
        quick_jit(jax.vmap(step))(stacked), np.stack([attend(**given | x) for x in items])
    )


SPECS = {
    "query": meshes.ROWS,
    "key_pages": P(None, None, "heads"),
    "value_pages": P(None, None, "heads"),
    "page_table": P("batch"),
    "kv_lengths": P("batch"),
    "mask": P("batch"),
}


@pytest.mark.parametrize(
    ("kind", "shape", "key_heads", "is_manual"),
    [
        ("automatic", (1, 4), 4, False),
        ("explicit", (2, 2), 2, False),
        ("explicit", (2, 2), 1, False),
        ("explicit", (2, 2), 2, True),
    ],
)
def test_batch_and_heads_shard(on_cpu, kind, shape, key_heads, is_manual):
    arguments = paginate(ragged_problem([2] * 4, [2, 13, 64, 97], 8, key_heads=key_heads), 16)
    arguments["mask"] = random_array(4, 1, 2, 2) > 0
    specs, options = SPECS, {"is_causal": True}
    if key_heads == 1:
        del arguments["value_pages"]
        options |= {"value_pages": None, "value_dim": 8}
        specs = SPECS | {"key_pages": P()}
    expected = run_traced(jaxflash.paged_attention, arguments | options)

    def step(arguments):
        return jaxflash.paged_attention(**arguments, **options)

    mesh = meshes.make_mesh(kind, shape)
    if is_manual:
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=meshes.ROWS)
    arguments = jax.device_put(arguments, meshes.shardings_of(mesh, arguments, **specs))
    compiled = quick_jit(step).lower(arguments).compile()
    assert_same_bits(np.asarray(compiled(arguments)), expected)
    meshes.assert_stays_local(compiled.as_text(), arguments["query"].size, calls=1)


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_sharding_never_copies_the_cache(on_cpu, kind, dtype, key_heads):
    mesh = meshes.make_mesh(kind)
    query = jax.ShapeDtypeStruct((4, 1, 8, 64), "f4", sharding=jax.NamedSharding(mesh, meshes.ROWS))
    sharding = jax.NamedSharding(mesh, SPECS["key_pages"] if key_heads > 1 else P())
    pages = jax.ShapeDtypeStruct((1024, 16, key_heads, 64), dtype, sharding=sharding)
    compiled = attend.lower(query, pages, pages, np.zeros((4, 8), "i4"), 1).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pages.size // 16
