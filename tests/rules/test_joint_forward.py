"""The forward and its tangent are one kernel, until a transformation tells them apart."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_same_bits
from reference import random_array

import jaxflash
from jaxflash._backends.cuda.jit import build

X, DX = (random_array(2, 200, 2, 64, seed=seed, dtype=jnp.bfloat16) for seed in (0, 1))


def attend(x, **options):
    return jaxflash.dot_product_attention(x, x, x, forward_mode=True, **options)


def jvp(x, dx, function=attend):
    return jax.jvp(function, [x], [dx])


@pytest.fixture
def kernels_of(hopper, fresh_traces, monkeypatch):
    """Gives the attention kernels that a function of X and DX launches on Hopper."""
    found = set()

    def note(kernel, *_):
        if kernel.function.startswith("sm90::"):
            found.add("joint" if kernel.config.get("kIsForward") else kernel.function[6:])
        return b""

    def lower(function):
        jax.jit(function).trace(X, DX).lower(lowering_platforms=("cuda",))
        return found

    monkeypatch.setattr(build, "cubin", note)
    return lower


def loss(x, function=attend):
    return function(x).astype(jnp.float32).sum()


def scanned(x):
    return jax.lax.scan(lambda x, _: (attend(x), None), x, length=2)[0]


def in_float16(x):
    return attend(x.astype(jnp.float16))


APART, TRAINING = {"forward", "tangent"}, {"forward", "backward"}
LAUNCHES = {
    "jvp": (jvp, {"joint"}),
    "jit": (partial(jvp, function=jax.jit(attend)), {"joint"}),
    "scan": (partial(jvp, function=scanned), {"joint"}),
    "checkpoint": (partial(jvp, function=jax.checkpoint(attend)), {"joint"}),
    "vmap": (lambda x, dx: jax.vmap(jvp)(x[:, None], dx[:, None]), {"joint"}),
    "only tangents mapped": (lambda x, dx: jax.vmap(partial(jvp, x))(dx[None]), APART),
    "linearize": (lambda x, dx: jax.linearize(attend, x)[1](dx), APART),
    "unused tangent": (lambda x, dx: jvp(x, dx)[0], {"forward"}),
    "float16": (partial(jvp, function=in_float16), APART),
    "reproducible": (partial(jvp, function=partial(attend, reproducible=True)), APART),
    "grad": (lambda x, _: jax.grad(loss)(x), TRAINING),
    "grad of checkpoint": (lambda x, _: jax.grad(loss)(x, jax.checkpoint(scanned)), TRAINING),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_which_kernels_run(kernels_of, name):
    function, expected = LAUNCHES[name]
    assert kernels_of(function) == expected


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"]
)
def test_a_custom_rule_that_calls_jvp_can_be_transposed(on_cpu, wrap):
    """The output then feeds what is not linear, and so must not seem to follow the tangent."""

    def squares(x):
        return attend(x) ** 2

    by_rule = jax.custom_jvp(squares)
    by_rule.defjvp(lambda x, dx: jvp(*x, *dx, squares))
    found, expected = (jax.grad(loss)(X, f) for f in (wrap(by_rule), squares))
    assert np.any(expected != 0)
    assert_same_bits(found, expected)
