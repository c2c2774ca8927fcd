"""A call that `jax.nn.dot_product_attention` accepts gives its result here.

docs/migrating.md lists the exceptions. Two show here: a query that sees no key gives 0 and not the
mean of the values, and the residual is float32 and differentiable.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import quick_jit
from reference import random_array

import jaxflash

# Unequal lengths and grouped heads show that the diagonal and the head order are the same.
SCORES = 2, 6, 20, 27
SHAPES = (2, 20, 6, 64), (2, 27, 2, 64)


def bias(*shape):
    return np.asarray(random_array(*shape))


def mask(*shape):
    return np.asarray(random_array(*shape, seed=2) > -0.5)


def int32(*values):
    return np.array(values, np.int32)


# The positional arguments after query, key and value, and the keywords.
CALLS = {
    "plain": ((), {}),
    "causal": ((), {"is_causal": True, "scale": 0.2, "implementation": "xla"}),
    **{f"rank_{4 - n}": ((bias(*SCORES[n:]), mask(*SCORES[n:])), {}) for n in range(5)},
    "broadcast": ((bias(2, 1, 1, 27), mask(1, 6, 20, 1)), {}),
    "mask_alone": ((None, mask(2, 1, 20, 27)), {"is_causal": True}),
    "all_hidden": ((None, False), {}),
    "python_values": ((0.5, mask(27).tolist()), {"key_value_seq_lengths": [9, 27]}),
    "integer_bias": ((np.arange(27, dtype=np.int32) % 3,), {}),
    "boolean_bias": ((mask(20, 27),), {}),
    "query_lengths": ((), {"query_seq_lengths": int32(0, 13)}),
    "key_lengths": ((), {"key_value_seq_lengths": int32(0, 13)}),
    "lengths_too_long": ((), {"query_seq_lengths": int32(21, -1), "is_causal": True}),
    "int_window": ((), {"local_window_size": 3}),
    "zero_window": ((), {"local_window_size": 0}),
    "tuple_window": ((), {"local_window_size": (5, 2)}),
    "list_window": ((), {"local_window_size": [0, 4], "is_causal": True}),
    "negative_left": ((), {"local_window_size": (-9, 12)}),
    "negative_right": ((), {"local_window_size": (6, -2)}),
    "everything": (
        (bias(6, 20, 27), mask(2, 1, 20, 27)),
        {
            "scale": -0.1,
            "is_causal": True,
            "query_seq_lengths": int32(20, 15),
            "key_value_seq_lengths": int32(9, 27),
            "local_window_size": (6, 1),
        },
    ),
}


def assert_agrees(positional, keywords, shapes=SHAPES, dtype=np.float32):
    sizes = (*shapes, shapes[1], shapes[0])
    *operands, d_output = (random_array(*x, dtype=dtype, seed=i) for i, x in enumerate(sizes))
    if positional and getattr(positional[0], "dtype", None) == np.float32:
        operands, positional = [*operands, positional[0]], positional[1:]

    def step(attention, operands, d_output):
        def attend(*operands):
            return attention(*operands, *positional, return_residual=True, **keywords)

        output, pullback, residual = jax.vjp(attend, *operands, has_aux=True)
        sees_keys = residual > -1e30
        gradients = pullback(jnp.where(sees_keys[..., None], d_output, 0))
        return sees_keys, output, residual, *gradients

    ours = jax.device_get(
        quick_jit(functools.partial(step, jaxflash.dot_product_attention))(operands, d_output)
    )
    with jax.default_device(jax.devices("cpu")[0]):
        widened = jax.tree.map(lambda x: x.astype(np.float32), (operands, d_output))
        their_step = quick_jit(functools.partial(step, jax.nn.dot_product_attention))
        sees_keys, *theirs = jax.device_get(their_step(*widened))
    theirs[0] = np.where(sees_keys[..., None], theirs[0], 0)
    theirs[1] = np.where(sees_keys, theirs[1], -np.inf)

    for a, b in zip(ours[1:], theirs, strict=True):
        assert a.shape == b.shape
        largest = abs(b[np.isfinite(b)]).max(initial=1)
        tolerance = 2e-5 if dtype == np.float32 else 0.01
        np.testing.assert_allclose(a.astype(np.float32), b, rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize("call", CALLS)
def test_calls_in_float32(on_cpu, call):
    assert_agrees(*CALLS[call])


@pytest.mark.parametrize("call", ["causal", "everything"])
def test_calls_in_bfloat16(backend, call):
    assert_agrees(*CALLS[call], dtype=jnp.bfloat16)


@pytest.mark.parametrize(
    "shapes",
    [
        ((20, 6, 8), (27, 2, 8)),
        ((20, 6, 8), (1, 27, 2, 8)),
        ((1, 20, 6, 8), (27, 2, 8)),
        ((6, 8), (27, 2, 8)),
        ((8,), (27, 1, 8)),
        ((6, 8), (2, 8)),
    ],
    ids=str,
)
def test_operands_of_lower_rank(on_cpu, shapes):
    assert_agrees((), {"key_value_seq_lengths": int32(11)}, shapes)


def test_cudnn_runs_the_same_kernels(on_cpu):
    x = random_array(*SHAPES[0])
    output = jaxflash.dot_product_attention(x, x, x, implementation="cudnn")
    np.testing.assert_array_equal(output, jaxflash.dot_product_attention(x, x, x))
