"""Operands that examples share: under nested vmaps, and as the copies that automatic axes make."""

import functools
import math
import re
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import ARRAYS, assert_accurate, assert_same_bits, make_step
from compiling import quick_jit
from option_draws import problem_with_every_option
from reference import exact_attention, random_array, random_problem

import jaxflash
from jaxflash._rules import lowering


def test_only_the_query_is_mapped_and_along_its_second_axis(backend):
    """Under vmap each item has its own gradients. Those of vmap are their sums."""
    problem = random_problem(2, 64, 4, 64, bias=random_array(1, 1, 64, 64), with_residual=False)
    queries = random_array(2, 3, 64, 4, 64, dtype=jnp.bfloat16)
    items = [replace(problem, query=queries[:, item]) for item in range(3)]
    attend, axes = jaxflash.dot_product_attention, (1, None, None, None)

    def gradient(function):
        return jax.grad(lambda *x: (function(*x) * problem.d_output).sum(), range(4))

    @quick_jit
    def both_orders(*x):
        return jax.vmap(gradient(attend), axes)(*x), gradient(jax.vmap(attend, axes))(*x)

    each, summed = jax.device_get(both_orders(queries, problem.key, problem.value, problem.bias))
    names = "dq", "dk", "dv", "dbias"
    for n, item in enumerate(items):
        assert_accurate(item, {name: x[n] for name, x in zip(names, each, strict=True)})
        assert_accurate(item, {"dq": summed[0][:, n]})
    exacts = [exact_attention(item) for item in items]
    for name, x in zip(names[1:], summed[1:], strict=True):
        expected = sum(exact[name].value for exact in exacts)
        assert x.shape == expected.shape
        assert np.linalg.norm(x - expected) <= 0.01 * np.linalg.norm(expected), name


