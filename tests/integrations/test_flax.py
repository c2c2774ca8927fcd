"""Flax's layers, with and without `jaxflash.flax.attention_fn`."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import quick_jit
from flax import linen, nnx
from layers import (
    assert_as_accurate,
    assert_same,
    normal,
    output_and_gradients,
    random_like,
    random_mask,
)

from jaxflash import masks
from jaxflash.flax import attention_fn

pytestmark = pytest.mark.usefixtures("on_cpu")

WIDTH = 16
OURS = {"attention_fn": attention_fn}


def run_linen(x, mask, **settings):
    layer = linen.MultiHeadAttention(2, use_bias=False, **settings)
    weights = random_like(jax.eval_shape(layer.init, jax.random.key(0), x))
    return output_and_gradients(lambda weights, x: layer.apply(weights, x, mask=mask), weights, x)


def split_nnx(heads=4, **settings):
    def make():
        return nnx.MultiHeadAttention(heads, WIDTH, decode=False, rngs=nnx.Rngs(0), **settings)

    graph, outline = nnx.split(nnx.eval_shape(make))
    return graph, random_like(outline)


@pytest.mark.parametrize(
    ("batch", "mask"),
    [((), random_mask(2, 5, 5)), ((3, 2), random_mask(3, 2, 1, 5, 5) * np.float32(0.5))],
    ids=["unbatched, boolean mask", "two batch axes, float mask"],
)
def test_linen_gives_the_same_outputs_and_gradients(batch, mask):
    x = normal(*batch, 5, WIDTH)
    settings = dict(dropout_rate=0.5, deterministic=True, precision="highest")
    assert_same(run_linen(x, mask, **settings, **OURS), run_linen(x, mask, **settings))


def test_linen_is_as_accurate_in_bfloat16(backend):
    x, mask = normal(3, 12, WIDTH), np.tri(12)
    ours = run_linen(x, masks.causal(), dtype=jnp.bfloat16, force_fp32_for_softmax=True, **OURS)
    exact = run_linen(x, mask, precision="highest")
    assert_as_accurate(ours, run_linen(x, mask, dtype=jnp.bfloat16), exact)


def test_nnx_gives_the_same_outputs_and_gradients_with_grouped_heads():
    def run(**settings):
        def apply(weights, x, memory):
            mask = random_mask(3, 1, 5, 7).astype(np.float32)
            return nnx.merge(graph, weights)(x, memory, mask=mask, is_causal=True)

        graph, weights = split_nnx(num_kv_heads=2, **settings)
        return output_and_gradients(apply, weights, normal(3, 5, WIDTH), normal(3, 7, WIDTH))

    assert_same(run(**OURS), run())


def decode_and_run_stock(flavour, dtype):
    """Our outputs token by token, and those of Flax's own attention in one causal pass."""
    x, cache_shape = normal(2, 8, WIDTH), (2, 16, WIDTH)
    settings = dict(qkv_features=128, use_bias=False, dtype=dtype, precision="highest")
    if flavour == "linen":
        stock = linen.MultiHeadAttention(2, **settings)
        # The flag reaches us at every step, as it does from some releases of NNX.
        layer = stock.clone(decode=True, attention_fn=partial(attention_fn, is_causal=True))
        outline = jax.eval_shape(layer.init, jax.random.key(0), normal(*cache_shape))
        weights = {"params": random_like(outline["params"])}
        state = {"cache": jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), outline["cache"])}
        expected = quick_jit(partial(stock.apply, mask=np.tri(8)))(weights, x)

        def step(state, token):
            return layer.apply(weights | state, token, mutable=["cache"])
    else:
        stock = nnx.merge(*split_nnx(2, **settings))
        expected = quick_jit(lambda x: stock(x, is_causal=True))(x)
        layer = nnx.merge(*split_nnx(2, **settings, **OURS))
        layer.init_cache(cache_shape, dtype)
        graph, state = nnx.split(layer)

        def step(state, token):
            layer = nnx.merge(graph, state)
            return layer(token, decode=True, is_causal=True), nnx.state(layer)

    step, outputs = quick_jit(step), []
    for token in np.split(x, 8, axis=1):
        out, state = step(state, token)
        outputs.append(out)
    return np.concatenate(outputs, axis=1), np.asarray(expected)


