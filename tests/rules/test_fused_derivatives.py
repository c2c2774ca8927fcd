"""The kernels for the forward's tangent and for the backward's."""

import logging
import re
from dataclasses import replace
from functools import partial

import derivatives
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_same_bits
from derivatives import (
    QKV,
    assert_accurate,
    assert_within_rule,
    grad_of_grad,
    grad_of_jvp,
    jvp,
    jvp_of_grad,
    linearize,
    ours,
    probes_of,
    results_and_jvp,
    run,
    run_exactly,
)
from meshes import GATHERS, KINDS, ROWS, kernel_operands, make_mesh
from offsets import CASES, problem_of, with_offsets
from option_draws import VARIANTS, Variant, draws, problem_with_every_option, variants
from reference import random_array, random_problem

import jaxflash
from jaxflash._backends.cuda import device

NARROW = [Variant.parse(f"{n}x{n} bfloat16 - - ") for n in (64, 128)]
NARROW += [x for x in VARIANTS if max(x.sizes) <= 128]
SECOND_ORDER = jvp_of_grad, grad_of_grad, grad_of_jvp


def plain_routes(caplog):
    return [x for x in caplog.messages if "in plain JAX" in x]


@pytest.fixture
def fused(backend, caplog):
    """Fails a test in which any derivative ran in plain JAX."""
    if backend == "gpu" and not device.card().runs_hopper_kernels:
        pytest.skip("only Hopper has kernels for tangents")
    jax.clear_caches()  # or JAX may reuse a lowering, and log nothing
    caplog.set_level(logging.INFO, "jaxflash")
    yield
    assert not [x.message for x in caplog.get_records("call") if "in plain JAX" in x.message]


def both_kernels(f, probes):
    return results_and_jvp(f, probes), jvp_of_grad(f, probes)


def check_draw(variant, name, has_bias_gradient=True):
    problem = dict(draws(variant))[name]
    probes = probes_of(problem)

    def transform(f, x):
        if has_bias_gradient or "bias" not in x.point:
            return both_kernels(f, x)

        def gradients(point, cotangents):
            others = {n: y for n, y in point.items() if n != "bias"}
            return jax.vjp(lambda y: f(point | y), others)[1](cotangents)

        return results_and_jvp(f, x), jax.jvp(gradients, x[::2], x[1::2])[1]

    assert_accurate(transform, problem, probes)


@pytest.mark.parametrize(
    ("variant", "draw"),
    [
        *zip(
            variants(
                "64x64-bfloat16-16_bit-all", "32x32", "80x80-bfloat16-per_query", "96x96-float16"
            ),
            ("banded", "lopsided", "whole", "packed"),
            strict=True,
        )
    ],
    ids=str,
)
def test_options_on_a_cpu(on_cpu, caplog, variant, draw):
    caplog.set_level(logging.INFO, "jaxflash")
    check_draw(variant, draw)
    assert not plain_routes(caplog)


