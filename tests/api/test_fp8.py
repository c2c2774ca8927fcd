"""`quantize`, and attention over FP8."""

import functools
from dataclasses import replace

import accuracy
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from accuracy import assert_same_bits, options_of
from caches import paginate, run_traced
from compiling import quick_jit
from quantizing import FP8, assert_accurate, quantized, restored
from reference import random_array, random_problem

import jaxflash
from jaxflash import Quantized

on_both_routes = pytest.mark.parametrize("implementation", [None, "xla"])

OPERANDS = "query", "key", "value"


@pytest.mark.parametrize(("layout", "shape"), [("BTNH", (3, 1)), ("BNTH", (3, 1, 1))])
def test_quantize_fills_the_range_of_each_head(backend, layout, shape):
    x = random_array(2, 3, 3, 64) * np.float32([1e-20, 1, 1e30]).reshape(shape)
    values, scale = jax.device_get(jaxflash.quantize(x, layout=layout))
    assert (values.dtype, scale.dtype, scale.shape) == (FP8, np.float32, shape)
    largest = abs(values.astype(np.float32)).max((0, layout.index("T"), 3))
    assert largest.tolist() == [448] * 3
    assert (abs(restored(Quantized(values, scale)) - x) <= abs(x) / 16 + scale / 1024).all()


def test_quantize_survives_zeros_and_non_finite_elements(backend):
    x = np.float32([[[0, 0, 0, 0], [np.inf, -np.inf, np.nan, 896], [2e-38, 0, 0, 0]]])
    values, scale = jax.device_get(jaxflash.quantize(x))
    assert scale.ravel().tolist() == [1, 2, np.finfo(np.float32).tiny]
    expected = [[[0, 0, 0, 0], [448, -448, np.nan, 448], [1.75, 0, 0, 0]]]
    np.testing.assert_array_equal(values.astype(np.float32), expected)


@pytest.mark.parametrize(
    ("query_dtype", "dim"),
    [*((x, 8) for x in (FP8, jnp.bfloat16, jnp.float16, jnp.float32)), (jnp.float32, 1024)],
)
def test_every_fp8_number_is_read_exactly(backend, query_dtype, dim):
    """A small GPU reads the widest from global memory."""
    value = np.arange(max(dim, 256)).astype(np.uint8).view(FP8).reshape(1, 1, -1)
    zeros = np.zeros((1, 1, dim), FP8)
    out = quick_jit(jaxflash.dot_product_attention)(zeros.astype(query_dtype), zeros, value)
    np.testing.assert_array_equal(np.asarray(out, np.float32), value.astype(np.float32))


@pytest.mark.parametrize(
    ("query_dtype", "layout", "implementation"),
    [
        (FP8, "BTNH", None),
        (FP8, "BNTH", "xla"),
        (jnp.bfloat16, "BNTH", None),
        (jnp.float16, "BTNH", None),
        (jnp.float32, "BTNH", None),
    ],
)
def test_dense_attention_with_options(backend, query_dtype, layout, implementation):
    options = {"is_causal": True, "query_offset": "end", "logits_soft_cap": 8.0}
    options |= {"sinks": random_array(6), "bias": random_array(70, 150), "with_residual": False}
    problem = random_problem(2, 70, 6, 32, key_length=150, key_heads=2, **options)
    operands, problem = quantized(problem, query_dtype)

    def in_layout(x):
        return x if layout == "BTNH" else x[..., None] if x.ndim == 2 else x.swapaxes(1, 2)

    arguments = options_of(problem) | jax.tree.map(in_layout, operands)
    arguments |= {"layout": layout, "implementation": implementation}
    out = run_traced(jaxflash.dot_product_attention, arguments)
    assert_accurate(problem, in_layout(out), query_dtype)