@pytest.mark.parametrize("flavour", ["linen", "nnx"])
def test_decoding_token_by_token_equals_one_causal_pass(backend, flavour):
    with jax.default_device(jax.devices("cpu")[0]):
        ours, exact = decode_and_run_stock(flavour, jnp.float32)
    assert_same(ours, exact)
    ours, theirs = decode_and_run_stock(flavour, jnp.bfloat16)
    assert_as_accurate([ours], [theirs], [exact])


def test_a_bias_and_a_mask_broadcast_over_different_batch_axes():
    arguments = *normal(3, 2, 3, 4, 5, 2, 8), normal(3, 1, 2, 5, 5, seed=4)
    mask = random_mask(2, 1, 4, 1, 1, 5)
    ours, theirs = (
        output_and_gradients(partial(function, mask=mask), *arguments)
        for function in (attention_fn, linen.dot_product_attention)
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("bias_batch", "mask_batch", "train"),
    [((1, 1), (3, 5), True), ((1, 1), (1, 5), False), ((1, 5), (3, 5), False)],
)
def test_neither_bias_nor_mask_is_expanded(bias_batch, mask_batch, train):
    x, bias = normal(3, 5, 37, 2, 4), normal(*bias_batch, 2, 37, 41)
    memory, mask = normal(3, 5, 41, 2, 4), normal(*mask_batch, 1, 37, 41)

    def loss(x, bias):
        return attention_fn(x, memory, memory, bias, mask).sum()

    text = jax.jit(jax.grad(loss, (0, 1)) if train else loss).lower(x, bias).as_text()
    # The second form is the mask, packed into two words a row.
    leading = re.findall(r"tensor<((?:\d+x)*)37x(?:41x|2xui32)", text)
    counts = {math.prod(map(int, axes.split("x")[:-1])) for axes in leading}
    assert counts == {2 * math.prod(bias_batch), math.prod(mask_batch)}


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_shared_or_not_over_heads_and_every_batch_axis(broadcast):
    # With equal scores and one-hot values, the output is the matrix of weights.
    zeros = np.zeros((2, 3, 32, 2, 32), np.float32)
    values = zeros + np.eye(32, dtype=np.float32)[:, None]
    options = dict(mask=np.ones((3, 1, 1, 32)), dropout_rate=0.25, broadcast_dropout=broadcast)

    @quick_jit
    def weights_for(rng):
        out = attention_fn(zeros, zeros, values, dropout_rng=rng, **options)
        return out.swapaxes(2, 3).reshape(12, 32 * 32)

    weights = np.asarray(weights_for(jax.random.key(0)))
    np.testing.assert_allclose(weights[weights != 0], 1 / 32 / 0.75, rtol=1e-6)
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.05)
    assert len(np.unique(weights, axis=0)) == (1 if broadcast else 12)
    assert (weights != np.asarray(weights_for(jax.random.key(1)))).any()


def test_a_mask_object_spans_the_last_batch_axis():
    x, bias, lengths = normal(2, 3, 5, 2, 4), normal(3, 1, 5, 5), np.array([1, 5, 3])
    ours = quick_jit(attention_fn)(x, x, x, bias, masks.prefix(lengths))
    dense = np.arange(5) < lengths[:, None, None, None]
    assert_same(ours, quick_jit(linen.dot_product_attention)(x, x, x, bias, dense))


def test_a_training_layer_passes_its_dropout_on():
    layer = linen.MultiHeadAttention(2, dropout_rate=0.5, broadcast_dropout=False, **OURS)
    x, rng = np.stack([normal(9, WIDTH)] * 2), jax.random.key(0)
    weights = random_like(jax.eval_shape(partial(layer.init, deterministic=True), rng, x))
    apply = quick_jit(partial(layer.apply, deterministic=False))
    first, second = np.asarray(apply(weights, x, dropout_rng=rng))
    assert abs(first - second).mean() > 0.1