@pytest.mark.parametrize("backend", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("variant", NARROW, ids=str)
def test_options_on_a_gpu(fused, variant):
    has_sums = variant.bias in ("16_bit", "float32") and "reproducible" not in variant.flags
    check_draw(variant, variant.fixed_choice("banded", "banded", "whole", "lopsided"), has_sums)
    if variant.can_be_packed:
        check_draw(variant, variant.fixed_choice("packed", "packed", "packed short"))


@pytest.mark.parametrize("moving", ["query", "key", "value", "bias", "sinks"])
def test_one_operand_moves_alone(fused, moving):
    sides = dict(bias=random_array(2, 150, 170), sinks=random_array(2), logits_soft_cap=5.0)
    problem = random_problem(2, 150, 2, 40, key_length=170, key_heads=1, is_causal=True, **sides)
    assert_accurate(
        both_kernels, problem, probes_of(problem, moving=[moving], moves_cotangents=False)
    )


@pytest.mark.parametrize("head_size", [40, 80])
def test_deltas_with_sinks_a_residual_and_empty_rows(fused, head_size):
    """Up to head size 64, Hopper estimates them from the outputs, and corrects them afterwards."""
    lengths = dict(query_seq_lengths=np.int32([150, 90]), key_value_seq_lengths=np.int32([170, 0]))
    problem = random_problem(
        2, 150, 2, head_size, key_length=170, is_causal=True, sinks=random_array(2), **lengths
    )
    assert_accurate(both_kernels, problem, probes_of(problem))


def jax_nn(point):
    return (jax.nn.dot_product_attention(*map(point.get, QKV), is_causal=True),)


def with_moving_offsets(dtype):
    problem = with_offsets(problem_of(dtype))
    probes = probes_of(problem)
    moved = with_offsets(replace(problem, **probes.direction), keys=30, values=4)
    return problem, probes._replace(direction={x: getattr(moved, x) for x in QKV})


def with_drifting_offsets(dtype):
    problem = with_offsets(problem_of(dtype, length=1100, heads=1), "drifting", keys=2)
    probes = probes_of(problem)
    return problem, probes._replace(direction=probes.direction | {"key": 4 * problem.key})


def with_far_weight(dtype):
    """The first keys have the weight, but the kernels start at the last. Scores move in scale."""
    problem = problem_of(dtype, length=520, heads=1)
    problem.query[..., 0], problem.key[..., 0] = 8, -np.arange(520)[:, None] / 8
    probes = probes_of(problem)
    return problem, probes._replace(direction={"query": problem.query})


def with_far_keys(dtype):
    problem = CASES["far_keys"](dtype)
    return problem, probes_of(problem)


def every_transform(f, probes):
    return {x.__name__: x(f, probes) for x in (results_and_jvp, linearize, *SECOND_ORDER)}


@pytest.mark.parametrize(
    "make", [with_moving_offsets, with_drifting_offsets, with_far_weight, with_far_keys]
)
def test_what_trained_models_give(fused, make):
    problem, probes = make("bfloat16")
    results = run(every_transform, ours(problem, forward_mode=True), probes)
    exact = run_exactly(every_transform, problem, probes)
    assert_within_rule(problem, results, exact, run(every_transform, jax_nn, probes))


@pytest.mark.parametrize("moving", ["key", "bias"])
def test_huge_tangents_at_keys_that_a_bias_hides(fused, moving):
    """The kernels start at the last keys, and those fill a tile."""
    is_padding = np.arange(330) >= 150
    bias = np.where(is_padding, np.finfo(np.float32).min, random_array(330)).astype(np.float32)
    problem = random_problem(1, 70, 2, 64, key_length=330, bias=bias)
    probes = probes_of(problem, moving=["key"])
    probes.direction["key"][:, is_padding] *= 1e8
    probes.direction.update({"bias": bias} if moving == "bias" else {})
    assert_accurate(results_and_jvp, problem, probes)


def test_whole_matrices(fused):
    problem = random_problem(1, 9, 2, 8, key_heads=1, is_causal=True, with_residual=False)

    def matrices(f, x):
        def loss(point):
            return jnp.vdot(f(point)[0].astype(x.cotangents[0].dtype), x.cotangents[0])

        return jax.jacfwd(f)(x.point), jax.hessian(loss)(x.point)

    assert_accurate(matrices, problem, probes_of(problem))


def under_vmap(f):
    """Each query is an item, and so shares its keys."""

    def attention(point):
        def of_one(query):
            return f(point | {"query": query})

        return [x[0] + x[1] for x in jax.vmap(of_one)(jnp.stack([point["query"], -point["query"]]))]

    return attention


def under_scan(f):
    def attention(point):
        _, results = jax.lax.scan(
            lambda _, x: (None, f(x)), None, jax.tree.map(lambda x: x[None], point)
        )
        return [x[0] for x in results]

    return attention


@pytest.mark.parametrize("wrap", [under_vmap, under_scan, jax.checkpoint])
def test_under_transformations(fused, wrap):
    sides = dict(bias=random_array(2, 140, 140), sinks=random_array(2))
    problem = random_problem(2, 140, 2, 16, is_causal=True, **sides)

    def transform(f, probes):
        wrapped = wrap(f)
        return {x.__name__: x(lambda y: tuple(wrapped(y)), probes) for x in (jvp, *SECOND_ORDER)}

    assert_accurate(transform, problem, probes_of(problem), forward_mode=True)


def test_a_fused_projection(fused):
    problem = random_problem(2, 140, 4, 16, key_heads=2, with_residual=False)

    def in_one(point):
        qkv = jnp.concatenate([point[x] for x in QKV], 2)
        return (jaxflash.qkv_attention(qkv, num_kv_heads=2),)

    def transform(f, probes):
        return [x(f, probes) for x in (jvp, *SECOND_ORDER)]

    assert_same_bits(*(run(transform, f, probes_of(problem)) for f in (in_one, ours(problem))))


@pytest.mark.parametrize("transform", SECOND_ORDER)
def test_float64_with_every_option(on_cpu, caplog, transform):
    problem = problem_with_every_option(query_length=70, key_length=131, dtype=np.float64)
    caplog.set_level(logging.INFO, "jaxflash")
    with jax.enable_x64():
        probes = jax.tree.map(np.float64, probes_of(problem))
        results = run(transform, ours(problem), derivatives.with_nan_past_lengths(problem, probes))
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=0, atol=1e-11),
        results,
        run_exactly(transform, problem, probes),
    )
    assert not plain_routes(caplog)