def test_packed_tokens_and_their_residual(backend):
    operands, problem = quantized(random_problem(3, 50, 4, 32, key_heads=2, dtype="float32"))
    packed = {name: x._replace(values=np.concatenate(x.values)) for name, x in operands.items()}
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.int32([0, 50, 100, 150]))
    out, lse = run_traced(jaxflash.varlen_attention, packed | offsets | {"return_residual": True})
    assert_accurate(problem, out.reshape(problem.query.shape))
    accuracy.assert_accurate(problem, {"residual": lse.reshape(3, 50, 4)})


def paged(operands, problem, page_size):
    arguments = paginate(
        replace(problem, key=operands["key"].values, value=operands["value"].values), page_size
    )
    for name in ("key", "value"):
        arguments[f"{name}_pages"] = operands[name]._replace(values=arguments[f"{name}_pages"])
    return arguments | {"query": operands["query"]}


@pytest.mark.parametrize(
    ("query_dtype", "page_size", "implementation"),
    [(FP8, 128, None), (FP8, 3, "xla"), (jnp.bfloat16, 16, None)],
)
def test_decoding_at_the_edges_of_tiles(backend, query_dtype, page_size, implementation):
    lengths = np.int32([127, 128, 129, 256])
    problem = random_problem(
        4, 1, 6, 128, key_length=256, key_heads=1, key_value_seq_lengths=lengths
    )
    operands, problem = quantized(problem, query_dtype)
    arguments = paged(operands, problem, page_size) | {"implementation": implementation}
    assert_accurate(problem, run_traced(jaxflash.paged_attention, arguments), query_dtype)


@pytest.mark.parametrize("query_dtype", [FP8, jnp.bfloat16])
@pytest.mark.parametrize(
    ("head_size", "value_size", "heads", "page_size"),
    [(64, 64, 6, 1), (80, 48, 2, 3), (128, 128, 8, 16), (256, 256, 4, 64), (192, 128, 32, 256)],
)
def test_prefill_and_decoding_in_one_call(
    backend, query_dtype, head_size, value_size, heads, page_size
):
    lengths = dict(
        query_seq_lengths=np.int32([70, 1, 3]), key_value_seq_lengths=np.int32([200, 600, 257])
    )
    options = dict(key_heads=2, value_size=value_size, is_causal=True, query_offset="end")
    problem = random_problem(3, 70, heads, head_size, key_length=600, **options, **lengths)
    operands, problem = quantized(problem, query_dtype)
    arguments = paged(operands, problem, page_size) | {"is_causal": True}
    used = problem.within_lengths()[0]
    arguments["query"] = jax.tree.map(lambda x: x[used] if x.ndim == 4 else x, operands["query"])
    tokens = run_traced(
        jaxflash.paged_attention, arguments | {"cu_seqlens_q": np.int32([0, 70, 71, 74])}
    )
    out = np.zeros(used.shape + tokens.shape[1:], tokens.dtype)
    out[used] = tokens
    assert_accurate(problem, out, query_dtype)


@pytest.mark.parametrize("head_size", [128, 256])
def test_values_of_one_sign_add_up_without_drift(backend, head_size):
    """Truncating sums would lose a share of each term that grows with the keys before it."""
    problem = random_problem(1, 130, 1, head_size, key_length=4000, scale=0.01)
    operands, problem = quantized(replace(problem, value=abs(problem.value)))
    arguments = operands | {"scale": 0.01, "num_splits": 1}
    assert_accurate(problem, run_traced(jaxflash.dot_product_attention, arguments))


