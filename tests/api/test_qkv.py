"""`qkv_attention` gives the bits that three arrays give, and copies nothing."""

import inspect
import re
from functools import partial

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_same_bits
from compiling import quick_jit
from exporting import export_for
from jax import P
from meshes import GATHERS, kernel_operands, make_mesh
from reference import random_array

import jaxflash

LENGTH = 37


def projection(*shape, dtype=jnp.bfloat16):
    """Each head has an offset of its own, as after a bias."""
    return (random_array(*shape) + 2 * random_array(shape[-2], shape[-1], seed=2)).astype(dtype)


def sliced(qkv, num_kv_heads=None, **options):
    axis = -3 if options.get("layout") == "BNTH" else -2
    kv_heads = num_kv_heads or qkv.shape[axis] // 3
    heads = qkv.shape[axis] - 2 * kv_heads
    arrays = jnp.split(qkv, [heads, heads + kv_heads], axis)
    return jaxflash.dot_product_attention(*arrays, **options)


def step(attend, *arrays):
    results, pull_back = jax.vjp(attend, *arrays)
    return results, pull_back(results)


def both(use, *arrays, **options):
    """What `use(attend, *arrays)` gives in place, and on slices."""
    functions = (partial(x, reproducible=True, **options) for x in (jaxflash.qkv_attention, sliced))
    return [quick_jit(partial(use, attend))(*arrays) for attend in functions]


def test_it_takes_the_options_of_dot_product_attention():
    ours, theirs = (
        {
            x.name: x.default
            for x in inspect.signature(f).parameters.values()
            if x.default is not x.empty
        }
        for f in (jaxflash.qkv_attention, jaxflash.dot_product_attention)
    )
    assert ours == theirs | {"num_kv_heads": None}


CASES = {
    "equal_heads": ((2, 300, 6, 64), dict(is_causal=True)),
    "groups": ((2, 300, 8, 64), dict(num_kv_heads=2, is_causal=True)),
    "heads_first": ((2, 5, LENGTH, 64), dict(num_kv_heads=1, layout="BNTH", return_residual=True)),
    "no_batch_and_odd_channels": ((LENGTH, 3, 20), dict(return_residual=True)),
    "batch_axes": ((2, 3, LENGTH, 3, 64), dict(key_value_seq_lengths=np.int32([[9], [30]]))),
    "no_tokens": ((2, 0, 6, 8), {}),
    "no_examples": ((0, LENGTH, 6, 8), {}),
    "plain_jax": ((2, LENGTH, 4, 8), dict(num_kv_heads=1, implementation="xla")),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradient_have_the_bits_of_three_arrays(backend, case):
    shape, options = CASES[case]
    assert_same_bits(*both(step, projection(*shape), **options))


@pytest.mark.parametrize("moving", ["bias sinks alibi_slopes", "scale"])
def test_options_and_their_gradients_count_the_query_heads(backend, moving):
    given = dict(
        bias=random_array(4, LENGTH, LENGTH),
        sinks=random_array(4),
        alibi_slopes=random_array(4, seed=3) / 50,
        scale=np.float32(0.1),
    )

    def use(attend, qkv, given):
        return step(lambda qkv, given: attend(qkv, **given), qkv, given)

    qkv, given = projection(2, LENGTH, 8, 32, dtype="f4"), {x: given[x] for x in moving.split()}
    dropout = dict(dropout_rate=0.2, dropout_rng=jax.random.key(0))
    assert_same_bits(*both(use, qkv, given, num_kv_heads=2, **dropout))


def test_padding_has_no_effect_and_gets_gradient_zero(backend):
    qkv, lengths = projection(2, LENGTH, 6, 64), np.int32([20, LENGTH])
    qkv[0, 20:] = np.nan
    found, expected = both(step, qkv, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    assert_same_bits(found, expected)
    _, (gradient,) = found
    assert jnp.isfinite(gradient).all() and not gradient[0, 20:].any()


def scanned(attend, qkv):
    def layer(x, _):
        return jnp.tile(jax.checkpoint(attend)(x), (2, 1)), None

    return step(lambda x: jax.lax.scan(layer, x, length=2)[0], qkv)


def mapped_over_biases(attend, qkv):
    biases = random_array(2, 1, qkv.shape[1])
    return jax.vmap(lambda bias: step(partial(attend, bias=bias), qkv))(biases)


def linearized(attend, qkv):
    out, push = jax.linearize(partial(attend, forward_mode=True), qkv)
    return push(qkv), jax.linear_transpose(push, qkv)(out)


def second_derivatives(attend, qkv):
    gradient = jax.grad(lambda x: (attend(x) ** 2).sum())
    return jax.jvp(gradient, (qkv,), (qkv,))[1], step(gradient, qkv)[1]


@pytest.mark.parametrize("use", [scanned, mapped_over_biases, linearized])
def test_transformations_keep_the_bits(backend, use):
    assert_same_bits(*both(use, projection(1, 9, 4, 16, dtype="f4"), num_kv_heads=1))


def test_second_derivatives_are_those_of_three_arrays(backend):
    """Their terms are added in another order."""
    qkv = projection(1, 5, 4, 16, dtype="f4") / 4
    found, expected = both(second_derivatives, qkv, num_kv_heads=1)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, expected)


def test_an_exported_step_runs(backend):
    qkv = projection(2, LENGTH, 6, 64)
    train = jax.jit(
        partial(step, partial(jaxflash.qkv_attention, reproducible=True, is_causal=True))
    )
    exported = export_for(backend, train)(qkv)
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(qkv), train(qkv))