@pytest.mark.parametrize("kind", KINDS)
def test_sharded_derivatives_gather_nothing(on_cpu, kind):
    problem = random_problem(
        4, 24, 4, 8, key_heads=2, is_causal=True, dtype=np.float32, with_residual=False
    )
    probes, mesh = probes_of(problem), make_mesh(kind)

    def transform(probes):
        return [x(ours(problem), probes) for x in (jvp, *SECOND_ORDER)]

    with jax.set_mesh(mesh):
        sharded = jax.device_put(probes, jax.NamedSharding(mesh, ROWS))
        compiled = jax.jit(transform).lower(sharded).compile()
        results = jax.device_get(compiled(sharded))
    assert not re.search(f"{GATHERS}|all-reduce", compiled.as_text())
    assert {4 * np.prod(x[0]) for x in kernel_operands(compiled.as_text())} == {problem.query.size}
    assert_same_bits(results, jax.device_get(jax.jit(transform)(probes)))


@pytest.mark.parametrize("backend", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_long_sequence_takes_linear_memory(fused):
    """Its first queries see only the first keys, so a short call must agree on those."""
    problem = random_problem(1, 2**16, 1, 128, is_causal=True, with_residual=False)
    probes = probes_of(problem, moves_cotangents=False)

    def transform(probes):
        f = ours(problem)
        return (
            jvp(f, probes),
            grad_of_grad(f, probes)[0]["query"],
            grad_of_jvp(f, probes)[0]["query"],
        )

    compiled = jax.jit(transform).lower(probes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40 * problem.query.nbytes
    found = jax.tree.leaves(jax.device_get(compiled(probes)))
    short = jax.jit(transform)(jax.tree.map(lambda x: x[:, :1024], probes))
    for x, y in zip(found, jax.tree.leaves(jax.device_get(short)), strict=True):
        x, y = x.astype(np.float32), y.astype(np.float32)
        assert np.isfinite(x).all() and np.linalg.norm(x[:, :1024] - y) < 0.01 * np.linalg.norm(y)


def test_a_nan_in_a_query_shows_in_its_row_alone(fused):
    problem = random_problem(1, 140, 1, 16, with_residual=False)
    problem.query[0, 3, 0, 0], problem.query[0, 4] = np.nan, 1000
    (found,) = run(jvp, ours(problem), probes_of(problem, moving=["value"]))
    assert np.flatnonzero(np.isnan(found.astype(np.float32)).any((0, 2, 3))).tolist() == [3]


@pytest.mark.parametrize(
    ("transform", "names", "options", "words"),
    [
        (jvp, ("query", "scale"), dict(scale=np.float32(0.3)), "the tangent pass.*tangent:scale"),
        (grad_of_grad, ("scale",), dict(scale=np.float32(0.3)), "gradient of a gradient.*scale"),
        (
            lambda f, x: jvp(lambda y: jvp(f, x._replace(point=y)), x),
            QKV,
            {},
            "second tangent.*no kernel",
        ),
        (
            lambda f, x: jvp(lambda y: jvp_of_grad(f, x._replace(point=y)), x),
            QKV,
            {},
            "third order",
        ),
    ],
)
def test_the_logger_names_what_runs_in_plain_jax(on_cpu, caplog, transform, names, options, words):
    problem = random_problem(1, 5, 1, 4, dtype=np.float32, **options)
    caplog.set_level(logging.INFO, "jaxflash")
    jax.jit(partial(transform, ours(problem))).lower(probes_of(problem, names))
    assert any(re.search(words, x) for x in plain_routes(caplog))