def test_each_probability_is_within_its_rounding(backend):
    """Values that are the identity show them. A GPU takes some from a polynomial."""
    query, key = (random_array(1, 128, 1, 128, seed=seed).astype(FP8) for seed in (0, 1))
    value = np.eye(128, dtype=np.float32)[None, :, None].astype(FP8)
    attend = quick_jit(jaxflash.dot_product_attention)
    scores = query[0, :, 0].astype(np.float64) @ key[0, :, 0].astype(np.float64).T / 128**0.5
    exact = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    ratios = np.asarray(attend(query, key, value), np.float64)[0, :, 0] / exact
    assert abs(ratios - 1).max() < 2**-4 + 2**-5  # FP8's rounding, and that of the row's sum
    assert abs(ratios.mean(0) - 1).max() < 0.012  # five standard errors of a key's mean

    for spoiled in range(3, 128, 16):
        keys = np.where(np.arange(128)[:, None, None] == spoiled, np.nan, key.astype(np.float32))
        assert np.isnan(np.asarray(attend(query, keys.astype(FP8), value), np.float32)).all()


@pytest.mark.parametrize("query_dtype", [FP8, jnp.float16])
@pytest.mark.parametrize(("sizes", "page"), [((64, 48), 16), ((576, 512), 16), ((576, 512), 3)])
def test_values_within_the_keys_take_their_scale(backend, query_dtype, sizes, page):
    head_size, value_size = sizes
    problem = random_problem(2, 1, 4, head_size, key_length=150, key_heads=2)
    operands, problem = quantized(problem, query_dtype)
    arguments = paged(operands, problem, page) | {"value_pages": None, "value_dim": value_size}
    out = run_traced(jaxflash.paged_attention, arguments)
    values, d_output = problem.key[..., :value_size], problem.d_output[..., :value_size]
    assert_accurate(replace(problem, value=values, d_output=d_output), out, query_dtype)


def test_sums_over_a_long_context_keep_their_precision(backend):
    ones = np.ones((1, 131072, 1, 128), FP8)
    attend = quick_jit(functools.partial(jaxflash.dot_product_attention, num_splits=1))
    out = attend(np.zeros((1, 128, 1, 128), FP8), ones, ones)
    assert abs(np.asarray(out, np.float32) - 1).max() <= 0.01


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_scales_shard_with_their_heads(on_cpu, kind):
    operands, problem = quantized(random_problem(2, 9, 8, 32, key_heads=4))
    mesh = meshes.make_mesh(kind)
    shardings = Quantized(*(jax.NamedSharding(mesh, x) for x in (meshes.ROWS, jax.P("heads"))))
    sharded = [jax.device_put(operands[name], shardings) for name in OPERANDS]
    compiled = quick_jit(jaxflash.dot_product_attention).lower(*sharded).compile()
    assert_accurate(problem, compiled(*sharded))
    meshes.assert_stays_local(compiled.as_text(), problem.query.size, calls=1)


def test_vmap_gives_each_item_its_own_scales(backend):
    x = random_array(2, 9, 2, 32) * np.float32([0.1, 2]).reshape(2, 1, 1, 1)

    def attend(x):
        return jaxflash.dot_product_attention(*[jaxflash.quantize(x)] * 3)

    mapped = quick_jit(jax.vmap(attend))(x)
    assert_same_bits(mapped, np.stack([quick_jit(attend)(item) for item in x]))


def test_an_exported_program_takes_quantized_arguments(on_cpu):
    operands, problem = quantized(random_problem(2, 1, 4, 64, key_length=40, key_heads=2))
    arguments = paged(operands, problem, 16)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxflash_cpu_forward")]
    export = jax.export.export(
        jax.jit(jaxflash.paged_attention), disabled_checks=allowed, platforms=["cpu"]
    )
    assert_accurate(
        problem, jax.export.deserialize(export(**arguments).serialize()).call(**arguments)
    )


@on_both_routes
def test_no_keys_or_no_queries(on_cpu, implementation):
    some, none = np.ones((1, 2, 2, 8), FP8), np.ones((1, 0, 2, 8), FP8)
    attend = functools.partial(jaxflash.dot_product_attention, implementation=implementation)
    assert_same_bits(attend(some, none, none), np.zeros(some.shape, jnp.bfloat16))
    assert_same_bits(attend(none, some, some), np.zeros(none.shape, jnp.bfloat16))
