"""An error's remedy works, and does not ask for a copy of a cache."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import random_array

import jaxflash

X = random_array(2, 4, 2, 16, dtype=jnp.bfloat16)
FP8 = X.astype(jnp.float8_e4m3fn)


def paged(query=X, key_pages=X, value_pages=X, **options):
    return jaxflash.paged_attention(query, key_pages, value_pages, [[0], [1]], 4, **options)


def dense(query=X, key=X, value=X, **options):
    return jaxflash.dot_product_attention(query, key, value, **options)


@pytest.mark.parametrize(
    ("call", "changes", "converted"),
    [
        (paged, {"query": np.float32(X)}, "query"),
        (paged, {"query": np.float32(X), "value_pages": None, "value_dim": 8}, "query"),
        (paged, {"query": FP8}, "query"),
        (dense, {"query": np.float32(X)}, "query"),
        (dense, {"key": np.float32(X)}, "key"),
        (dense, {"value": np.float16(X)}, "value"),
        (dense, {"key": FP8}, "value"),
        (dense, {"query": FP8, "value": FP8}, "key"),
        (dense, {"mask": np.ones((2, 4, 4), bool), "query": X.repeat(2, 2)}, "mask"),
    ],
)
def test_the_remedy_changes_the_odd_argument_and_works(backend, call, changes, converted):
    with pytest.raises((TypeError, ValueError)) as caught:
        call(**changes)
    remedy = re.search(r"`([^`]*)`\.$", str(caught.value))[1]
    names = dict.fromkeys(("query", "key", "value", "key_pages"), X) | {"jaxflash": jaxflash}
    assert re.match(rf"(jaxflash.quantize\()?{converted}\b", remedy)
    jax.eval_shape(lambda: call(**changes | {converted: eval(remedy, names | changes)}))


@pytest.mark.parametrize(
    "changes",
    [
        {"value_pages": np.float32(X)},
        {"key_pages": FP8},
        {"key_pages": X.astype(np.int16), "value_pages": X.astype(np.int16)},
    ],
)
def test_a_cache_of_the_wrong_dtype_is_to_be_allocated_anew(backend, changes):
    with pytest.raises(TypeError, match=r"_pages` has dtype .*\. Allocate [^`]*$"):
        paged(**changes)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxflash.attention_weights(np.float32(X), X),
        lambda: jaxflash.attention_weights(X.repeat(2, 0), X),
        lambda: jaxflash.top_keys(np.float32(X), X, X[..., 0], 2),
        lambda: paged(np.float32(X), value_pages=None, value_dim=8),
    ],
)
def test_a_call_without_values_is_not_told_of_them(call):
    with pytest.raises((TypeError, ValueError), match="`query` has") as caught:
        call()
    assert "value" not in str(caught.value)


def flax(**options):
    return jaxflash.flax.attention_fn(X, X, X, **options)


def equinox(**options):
    layer = jaxflash.equinox.MultiheadAttention(2, 16, key=jax.random.key(0))
    return layer(*[X[0, :, 0]] * 3, **options)


@pytest.mark.parametrize("adapter", [flax, equinox])
def test_the_adapters_take_the_options_that_errors_offer(backend, adapter):
    plain = jax.jit(lambda: adapter(implementation="xla"))
    assert "jaxflash_c" not in plain.lower().as_text()
    assert "jaxflash_c" in jax.jit(adapter).lower().as_text()
    for name, value in [("layout", "BNTH"), ("return_residual", True)]:
        with pytest.raises(TypeError, match=rf"`{name}` is {value!r}, but .* has no such option"):
            adapter(**{name: value})
