"""vmap, grad and shard_map over the options' operands, against the rule on each plain call."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from accuracy import ARRAYS, assert_accurate, make_step
from compiling import quick_jit
from jax.sharding import PartitionSpec as P
from meshes import ROWS, make_mesh
from option_draws import problem_with_every_option
from reference import GRADIENT_NAMES, exact_attention, random_array

import jaxflash

ITEMS = 3
OPTIONS = (
    *("bias", "mask", "query_seq_lengths", "key_value_seq_lengths", "local_window_size"),
    *("query_offset", "segment_ids", "scale", "alibi_slopes", "sinks", "dropout_rng"),
)


def items_that_differ_in(mapped):
    """Returns the problems, their arguments with the mapped ones stacked, and vmap's axes."""
    drawn = [problem_with_every_option(seed=seed) for seed in range(ITEMS)]
    problems = [replace(drawn[0], **{name: getattr(x, name) for name in mapped}) for x in drawn]
    each = [make_step(problem)[1] for problem in problems]
    stacked = jax.tree.map(lambda *x: np.stack(x), *each)
    axes = {name: 0 if name in mapped else None for name in stacked}
    return problems, each[0] | {name: stacked[name] for name in mapped}, axes


def assert_vmap_is_accurate(mapped):
    problems, arguments, axes = items_that_differ_in(mapped)
    results = jax.device_get(quick_jit(jax.vmap(make_step(problems[0])[0], [axes]))(arguments))
    for item, problem in enumerate(problems):
        assert_accurate(problem, {name: x[item] for name, x in results.items()})


@pytest.mark.parametrize("bit", range(4))
def test_vmap_over_some_options(on_cpu, bit):
    """Of any two options, some case maps one and not the other."""
    assert_vmap_is_accurate([x for number, x in enumerate(OPTIONS, 1) if number >> bit & 1])


@pytest.mark.parametrize(
    "mapped",
    [ARRAYS, OPTIONS, ARRAYS + OPTIONS, ("d_output",)],
    ids=["arrays", "options", "everything", "cotangent"],
)
def test_vmap_of_gradients(backend, mapped):
    assert_vmap_is_accurate(mapped)


def test_gradients_of_vmap_sum_over_items_for_shared_options(backend):
    problems, arguments, _ = items_that_differ_in(ARRAYS)

    def attention(query, key, value, **options):
        attend = functools.partial(jaxflash.dot_product_attention, **options)
        return jax.vmap(attend)(query, key, value)

    results = jax.device_get(quick_jit(make_step(problems[0], attention)[0])(arguments))
    exacts = [exact_attention(problem) for problem in problems]
    for name in GRADIENT_NAMES.values():
        expected = sum(exact[name].value for exact in exacts)
        floor = np.linalg.norm([exact[name].magnitude for exact in exacts]) * 2**-7
        assert np.linalg.norm(results[name] - expected) < floor, name


@pytest.mark.parametrize("option", GRADIENT_NAMES)
def test_gradient_of_one_option_alone(on_cpu, option):
    problem = problem_with_every_option(with_residual=False)
    arguments = make_step(problem)[1]
    d_output, _ = arguments.pop("d_output"), arguments.pop("d_residual")
    static = {"logits_soft_cap": problem.logits_soft_cap, "dropout_rate": problem.dropout_rate}

    def loss(x):
        output = jaxflash.dot_product_attention(**arguments | {option: x}, **static)
        return (output * d_output).sum()

    gradient = quick_jit(jax.grad(loss))(arguments[option])
    assert_accurate(problem, {GRADIENT_NAMES[option]: np.asarray(gradient)})


def test_checkpoint_drops_the_same_scores_again(backend):
    problem = problem_with_every_option()

    def attention(query, key, value, **options):
        attend = functools.partial(jaxflash.dot_product_attention, **options)
        return jax.checkpoint(attend)(query, key, value)

    step, arguments = make_step(problem, attention)
    assert_accurate(problem, jax.device_get(quick_jit(step)(arguments)))


@pytest.mark.parametrize("bias_shape", [(1, 1), (2, 1), (1, 4), (2, 4)], ids=str)
def test_shard_map_sums_the_gradients_of_replicated_options(bias_shape):
    """There is no dropout, since its coordinates are local to a shard."""
    mask = random_array(2, 1, 40, 50) > -1
    bias = random_array(*bias_shape, 40, 50)
    problem = problem_with_every_option(bias=bias, mask=mask, dropout_rate=0.0)
    mesh = make_mesh("automatic")
    specs = {
        **dict.fromkeys(("query", "key", "value"), ROWS),
        **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), P("batch")),
        **dict.fromkeys(("mask", "query_offset", "segment_ids"), P("batch")),
        **dict.fromkeys(("alibi_slopes", "sinks"), P("heads")),
        **dict.fromkeys(("scale", "local_window_size"), P()),
        "bias": P(
            *(x if n > 1 else None for x, n in zip(mesh.axis_names, bias_shape, strict=True))
        ),
    }

    def attention(**given):
        @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=(ROWS, ROWS))
        def on_shard(local):
            return jaxflash.dot_product_attention(**given | local)

        return on_shard({name: given[name] for name in specs})

    step, arguments = make_step(problem, attention)
    assert_accurate(problem, jax.device_get(quick_jit(step)(arguments)))
