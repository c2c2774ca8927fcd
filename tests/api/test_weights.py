"""`attention_weights` against the reference's output for an identity matrix as the value."""

import inspect
import re
from dataclasses import replace
from functools import partial

import function_recipes
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quantizing
from accuracy import make_step, rounding_unit, violation
from compiling import quick_jit
from jax import P
from meshes import GATHERS, ROWS, make_mesh, shardings_of
from option_draws import Shape, draw_problem, generator, variants
from reference import (
    CAN_JUDGE_FLOAT64,
    Dense,
    Exact,
    exact_attention,
    random_array,
    random_problem,
    replay_plain_attention,
    residual_dtype,
)

from jaxflash import attention_weights, dot_product_attention

AXES = {None: (), "heads": (1,), "queries": (2,)}
ABSENT = {"value", "return_residual", "implementation", "reproducible"}


def weights_step(problem, sum_over, weigh=attention_weights):
    """As `make_step`, with the weights as the output."""

    def attention(**given):
        return weigh(sum_over=sum_over, **{x: given[x] for x in given.keys() - ABSENT})

    step, arguments = make_step(replace(problem, d_residual=None), attention)
    (batch, rows, heads, _), keys = problem.query.shape, problem.key.shape[1]
    shape = np.delete([batch, heads, rows, keys], AXES[sum_over])
    arguments["d_output"] = random_array(*shape, dtype=residual_dtype(problem.query.dtype))
    if problem.layout == "BNTH":
        arguments |= {x: arguments[x].swapaxes(1, 2) for x in ("query", "key")}
    return step, arguments


def assert_accurate(problem, sum_over, d_weights, results):
    """The accuracy rule, with a float32 baseline even for 16-bit inputs."""
    dtype, (batch, keys, key_heads, _) = problem.query.dtype, problem.key.shape
    wide, axes = residual_dtype(dtype), AXES[sum_over]
    d_output = np.expand_dims(d_weights, axes).swapaxes(1, 2)
    widened = replace(
        problem,
        query=problem.query.astype(wide),
        key=problem.key.astype(wide),
        value=np.broadcast_to(np.eye(keys, dtype=wide)[:, None], (batch, keys, key_heads, keys)),
        d_output=np.broadcast_to(d_output, (*problem.query.shape[:3], keys)),
        d_residual=None,
    )
    exact, baseline = exact_attention(widened), replay_plain_attention(widened)
    *output, baseline["output"] = (
        x.swapaxes(1, 2).sum(axes) for x in (*exact["output"], baseline["output"])
    )
    exact["output"], results = Exact(*output), jax.device_get(results)
    for name in ("dq", "dk"):
        baseline[name] = baseline[name].astype(dtype)
        results[name] = results[name].swapaxes(1, 2) if problem.layout == "BNTH" else results[name]
    del results["dv"]
    found = {
        name: violation(x, exact[name], baseline[name], rounding_unit(x.dtype))
        for name, x in results.items()
    }
    assert not any(found.values()), found


def check(problem, sum_over):
    step, arguments = weights_step(problem, sum_over)
    assert_accurate(problem, sum_over, arguments["d_output"], quick_jit(step)(arguments))


@pytest.mark.parametrize(
    ("beginning", "keys", "sum_over"),
    [
        ("64x64-bfloat16-16_bit-all", 100, None),
        ("32x32-float16-per_key-segments", 530, "queries"),
        ("40x40-float16-16_bit-blocks", 530, "heads"),
    ],
)
def test_drawn_options(backend, beginning, keys, sum_over):
    """On a CPU, 141 queries and 530 keys take several tiles each way, and the last overhang."""
    (variant,) = variants(beginning)
    rng, shape = generator(variant, "weights"), Shape(2, 2, 141, keys)
    check(draw_problem(rng, variant, shape, banded=keys == 100, ragged=True), sum_over)