# Which of the nested vmaps, from the outermost, map each argument. The bias is the same for the
# examples of an item, and the other options are not.
NESTINGS = {
    "two": dict(key="10", value="01", bias="01", mask="10", sinks="10", d_output="11"),
    "three": dict(
        query="110",
        key="010",
        value="100",
        bias="101",
        mask="010",
        query_offset="101",
        scale="001",
        dropout_rng="011",
        d_output="111",
    ),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_nested_vmaps_of_gradients(backend, nesting):
    maps = {name: np.array([*bits]) == "1" for name, bits in NESTINGS[nesting].items()}
    counts = (2, 3, 2)[: len(maps["key"])]
    drawn = {at: problem_with_every_option(seed=n) for n, at in enumerate(np.ndindex(counts))}
    first = drawn[(0,) * len(counts)]
    step, arguments = make_step(first)

    def stacked(name, is_mapped):
        shape = np.where(is_mapped, counts, 1)
        items = [make_step(drawn[at])[1][name] for at in np.ndindex(*shape)]
        return jax.tree.map(lambda *x: np.reshape(x, (*shape[is_mapped], *x[0].shape)), *items)

    arguments |= {name: stacked(name, is_mapped) for name, is_mapped in maps.items()}
    for level in reversed(range(len(counts))):
        axes = {name: 0 if name in maps and maps[name][level] else None for name in arguments}
        step = jax.vmap(step, [axes])
    results = jax.device_get(quick_jit(step)(arguments))
    for at in drawn:
        own = {name: getattr(drawn[*(at * is_mapped)], name) for name, is_mapped in maps.items()}
        assert_accurate(replace(first, **own), {name: x[at] for name, x in results.items()})


def test_nested_vmaps_over_packed_tokens(backend):
    """The queries' offsets follow the outer one, and the keys the inner one."""

    def step(query, key, value, offsets):
        options = dict(cu_seqlens_q=offsets, cu_seqlens_k=[0, 90, 91, 200], is_causal=True)
        attend = functools.partial(jaxflash.varlen_attention, reproducible=True, **options)
        output, pullback = jax.vjp(attend, query, key, value)
        return output, *pullback(query)

    queries = random_array(2, 3, 200, 2, 64, dtype=jnp.bfloat16)
    keys, value = queries[0, ::-1], queries[1, 0]
    offsets = np.array([[0, 100, 100, 200], [5, 6, 150, 170]], np.int32)
    nested = jax.vmap(jax.vmap(step, (0, 0, None, None)), (0, None, None, 0))
    results, alone = (
        jax.device_get(quick_jit(nested)(queries, keys, value, offsets)),
        quick_jit(step),
    )
    for i, j in np.ndindex(2, 3):
        expected = alone(queries[i, j], keys[j], value, offsets[i])
        assert_same_bits(tuple(x[i, j] for x in results), expected)


def loss(*operands, **options):
    return jaxflash.dot_product_attention(*operands, **options).astype(jnp.float32).sum()


def nested(function):
    return jax.vmap(jax.vmap(function, (0, None, 0, None, None)), (0, 0, None, None, None))


def gradient_of_total(function):
    return jax.grad(lambda *operands: function(*operands).sum(), range(4))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("step", "bias_gradients"),
    [
        pytest.param(nested(jax.grad(loss, range(4))), 15, id="vmap of grad"),
        pytest.param(gradient_of_total(nested(loss)), 15, id="grad of vmap"),
        pytest.param(
            gradient_of_total(nested(functools.partial(loss, forward_mode=True))), 1, id="summed"
        ),
    ],
)
def test_vmap_is_one_call_and_copies_nothing_unmapped(
    hopper, no_compiler, platform, step, bias_gradients
):
    if platform == "cuda" and sys.platform != "linux":
        pytest.skip("the CUDA handler needs Linux")
    shapes = (3, 5, 2, 24, 4, 8), (3, 2, 64, 2, 8), (5, 2, 64, 2, 16), (4, 24, 64)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    traced = jax.jit(step).trace(*operands, jax.ShapeDtypeStruct((2, 1, 24, 64), bool))
    text = traced.lower(lowering_platforms=(platform,)).as_text()

    _, (_, results) = calls = re.findall(r"custom_call @jaxflash.* : \((.*)\) -> (.*)", text)
    for arguments, _ in calls:
        sizes = [
            math.prod(map(int, x.split("x"))) for x in re.findall(r"<([\dx]+)x\D", arguments)[:7]
        ]
        query, key, value, _, _, bias, mask_words = sizes
        assert [query, key, value, bias] == [math.prod(shape) for shape in shapes]
        assert mask_words == 2 * 24 * 64 // 32
    (entries,) = re.findall(r"<(\d+)x(\d+)x1x1x\d+x24x64x", results)
    assert math.prod(map(int, entries)) == bias_gradients


GROUPED = {
    "gqa": lambda: problem_with_every_option(4),
    "mqa": lambda: random_problem(
        *(4, 150, 4, 64),
        key_heads=1,
        bias=random_array(1, 1, 150, 150, dtype=jnp.bfloat16),
        mask=random_array(150, 150, seed=2) > -1,
        reproducible=True,
    ),
    "mqa, in any order": lambda: random_problem(6, 150, 4, 64, key_heads=1, is_causal=True),
    "gqa, reproducible": lambda: random_problem(
        6, 150, 8, 64, key_heads=4, is_causal=True, reproducible=True
    ),
}


@pytest.mark.parametrize("case", GROUPED)
def test_one_device_may_hold_several_groups(backend, monkeypatch, case):
    """As it does when a mesh shards only the batch, or only the heads. The items share keys."""
    monkeypatch.setattr(lowering, "automatic_devices", lambda ctx: 4)
    problem = GROUPED[case]()
    step, arguments = make_step(problem)
    mapped = {x: [arguments[x], arguments[x][::-1]] for x in ARRAYS if x not in ("key", "value")}
    axes = {name: 0 if name in mapped else None for name in arguments}
    arguments |= {name: np.stack(x) for name, x in mapped.items()}
    lowered = quick_jit(jax.vmap(step, [axes])).lower(arguments)
    assert lowered.as_text().count('num_batch_dims = "3"') == 2

    results = jax.device_get(lowered.compile()(arguments))
    for item in range(2):
        own = replace(problem, **{name: x[item] for name, x in mapped.items()})
        assert_accurate(own, {name: x[item] for name, x in results.items()})
