"""dq stays true where keys or values share an offset; see offsets.py."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, assert_same_bits, make_step, run_jaxflash
from compiling import default_platform, quick_jit
from kernel_choice import lowered_marks
from offsets import CASES, DOCUMENT, KINDS, assert_true_dq, dq_violation, problem_of, with_offsets
from reference import random_array, random_problem

import jaxflash

DTYPES = "bfloat16", "float16"


@functools.cache
def dq_step(attention, is_causal, platform):
    """Many cases share a program. `quick_jit` depends on the platform."""
    attend = functools.partial(attention, is_causal=is_causal)
    return quick_jit(lambda x, d_output: jax.vjp(attend, *x)[1](d_output)[0])


def dq_of(attention, problem):
    step = dq_step(attention, problem.is_causal, default_platform())
    return step((problem.query, problem.key, problem.value), problem.d_output)


def jax_nn_dq(problem):
    """XLA on a CPU has no float16 products, so there the model of its roundings stands in."""
    if problem.query.dtype == np.float16 and default_platform() == "cpu":
        return None
    return dq_of(jax.nn.dot_product_attention, problem)


def through_ring(query, key, value, **options):
    """Over four shards on one device."""
    attend = functools.partial(jaxflash.ring_attention, axis_name="ring", **options)
    shards = (x.reshape(len(x), 4, -1, *x.shape[2:]) for x in (query, key, value))
    return jax.vmap(attend, 1, 1, axis_name="ring")(*shards).reshape(query.shape)


def through_varlen(query, key, value, **options):
    offsets = np.array([0, query.shape[1]])
    return jaxflash.varlen_attention(query[0], key[0], value[0], offsets, offsets, **options)[None]


dense = jaxflash.dot_product_attention
ROUTES = {
    "kernels": dense,
    "split_keys": functools.partial(dense, num_splits=2),
    "forward_mode": functools.partial(dense, forward_mode=True),
    "function": functools.partial(dense, score_mod=lambda score, *_: score),
    "xla": functools.partial(dense, implementation="xla"),
    "varlen": through_varlen,
    "ring": through_ring,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_against_jax_nn(backend, route, dtype):
    problems = {name: make(dtype) for name, make in CASES.items()}
    found = {
        name: dq_violation(x, dq_of(ROUTES[route], x), jax_nn_dq(x)) for name, x in problems.items()
    }
    assert not any(found.values()), found


OPTIONS = {
    "grouped": dict(heads=4, key_heads=1),
    "window": dict(local_window_size=(40, 0)),
    "cap": dict(logits_soft_cap=50.0),
    "sinks": dict(sinks=np.float32([-3, 6])),
    "dropout": dict(dropout_rate=0.1),
    "documents": dict(segment_ids=np.arange(256)[None] // DOCUMENT),
    "residual": dict(with_residual=True),
    "few_keys": dict(key_length=77, is_causal=False),
    **{f"head_size_{dim}": dict(dim=dim) for dim in (32, 80, 128, 256)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_with_each_kind_of_offset(backend, name):
    dtype = DTYPES[[*OPTIONS].index(name) % 3 == 2]
    for kind in KINDS:
        problem = with_offsets(problem_of(dtype, **OPTIONS[name]), kind)
        assert_true_dq(problem, assert_accurate(problem)["dq"])


@pytest.mark.parametrize("sink", [None, 12])
@pytest.mark.parametrize("shape", [dict(length=48, heads=16), dict(length=600, key_length=77)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_one_tile_holds(backend, shape, sink, dtype):
    """A GPU finds their delta from its own weights, which do not add up to exactly 1."""
    sinks = sink and np.full(shape.get("heads", 2), sink, np.float32)
    problem = CASES["two_sink_keys"](dtype, sinks=sinks, **shape)
    key, value = (np.roll(x, -1, 1) for x in (problem.key, problem.value))  # one sink at each end
    for own in problem, dataclasses.replace(problem, key=key, value=value):
        assert_true_dq(own, assert_accurate(own)["dq"])


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("float16", 64), ("float32", 64)])
def test_long_rows(backend, dtype, dim):
    """A GPU's sums fall short by more the longer they are. One part keeps this one long."""
    problem = with_offsets(problem_of(dtype, 130, 1, dim, key_length=40_000, is_causal=False))
    dq = dq_of(functools.partial(dense, num_splits=1), problem)
    assert_true_dq(problem, dq)


def test_a_long_row_whose_maximum_keeps_rising(backend):
    """What was summed long ago must shrink too."""
    problem = problem_of(length=130, heads=1, key_length=13_000, is_causal=False)
    bias = np.linspace(12, 0, 13_000, dtype=np.float32)
    problem = dataclasses.replace(problem, bias=bias, constant=("bias",))
    step, arguments = make_step(problem, functools.partial(dense, num_splits=1))
    assert_accurate(problem, jax.device_get(quick_jit(step)(arguments)))


def test_a_rising_maximum_shrinks_sums_that_wait_in_registers(backend):
    problem = problem_of(length=130, heads=1, dim=128, key_length=13_000, is_causal=False)
    query, key = problem.query.copy(), problem.key.copy()
    query[..., 0], key[..., 0, 0] = 8, np.linspace(40, 0, 13_000)
    problem = dataclasses.replace(problem, query=query, key=key)
    step, arguments = make_step(problem, functools.partial(dense, num_splits=1))
    assert "kHoldsSettled=True" in lowered_marks(step, arguments)
    assert_accurate(problem, jax.device_get(quick_jit(step)(arguments)))


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(("length", "dim"), [(49, 64), (80, 128), (112, 32), (96, 64)])
def test_a_forward_keeps_the_remainder_that_its_backward_reads(length, dim, reproducible):
    """A shared bias's gradient may rule the short backward out, which the forward is not told."""
    bias = random_array(2, length, length)
    problem = random_problem(64, length, 2, dim, bias=bias, reproducible=reproducible)
    marks = lowered_marks(*make_step(problem))
    assert ("kKeepsRemainder=True" in marks) == ("short_backward" not in marks)


def test_second_derivatives(backend):
    problem = with_offsets(problem_of(length=128))
    arrays = problem.query, problem.key, problem.value, problem.d_output

    def hessian_product(attention, query, key, value, direction):
        def loss(query):
            return jnp.sum(attention(query, key, value) * direction, dtype=np.float32)

        return np.float64(jax.jvp(jax.grad(loss), [query], [direction])[1])

    with jax.default_matmul_precision("highest"):
        exact = hessian_product(jax.nn.dot_product_attention, *map(np.float32, arrays))
    error, bar = (
        np.linalg.norm(hessian_product(x, *arrays) - exact)
        for x in (dense, jax.nn.dot_product_attention)
    )
    assert error <= max(0.01 * np.linalg.norm(exact), 2 * bar)


@pytest.mark.parametrize("name", ["head_size_128", "dropout", "sinks"])
def test_training_gives_the_output_of_inference(backend, name):
    problem = with_offsets(problem_of(**OPTIONS[name]))
    options = dict(OPTIONS[name], dropout_rng=problem.dropout_rng, is_causal=True)
    options.pop("dim", None)
    out = dense(problem.query, problem.key, problem.value, **options)
    assert_same_bits(jax.device_get(out), run_jaxflash(problem)["output"])


def test_the_rule_sees_a_delta_from_the_rounded_output(on_cpu, fresh_traces, monkeypatch):
    monkeypatch.setattr("jaxflash._spec.remainders.is_needed", lambda *_: False)
    problems = [make("bfloat16") for make in CASES.values()]
    assert all(dq_violation(x, dq_of(dense, x), jax_nn_dq(x)) for x in problems)