def test_float32_with_offsets_outliers_and_a_score_function(backend):
    options = dict(score_mod=function_recipes.GATED, table=random_array(1, 4, 5), layout="BNTH")
    options |= dict(is_causal=True, query_offset="end", sinks=np.float32([0, 9, -20, 40]))
    problem = random_problem(1, 20, 4, 16, key_length=530, key_heads=2, dtype="float32", **options)
    problem.key[..., 0] += 30
    problem.key[:, 0] *= 3
    check(problem, None)


@pytest.mark.skipif(not CAN_JUDGE_FLOAT64, reason="nothing finer can judge it")
def test_float64(on_cpu):
    with jax.enable_x64(True):
        check(random_problem(1, 9, 2, 8, dtype=np.float64, is_causal=True), "heads")


def test_weights_times_values_are_the_kernels_output_with_dropout(backend):
    query, key, value = random_array(3, 40, 2, 16)
    options = dict(dropout_rate=0.3, dropout_rng=jax.random.key(1), query_offset=3)

    def both():
        weights = attention_weights(query, key, **options)
        return weights, dot_product_attention(query, key, value, precision="highest", **options)

    weights, out = jax.device_get(quick_jit(both)())
    np.testing.assert_allclose(np.einsum("nts,snh->tnh", weights, value), out, atol=2e-6)


def test_nan_in_padding_and_in_hidden_cotangents_has_no_effect(backend):
    lengths = dict(query_seq_lengths=np.int32([5, 9]), key_value_seq_lengths=np.int32([6, 0]))
    problem = random_problem(2, 9, 2, 8, is_causal=True, scale=np.array(0.3, "f4"), **lengths)
    step, arguments = weights_step(problem, None)
    is_used = [x[..., None, None] for x in problem.within_lengths()] + [problem.visible()]
    for name, used in zip(("query", "key", "d_output"), is_used, strict=True):
        arguments[name] = np.where(used, arguments[name], np.nan).astype(arguments[name].dtype)
    assert_accurate(problem, None, np.nan_to_num(arguments["d_output"]), quick_jit(step)(arguments))


@pytest.mark.parametrize("keys", [50, 2100])
def test_huge_scores_and_biases_that_mask(backend, keys):
    """With all of XLA's optimisations, which might round a score otherwise in each sweep."""
    query, key = random_array(3, 9, 1, 8), random_array(3, keys, 1, 8, seed=2)
    query[0] *= 1e10
    bias = np.zeros((3, 1, 9, keys), np.float32)
    bias[1:] = np.float32([-1e9, np.finfo(np.float32).min])[:, None, None, None]
    bias[1:, :, 1:, 7] = 0
    expected = np.zeros_like(bias)
    expected[0, 0, range(9), (query[0, :, 0] @ key[0, :, 0].T).argmax(-1)] = 1
    expected[1:, :, 0], expected[1:, :, 1:, 7] = 1 / keys, 1
    found = attention_weights(query, key, bias, key_value_seq_lengths=keys)
    np.testing.assert_allclose(found, expected, rtol=3e-7)


def test_fp8_has_its_scales_and_no_derivatives(backend):
    operands, problem = quantizing.quantized(random_problem(1, 9, 4, 16, key_heads=2))
    weigh = partial(attention_weights, operands["query"], operands["key"])
    np.testing.assert_allclose(quick_jit(weigh)(), Dense(problem, np.float64).probs, rtol=1e-5)
    with pytest.raises(TypeError, match="FP8 has no derivatives"):
        jax.grad(lambda x: weigh(scale=x).sum())(1.0)