@pytest.mark.parametrize("flavour", ["linen", "nnx"])
def test_sown_weights_are_those_of_flax_from_before_dropout(flavour):
    x, mask = normal(2, 3, 5, WIDTH), random_mask(2, 3, 1, 5, 5)
    call = dict(mask=mask, sow_weights=True, deterministic=False)

    def sown_by_linen(**settings):
        layer, rng = linen.MultiHeadAttention(2, dropout_rate=0.5, **settings), jax.random.key(0)
        weights = random_like(jax.eval_shape(partial(layer.init, deterministic=True), rng, x))
        return layer.apply(weights, x, **call, dropout_rng=rng, mutable="intermediates")[1]

    def sown_by_nnx(**settings):
        layer = nnx.merge(*split_nnx(dropout_rate=0.5, keep_rngs=False, **settings))
        layer(x, **call, rngs=nnx.Rngs(0))
        return nnx.to_pure_dict(nnx.state(layer, nnx.Intermediate))

    sown = sown_by_linen if flavour == "linen" else sown_by_nnx
    ours, theirs = (quick_jit(partial(sown, **settings))() for settings in (OURS, {}))
    assert len(jax.tree.leaves(theirs)) == 1
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert_same(ours, theirs)


def test_a_query_that_sees_no_key_gives_zero():
    x, is_token = normal(3, 2, 4), np.array([1, 1, 0])
    out = quick_jit(attention_fn)(x, x, x, mask=np.outer(is_token, is_token))
    assert np.asarray(out).any((1, 2)).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("dtypes", "dtype", "expected"),
    [
        (["float32"] * 3, "bfloat16", "bfloat16"),
        (["bfloat16"] * 3, None, "bfloat16"),
        (["bfloat16", "float32", "float32"], None, "float32"),  # as with NNX's default cache
    ],
)
def test_dtypes_are_promoted_as_in_flax(dtypes, dtype, expected):
    operands = [jax.ShapeDtypeStruct((3, 2, 4), x) for x in dtypes]
    for function in (attention_fn, linen.dot_product_attention):
        assert jax.eval_shape(partial(function, dtype=dtype), *operands).dtype == expected


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({"qk_attn_weights_einsum_cls": lambda: jnp.einsum}, {}, "`qk_attn_weights_einsum_cls`"),
        ({"attn_weights_value_einsum_cls": lambda: jnp.einsum}, {}, "`attn_weights_value_einsum`"),
        ({}, {"mask": np.ones((2, 3, 1, 5, 5))}, r"`mask` has shape \(2, 3, 1, 5, 5\)"),
    ],
)
def test_what_linen_passes_is_never_ignored(settings, call, message):
    layer = linen.MultiHeadAttention(2, **settings, **OURS)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(partial(layer.init, **call), jax.random.key(0), normal(3, 2, 5, WIDTH))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input_positions": np.arange(5)}, ValueError, "`input_positions`.*rotates"),
        ({"key": normal(2, 3, 5, 2, 4)}, ValueError, "batch axes .* must be equal"),
        ({"logit_soft_cap": 5}, TypeError, "`logit_soft_cap` is 5.*mean `logits_soft_cap`"),
        ({"dropout_rate": 0.1, "broadcast_dropout": False}, TypeError, "`dropout_rng` is None"),
    ],
)
def test_direct_calls_are_checked(change, error, message):
    arguments = dict.fromkeys(("query", "key", "value"), normal(3, 2, 5, 2, 4))
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: attention_fn(**arguments | change, mask=np.ones((2, 1, 5, 5))))


@pytest.mark.parametrize("flavour", ["linen", "nnx"])
@pytest.mark.parametrize("bound", [dict(is_causal=True), dict(mask=masks.causal())])
def test_a_bound_mask_applies_together_with_the_layers(flavour, bound):
    x, mask = normal(2, 5, WIDTH), (np.arange(5) != 2)[None, None, None]

    def run(mask, **settings):
        if flavour == "linen":
            return run_linen(x, mask, **settings)
        layer = nnx.merge(*split_nnx(**settings))
        return quick_jit(lambda x: layer(x, mask=mask))(x)

    ours = run(mask, attention_fn=partial(attention_fn, **bound))
    assert_same(ours, run(mask & np.tri(5, dtype=bool)))


def test_other_bound_keywords_that_the_layer_would_replace_are_refused():
    layer = nnx.merge(*split_nnx(attention_fn=partial(attention_fn, dropout_rate=0.5)))
    with pytest.raises(ValueError, match=r"`dropout_rate` is bound to 0.5, .* passes 0.0.* layer"):
        layer(normal(5, WIDTH))


def test_a_caller_that_is_no_layer_may_replace_a_bound_keyword():
    class Block:
        attention_fn = staticmethod(partial(attention_fn, is_causal=True))

        def __call__(self, x):
            return self.attention_fn(x, x, x, is_causal=False)

    x = normal(5, 2, 8)
    assert_same(Block()(x), attention_fn(x, x, x))