def moves(text, backend, least_size):
    ends = ["cuda_launch"] if backend == "gpu" else ["cpu_forward", "cpu_backward"]
    forward, backward = (
        y for x in ends for y in hlo.moves_around(text, f"jaxflash_{x}", least_size)
    )
    return forward + backward


@pytest.mark.parametrize("kv_heads", [8, 2])
def test_the_compiled_step_moves_no_heads(backend, kv_heads):
    # A CPU moves bfloat16 as float32, which would pass for computing. A GPU splits float32.
    dtype = jnp.bfloat16 if backend == "gpu" else jnp.float32
    qkv = jax.ShapeDtypeStruct((16, 1024, 8 + 2 * kv_heads, 64), dtype)
    ours, theirs = (
        jax.jit(partial(step, partial(x, num_kv_heads=kv_heads, is_causal=True))).lower(qkv)
        for x in (jaxflash.qkv_attention, sliced)
    )
    keys = 16 * 1024 * kv_heads * 64
    assert moves(theirs.compile().as_text(), backend, keys)
    assert not moves(ours.compile().as_text(), backend, keys)


def on_mesh(mesh, spec, attend, qkv):
    """The step's results, and its compiled text."""
    with jax.set_mesh(mesh):
        placed = jax.device_put(qkv, spec)
        compiled = quick_jit(partial(step, attend)).lower(placed).compile()
        return compiled(placed), compiled.as_text()


@pytest.mark.parametrize("kind", ["automatic", "explicit", "manual"])
def test_shards_of_the_batch_are_read_in_place(on_cpu, kind):
    qkv, attend = (
        projection(4, LENGTH, 8, 16, dtype="f4"),
        partial(jaxflash.qkv_attention, num_kv_heads=2),
    )
    mesh = make_mesh("explicit" if kind == "manual" else kind, (4, 1))
    on_shards = jax.shard_map(attend, out_specs=P("batch")) if kind == "manual" else attend
    found, text = on_mesh(mesh, P("batch"), on_shards, qkv)
    assert_same_bits(found, quick_jit(partial(step, attend))(qkv))
    assert not re.search(GATHERS, text) and not moves(text, "cpu", LENGTH * 2 * 16)
    assert [np.prod(first) for first, *_ in kernel_operands(text)] == [qkv.size // 4] * 2


@pytest.mark.parametrize(
    ("kind", "shape", "batch", "kv_heads", "parts", "gathers"),
    [
        ("automatic", (2, 2), 4, 2, 4, False),
        ("automatic", (1, 4), 2, 4, 4, False),
        ("automatic", (1, 4), 4, 4, 1, True),  # which passes for a sharded batch
        ("mixed", (2, 2), 4, 2, 4, False),
        ("explicit", (2, 2), 4, 2, 4, False),
        ("explicit", (1, 4), 2, 2, 4, True),  # which JAX cannot slice
    ],
)
def test_a_sharded_head_axis_is_right(on_cpu, kind, shape, batch, kv_heads, parts, gathers):
    qkv = projection(batch, LENGTH, 8 + 2 * kv_heads, 16, dtype="f4") / 4
    attend, mesh = partial(jaxflash.qkv_attention, num_kv_heads=kv_heads), make_mesh(kind, shape)
    found, text = on_mesh(mesh, P("batch", None, "heads"), attend, qkv)
    expected = quick_jit(partial(step, attend))(qkv)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, expected)
    assert gathers or "all-gather" not in text
    if parts > 1:
        queries = batch * LENGTH * 8 * 16 // parts
        assert [np.prod(first) for first, *_ in kernel_operands(text)] == [queries] * 2


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((5, 24), {}, ValueError, r"`qkv` has shape \(5, 24\).* at least 3 axes"),
        ((5, 3, 0), {}, ValueError, "head size of at least 1"),
        ((5, 8, 4), {}, ValueError, "`qkv` has 8 heads.* pass `num_kv_heads`"),
        ((5, 0, 4), {}, ValueError, "`qkv` has 0 heads"),
        ((2, 5, 3, 12, 4), {}, ValueError, r"looks like \(batch, length, 3, heads, dim\)"),
        ((5, 9, 4), dict(num_kv_heads=2), ValueError, "`num_kv_heads` is 2, but the 9 heads"),
        ((5, 8, 4), dict(num_kv_heads=4), ValueError, "`num_kv_heads` is 4, but the 8 heads"),
        ((5, 8, 4), dict(num_kv_heads=0), ValueError, "`num_kv_heads` is 0"),
        ((5, 8, 4), dict(num_kv_heads=2.0), TypeError, "`num_kv_heads` is .* Python int"),
        ((5, 6, 4), dict(sinks=np.ones(6)), ValueError, r"`sinks` .* must have \(2,\)"),
        ((5, 6, 4), dict(layout="TBNH"), ValueError, "`layout` is"),
        ((2**30, 3, 4), {}, ValueError, "`qkv` has length 1073741824"),
    ],
)
def test_bad_arguments_are_explained(shape, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(
            partial(jaxflash.qkv_attention, **options), jax.ShapeDtypeStruct(shape, "f4")
        )


def test_other_dtypes_are_refused():
    with pytest.raises(TypeError, match="`qkv` has dtype float8_e4m3fn"):
        jaxflash.qkv_attention(np.ones((5, 3, 8), jnp.float8_e4m3fn))
