"""`write_pages` against a loop over tokens."""

import re

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from accuracy import assert_same_bits
from compiling import quick_jit
from jax import P
from reference import random_array

import jaxflash

write = quick_jit(jaxflash.write_pages)

# Tokens fall before and after the table, and on pages that do not exist. Only traced values may.
TABLE = np.int32([[4, 0, 7], [2, -1, 5], [9, 2**31 - 1, 1], [3, 6, 8]])
START = np.int32([-2, 1, 2, 6])


def assert_same_values(found, expected):
    """A NaN's bits depend on the device."""
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(np.asarray(found, "f4"), expected.astype("f4"))


def arrays(dtype):
    return random_array(9, 3, 2, 4, dtype=dtype), random_array(4, 6, 2, 4, seed=2)


def written(pages, sequences, start=START):
    pages, page_size = pages.copy(), pages.shape[1]
    for tokens, row, first in zip(sequences, TABLE, start, strict=True):
        for position, token in enumerate(tokens, first):
            column, slot = divmod(position, page_size)
            if 0 <= column < len(row) and 0 <= row[column] < len(pages):
                pages[row[column], slot] = np.nan if first < 0 else token
    return pages


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tokens_go_to_their_slots_or_are_dropped(backend, dtype):
    pages, new = arrays(dtype)
    assert_same_values(write(pages, new, TABLE, START), written(pages, new))
    for start in (2**31 - 1, -(2**31)):
        assert_same_bits(write(pages, new, TABLE, np.full(4, start, np.int32)), pages)


def test_ragged_tokens_from_one_start(backend):
    pages, new = arrays("bfloat16")
    tokens, offsets = new.reshape(24, 2, 4), np.int32([2, 9, 9, 16, 19])
    expected = written(pages, np.split(tokens, offsets)[1:-1], [1] * 4)
    assert_same_bits(write(pages, tokens, TABLE, 1, cu_seqlens=offsets), expected)


def test_fp8_pages_divide_by_their_scale_and_saturate(backend):
    (values, new), scale = arrays(jnp.float8_e4m3fn), np.float32([[0.5], [2**-9]])
    new[3, 0, 0, :2] = np.inf, -np.inf
    found = write(jaxflash.Quantized(values, scale), new, TABLE, START)
    assert_same_values(found.values, written(values, (new / scale).clip(-448, 448)))
    assert_same_bits(found.scale, scale)
    assert_same_values(write(values, new, TABLE, START), written(values, new.clip(-448, 448)))


HEADS = P(None, None, "heads")


def in_a_scan(pages, *others):
    def step(pages, _):
        return jaxflash.write_pages(pages, *others), None

    return jax.lax.scan(step, pages, length=3)[0]


def on_each_shard(pages, *others):
    specs = dict(in_specs=(HEADS, HEADS, P(), P()), out_specs=HEADS)
    mesh = meshes.make_mesh("automatic")
    return jax.shard_map(jaxflash.write_pages, mesh=mesh, **specs)(pages, *others)


# The function, the cache's leading axes, and the kind of its mesh.
WAYS = {
    "plain": (jaxflash.write_pages, (), None),
    "scan": (in_a_scan, (), None),
    "vmap": (jax.vmap(jaxflash.write_pages, (0, None, None, None)), (3,), None),
    "explicit": (jaxflash.write_pages, (), "explicit"),
    "manual": (on_each_shard, (), "automatic"),
    "automatic": (jaxflash.write_pages, (), "automatic"),
}


@pytest.mark.parametrize(
    ("dtype", "way"),
    [
        *((x, way) for x in ("bfloat16", "float8_e4m3fn") for way in WAYS if way != "automatic"),
        ("float16", "plain"),
        ("float32", "automatic"),
    ],
)
def test_donated_pages_are_neither_copied_nor_passed_over(backend, dtype, way):
    function, leading, kind = WAYS[way]
    sharding = kind and jax.NamedSharding(meshes.make_mesh(kind), HEADS)
    pages = jax.ShapeDtypeStruct((*leading, 2**16, 3, 2, 4), dtype, sharding=sharding)
    step = quick_jit(function, donate_argnums=0)
    compiled = step.lower(pages, arrays(dtype)[1], TABLE, START).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == pages.size * pages.dtype.itemsize // (2 if kind else 1)
    assert memory.temp_size_in_bytes < pages.size // 100
    assert not re.search(r"65536,\S* (copy|convert|bitcast-convert)\(", compiled.as_text())