def test_forward_mode_and_second_derivatives_under_vmap_and_checkpoint(on_cpu):
    def plain(query, key, sinks):
        scores = jnp.einsum("tnh,snh->nts", query, key) / 2
        column = jnp.broadcast_to(sinks[:, None, None], (2, 5, 1))
        return jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1].sum(1)

    def ours(query, key, sinks):
        return attention_weights(query, key, sinks=sinks, sum_over="queries")

    def derivatives(weigh, *arrays):
        mapped = jax.vmap(jax.checkpoint(weigh), (0, None, None))
        step = jax.value_and_grad(lambda *x: jnp.sin(mapped(*x)).sum(), range(3))
        return jax.jvp(step, arrays, tuple(map(jnp.cos, arrays)))

    arrays = random_array(3, 5, 2, 4), random_array(6, 2, 4, seed=2), np.float32([1, -1])
    found, expected = (quick_jit(partial(derivatives, x))(*arrays) for x in (ours, plain))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@pytest.mark.parametrize(
    ("kind", "sum_over"), [("automatic", "queries"), ("explicit", None), ("explicit", "heads")]
)
def test_batch_and_heads_stay_sharded(on_cpu, kind, sum_over):
    options = dict(sinks=random_array(4), key_value_seq_lengths=np.int32([9, 4]), dropout_rate=0.2)
    problem, mesh = random_problem(2, 9, 4, 8, key_heads=2, **options), make_mesh(kind)
    step, arguments = weights_step(problem, sum_over)
    spec = P("batch") if sum_over == "heads" else P("batch", "heads")
    placed = jax.device_put(arguments, shardings_of(mesh, arguments, d_output=spec))
    with jax.set_mesh(mesh):
        compiled = quick_jit(step).lower(placed).compile()
        results = compiled(placed)
    assert not re.search(GATHERS, compiled.as_text())
    for name, like in dict(output="d_output", dq="query", dk="key").items():
        assert results[name].sharding.is_equivalent_to(placed[like].sharding, placed[like].ndim)
    assert_accurate(problem, sum_over, arguments["d_output"], results)


def test_shard_map_with_a_key_head_that_the_shards_share(on_cpu):
    def weigh(query, key, **options):
        specs = dict(in_specs=(ROWS, P("batch")), out_specs=P("batch", "heads"))
        local = partial(attention_weights, **options)
        return jax.shard_map(local, mesh=make_mesh("automatic"), **specs)(query, key)

    problem = random_problem(2, 9, 4, 8, key_heads=1, dtype=np.float32, is_causal=True)
    step, arguments = weights_step(problem, "queries", weigh)
    assert_accurate(problem, "queries", arguments["d_output"], quick_jit(step)(arguments))


@pytest.mark.parametrize("sum_over", ["heads", "queries"])
def test_the_scratch_of_a_sum_and_its_gradient_is_linear_in_length(backend, sum_over):
    weigh = partial(attention_weights, is_causal=True, sum_over=sum_over)

    def step(x, d_weights):
        weights, pull_back = jax.vjp(weigh, x, x)
        return weights, pull_back(d_weights)

    def scratch(length):
        x = jax.ShapeDtypeStruct((2, length, 2, 8), jnp.bfloat16)
        compiled = quick_jit(step).lower(x, jax.eval_shape(weigh, x, x)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(32768) < 8 * scratch(4096)


@pytest.mark.parametrize("sum_over", AXES)
@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)])
def test_empty_axes(on_cpu, sizes, sum_over):
    batch, heads, *lengths = sizes
    query, key = (np.ones((batch, x, heads, 8), np.float16) for x in lengths)
    found = attention_weights(query, key, sum_over=sum_over)
    np.testing.assert_array_equal(found, np.zeros(sizes, "f4").sum(AXES[sum_over]), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sum_over": "keys"}, "`sum_over` is 'keys', but must be 'heads', 'queries' or None"),
        ({"sum_over": ["heads", "queries"]}, "`sum_over` is .* For a sum over both"),
        ({"layout": "TNH"}, "`layout` is 'TNH'"),
        ({"precision": "best"}, "`precision` is 'best'"),
        ({"key": np.ones((5, 3, 8))}, "`key` has 3 heads"),
        ({"bias": np.ones((5, 4))}, r"`bias` has shape \(5, 4\)"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        attention_weights(**dict.fromkeys(("query", "key"), np.ones((5, 2, 8))) | options)


def test_it_has_every_option_that_bears_on_the_weights():
    own, dense = (
        {name: x.default for name, x in inspect.signature(f).parameters.items()}
        for f in (attention_weights, dot_product_attention)
    )
    others = ABSENT | {"num_splits", "forward_mode", "low_precision"}
    others |= {"return_max_logit", "spare_multiprocessors"}
    assert own == {name: dense[name] for name in dense.keys() - others} | {"sum_over": None}