def test_an_exported_program_needs_no_custom_call(on_cpu):
    pages, new = arrays(jnp.float8_e4m3fn)
    exported = jax.export.export(jax.jit(jaxflash.write_pages), platforms=["cpu"])
    stored = exported(pages, new, TABLE, START).call(pages, new, TABLE, START)
    assert_same_values(stored, written(pages, new))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_vmap_and_grad(backend, dtype):
    pages, new = arrays(dtype)
    starts = np.stack([START, START + 1])
    both = quick_jit(jax.vmap(lambda x: jaxflash.write_pages(pages, new, TABLE, x)))(starts)
    assert_same_values(both, np.stack([written(pages, new, start) for start in starts]))
    start = abs(START)
    gradients = jax.grad(lambda *x: jaxflash.write_pages(*x).astype("f4").sum(), (0, 1))
    kept, stored = quick_jit(gradients)(pages, new, TABLE, start)
    assert_same_bits(kept, written(np.ones_like(pages), np.zeros_like(new), start))
    numbers = np.arange(1.0, 25).reshape(4, 6, 1, 1)
    is_stored = np.isin(numbers, written(np.zeros(pages.shape), numbers, start))
    assert_same_bits(stored, np.broadcast_to(is_stored, new.shape).astype(new.dtype))


@pytest.mark.parametrize("kind", ["automatic", "explicit", "manual"])
def test_heads_shard(on_cpu, kind):
    pages, new = arrays(jnp.float8_e4m3fn)
    mesh = meshes.make_mesh(kind.replace("manual", "explicit"))

    def step(pages, new):
        return jaxflash.write_pages(pages, new, jnp.array(TABLE), jnp.array(START))

    if kind == "manual":
        step = jax.shard_map(step, mesh=mesh, in_specs=HEADS, out_specs=HEADS)
    sharded = jax.device_put((pages, new), jax.NamedSharding(mesh, HEADS))
    compiled = quick_jit(step).lower(*sharded).compile()
    result = compiled(*sharded)
    assert_same_values(result, written(pages, new))
    assert result.sharding.is_equivalent_to(sharded[0].sharding, 4)
    assert not re.search(meshes.GATHERS, compiled.as_text())


@pytest.mark.parametrize("kind", meshes.KINDS)
def test_pages_and_mapped_caches_shard(on_cpu, kind):
    pages, new = arrays(jnp.float8_e4m3fn)
    mesh, stacked = meshes.make_mesh(kind), np.stack([pages[:8], pages[1:]])
    by_pages = jax.device_put(stacked[0], jax.NamedSharding(mesh, meshes.ROWS))
    assert_same_values(write(by_pages, new, TABLE, START), written(stacked[0], new))
    by_items = jax.device_put(stacked, jax.NamedSharding(mesh, P("batch", *HEADS)))
    mapped = quick_jit(WAYS["vmap"][0])(by_items, new, TABLE, START)
    assert_same_values(mapped, np.stack([written(x, new) for x in stacked]))


def test_a_gradient_over_explicit_axes(on_cpu):
    (pages, new), mesh = arrays(jnp.float8_e4m3fn), meshes.make_mesh("explicit")
    gradient = jax.grad(lambda *x: jaxflash.write_pages(*x).astype("f4").sum())
    with jax.set_mesh(mesh):
        kept = quick_jit(gradient)(jax.device_put(pages, HEADS), new, TABLE, abs(START))
    assert_same_values(kept, written(np.ones_like(pages), 0 * new, abs(START)))
