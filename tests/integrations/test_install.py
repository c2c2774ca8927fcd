"""`jaxflash.install`: unchanged models run our kernels, and give what they gave before."""

import contextlib
import inspect
import logging
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from compiling import quick_jit
from flax import linen, nnx
from jax.nn import dot_product_attention as imported_early
from layers import assert_same, normal, random_like, random_mask
from stock_models import MODELS, WIDTH, with_equinox, with_haiku, with_keras, with_linen, with_nnx

import jaxflash

X = normal(3, 6, WIDTH)
HEADS = normal(2, 5, 2, 8)


@pytest.fixture(autouse=True)
def clears(monkeypatch, request, on_cpu):
    """Clearing JAX's caches would slow every later test, so most of these trace new functions."""
    if "stale" not in request.node.name:
        monkeypatch.setattr(jax, "clear_caches", lambda: None)
    with jax.default_matmul_precision("highest"):
        yield
    jaxflash.uninstall()


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "jaxflash.install")
    return caplog


def trained(apply, *arguments):
    """The output and gradients, and how many of our custom calls the compiled step has."""

    def step(*arguments):
        out, pull_back = jax.vjp(apply, *arguments)
        return out, pull_back(normal(*out.shape, seed=3).astype(out.dtype))

    compiled = quick_jit(step).lower(*arguments).compile()
    return compiled(*arguments), compiled.as_text().count('custom_call_target="jaxflash')


def assert_switches(apply, *arguments, calls=2):
    before, none = trained(apply, *arguments)
    with jaxflash.install():
        after, ours = trained(apply, *arguments)
    assert (none, ours) == (0, calls)
    assert_same(after, before)


def is_fused(function, *arguments):
    return "jaxflash" in str(jax.make_jaxpr(lambda *x: function(*x))(*arguments))


@pytest.mark.parametrize("framework", MODELS)
def test_an_unchanged_model_trains_on_our_kernels(backend, framework):
    with jax.default_device(jax.devices(backend)[0]):
        assert_switches(*MODELS[framework](X), X)


@pytest.mark.parametrize(
    "make",
    [
        partial(with_nnx, dropout_rate=0.5, deterministic=True),
        partial(with_linen, attention_fn=partial(linen.dot_product_attention, bias=normal(6, 6))),
        partial(with_keras, dropout=0.5, value_dim=4),
        partial(with_keras, grouped=True, dropout=0.5),
        partial(with_keras, call=dict(use_causal_mask=True, return_attention_scores=True)),
    ],
    ids=["nnx at rest", "a bound bias", "keras at rest", "keras grouped", "keras scores"],
)
def test_the_paths_that_avoid_jax_nn_are_switched_too(make):
    assert_switches(*make(X), X)


@pytest.mark.parametrize(
    ("axes", "mask"), [(None, (2, 3, 4, 3, 4)), (None, (2, 1, 1, 1, 4)), ((1,), (2, 4, 3, 3))]
)
def test_keras_may_attend_over_other_axes(axes, mask):
    x, call = normal(2, 3, 4, WIDTH), dict(attention_mask=random_mask(*mask))
    assert_switches(*with_keras(x, call=call, attention_axes=axes), x)


def test_keras_fits_with_dropout_that_changes_at_every_step(log):
    keras = pytest.importorskip("keras")
    tokens = keras.Input(X.shape[1:])
    keras.utils.set_random_seed(0)
    model = keras.Model(tokens, keras.layers.MultiHeadAttention(2, 8, dropout=0.5)(tokens, tokens))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    jaxflash.install()
    losses = model.fit(X, X, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert len({*losses}) == 3
    assert "Took a call to keras" in log.text
    assert "Left" not in log.text


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_dropout_stays_on(framework):
    def apply(key):
        if framework == "equinox":
            from equinox import nn

            layer = nn.MultiheadAttention(2, WIDTH, dropout_p=0.5, key=jax.random.key(0))
            return layer(X[0], X[0], X[0], key=key)
        function = dict(linen=linen, nnx=nnx)[framework].dot_product_attention
        return function(HEADS, HEADS, HEADS, dropout_rate=0.5, dropout_rng=key)

    jaxflash.install()
    keys = jax.random.split(jax.random.key(0))
    first, second = quick_jit(jax.vmap(apply))(keys)
    assert is_fused(apply, keys[0])
    assert abs(first - second).mean() > 0.02


@pytest.mark.parametrize(
    "options",
    [
        dict(local_window_size=(3, -1), query_seq_lengths=np.int32([4, 3])),
        dict(local_window_size=1, mask=np.tri(5, dtype=bool), scale=0.7, implementation="xla"),
    ],
    ids=["a side of -1 is a distance", "xla"],
)
def test_jax_nn_keeps_its_contract(options):
    def apply(query, key, value, bias):
        out, residual = imported_early(query, key, value, bias, return_residual=True, **options)
        return (out + residual[..., None])[:, 1:3]  # the residual has no gradient

    assert_switches(apply, *normal(3, 2, 5, 2, 8), normal(2, 5, 5))


@pytest.mark.parametrize(
    "function",
    [
        partial(imported_early, return_residual=True),
        partial(linen.dot_product_attention, force_fp32_for_softmax=True),
        partial(linen.dot_product_attention, dtype=jnp.float16),
        partial(nnx.dot_product_attention, promote_dtype=lambda x, dtype: map(jnp.float32, x)),
    ],
)
def test_results_keep_their_dtypes(function):
    x = HEADS.astype(jnp.bfloat16)
    before = jax.eval_shape(lambda: function(x, x, x))
    jaxflash.install()
    assert is_fused(function, x, x, x)
    assert jax.eval_shape(lambda: function(x, x, x)) == before


def test_one_query_with_a_mask_is_no_decoding_step_to_flaxs_own_function():
    apply = partial(nnx.dot_product_attention, mask=np.ones((2, 1, 1, 5)), is_causal=True)
    assert_switches(apply, HEADS[:, :1], HEADS, HEADS)


@pytest.mark.parametrize("framework", ["jax.nn", "linen", "equinox", "haiku"])
def test_forward_mode_needs_no_flag(framework):
    apply, weights = MODELS[framework](X)

    def tangent():
        return quick_jit(lambda x: jax.jvp(partial(apply, weights), (x,), (x[::-1],)))(X)

    before = tangent()
    jaxflash.install()
    assert is_fused(apply, weights, X)
    assert_same(tangent(), before)


def test_no_stale_trace_survives_either_way():
    apply, weights = with_linen(X)
    step = jax.jit(jax.checkpoint(apply))
    found = [is_fused(step, weights, X)]
    with jaxflash.install():
        found.append(is_fused(step, weights, X))
    assert [*found, is_fused(step, weights, X)] == [False, True, False]


def test_installs_nest_and_one_uninstall_restores_everything():
    functions = jax.nn.dot_product_attention, linen.dot_product_attention
    before = (
        [(f.__code__, inspect.signature(f), dict(vars(f))) for f in functions],
        [*sys.meta_path],
    )

    def last_row():
        return jax.nn.dot_product_attention(HEADS, HEADS, HEADS)[:, -1]

    plain = last_row()
    jaxflash.install()
    jaxflash.install()
    with jaxflash.install(local_window_size=0):
        assert_same(last_row(), HEADS[:, -1])
    assert_same(last_row(), plain)
    assert all(is_fused(f, HEADS, HEADS, HEADS) for f in functions)
    assert [inspect.signature(f) for f in functions] == [x[1] for x in before[0]]
    jaxflash.uninstall()
    jaxflash.uninstall()
    assert before == (
        [(f.__code__, inspect.signature(f), vars(f)) for f in functions],
        sys.meta_path,
    )


def test_a_framework_may_be_imported_afterwards():
    pytest.importorskip("haiku"), pytest.importorskip("keras")
    script = """
import sys
import jax, jaxflash

jaxflash.install(reproducible=True)
assert not {"flax", "equinox", "haiku", "keras"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # an error if a back end has started

from stock_models import MODELS, WIDTH, normal
import logging
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("jaxflash").setLevel(logging.INFO)
for make in MODELS.values():
    jax.eval_shape(*make(normal(2, 4, WIDTH)), normal(2, 4, WIDTH))
"""
    script = f"import sys; sys.path[:] = {sys.path}\n{script}"
    said = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    )
    taken = {*re.findall(r"Took a call to ([a-z]+\.?[a-z]*)", said.stdout)}
    assert taken == {"jax.nn", "flax.linen", "flax.nnx", "equinox.nn", "haiku.", "keras.layers"}


@pytest.mark.parametrize("framework", MODELS)
def test_a_card_with_no_kernels_keeps_the_original(monkeypatch, log, framework):
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_75")
    apply, weights = MODELS[framework](X)
    jaxflash.install()
    assert not is_fused(apply, weights, X)
    assert "from Ampere on" in log.text


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(with_haiku, key_size=2048), "head size is 2048"),
        (partial(with_equinox, vo_size=2048), "head size is 2048"),
        (
            partial(
                with_linen,
                qk_attn_weights_einsum_cls=lambda: jnp.einsum,
                attn_weights_value_einsum_cls=lambda: jnp.einsum,
            ),
            "cannot fuse .*_einsum`",
        ),
    ],
)
def test_what_the_kernels_cannot_take_goes_to_the_original(monkeypatch, log, make, reason):
    monkeypatch.setenv("JAXFLASH_ARCH", "sm_90")
    apply, weights = make(X)
    before = jax.jit(lambda x: apply(weights, x)).lower(X).as_text()
    jaxflash.install()
    assert jax.jit(lambda x: apply(weights, x)).lower(X).as_text() == before
    assert re.search(f"Left a call to .*{reason}", log.text)


def test_a_keras_layer_with_its_own_softmax_keeps_it(log):
    class Sharp(pytest.importorskip("keras").layers.MultiHeadAttention):
        def _masked_softmax(self, scores, mask=None):
            return super()._masked_softmax(2 * scores, mask)

    layer = Sharp(2, 8, dropout=0.1, kernel_initializer="zeros")
    layer.build(X.shape, X.shape)
    jaxflash.install()
    assert not is_fused(layer, X, X)
    assert "softmax or a dropout of its own" in log.text


def test_symbolic_shapes_export_as_before():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 8"), "float32")
    jaxflash.install()
    exported = jax.export.export(jax.jit(lambda x: jax.nn.dot_product_attention(x, x, x)))(x)
    assert_same(exported.call(HEADS), jaxflash.dot_product_attention(HEADS, HEADS, HEADS))


@pytest.mark.filterwarnings("ignore:jaxflash has no kernels for a symbolic batch size")
def test_so_does_a_symbolic_batch_that_vmap_adds():
    def step(x):
        return jax.vmap(jax.grad(lambda x: imported_early(x, x, x, is_causal=True).sum()))(x)

    before = quick_jit(lambda x: step(x))(HEADS)
    jaxflash.install()
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 2, 8"), "float32")
    assert_same(jax.export.export(jax.jit(step))(x).call(HEADS), before)


def test_attention_stays_linear_in_its_values():
    def transposed(x):
        attend = partial(imported_early, HEADS, HEADS[::-1], is_causal=True)
        return jax.linear_transpose(attend, x)(x)

    before = quick_jit(lambda x: transposed(x))(HEADS)
    jaxflash.install()
    assert is_fused(transposed, HEADS)
    assert_same(quick_jit(transposed)(HEADS), before)
    with pytest.raises(NotImplementedError, match="linear only in `value`"):
        jax.linear_transpose(lambda x: imported_early(x, HEADS, HEADS), HEADS)(HEADS)


@pytest.mark.parametrize(("name", "axis"), [("query", 1), ("value", 3), ("bias", 2)])
def test_results_keep_their_explicit_sharding(name, axis):
    x = normal(2, 4, 2, 8)
    arrays = dict(query=x, key=x, value=x, bias=normal(2, 2, 4, 4))

    def result_type():
        return jax.make_jaxpr(lambda x: linen.dot_product_attention(**x))(arrays).out_avals

    with jax.set_mesh(meshes.make_mesh("explicit")):
        arrays[name] = jax.device_put(arrays[name], jax.P(*[None] * axis, "batch"))
        before = result_type()
        jaxflash.install()
        assert result_type() == before


def test_sown_weights_keep_their_dtype():
    layer = linen.MultiHeadAttention(2, dtype=jnp.bfloat16, force_fp32_for_softmax=True)
    sow = partial(layer.init, jax.random.key(0), mutable=True, sow_weights=True)
    before = jax.eval_shape(lambda: sow(X))
    jaxflash.install()
    assert jax.eval_shape(lambda: sow(X)) == before


@pytest.mark.parametrize("inputs", [(X + 0j, X + 0j), (X[0], X)], ids=["complex", "more keys"])
def test_haiku_keeps_what_jaxflash_cannot_take(inputs):
    hk = pytest.importorskip("haiku")
    model = hk.transform(lambda x, y: hk.MultiHeadAttention(2, 8, w_init=jnp.ones)(x, y, y))
    before = jax.eval_shape(lambda: model.init(None, *inputs))
    jaxflash.install()
    assert jax.eval_shape(lambda: model.init(None, *inputs)) == before


@pytest.mark.parametrize(("attention_axes", "softmax_axes"), [((0,), (3,)), ((1,), (2,))])
def test_keras_keeps_its_meaning_of_unusual_axes(attention_axes, softmax_axes):
    keras, x = pytest.importorskip("keras"), normal(3, 3, WIDTH)
    keras.utils.set_random_seed(0)
    layer = keras.layers.MultiHeadAttention(
        2, 8, attention_axes=attention_axes, dropout=0.1 * (softmax_axes != (3,))
    )
    layer.build(x.shape, x.shape)
    layer._softmax.axis = softmax_axes
    before = quick_jit(lambda x: layer(x, x))(x)
    jaxflash.install()
    assert_same(quick_jit(lambda x: layer(x, x))(x), before)


def test_an_option_of_none_changes_nothing():
    attend = partial(imported_early, HEADS, HEADS, HEADS, scale=2.0)
    before = attend()
    jaxflash.install(scale=None)
    assert_same(attend(), before)


def test_a_wrong_call_gets_the_originals_error():
    jaxflash.install()
    with pytest.raises(ValueError, match="mask dtype should be bool"):
        jax.nn.dot_product_attention(HEADS, HEADS, HEADS, mask=~jnp.ones(5, int))
    with pytest.raises(ValueError, match="Unsupported implementation option: triton"):
        jax.nn.dot_product_attention(HEADS, HEADS, HEADS, implementation="triton")


@pytest.mark.parametrize(("card", "said"), [("sm_90", "Took"), ("sm_100", "Left.*cuDNN")])
def test_cudnn_keeps_the_calls_that_ask_for_it_on_newer_cards(monkeypatch, log, card, said):
    monkeypatch.setenv("JAXFLASH_ARCH", card)
    x = HEADS.astype(jnp.bfloat16)
    jaxflash.install()
    assert is_fused(imported_early, x, x, x)
    log.clear()
    with contextlib.suppress(RuntimeError):  # the original's, where there is no cuDNN
        jax.eval_shape(lambda: imported_early(x, x, x, implementation="cudnn"))
    assert re.match(said, log.messages[0])


@pytest.mark.parametrize("framework", MODELS)
def test_options_reach_every_framework_even_on_a_card_with_no_kernels(monkeypatch, log, framework):
    apply, weights = MODELS[framework](X)

    def last_rows(x):
        return quick_jit(lambda x: apply(weights, x))(x).reshape(X.shape)[:, 3:]

    monkeypatch.setenv("JAXFLASH_ARCH", "sm_75")
    jaxflash.install(mask=jaxflash.masks.window(2, None))
    assert_same(last_rows(X), last_rows(np.where(np.arange(6)[:, None] == 0, 7, X)))
    assert "runs in plain JAX" in log.text


def test_options_count_from_a_decoding_steps_position():
    layer, x = linen.MultiHeadAttention(2), X[:, :4]
    decoder, is_token = layer.clone(decode=True), (np.arange(4) != 2)[None, None, None]
    outline = jax.eval_shape(decoder.init, jax.random.key(0), x)
    weights = {"params": random_like(outline["params"])}
    state, rows = {"cache": jax.tree.map(jnp.zeros_like, outline["cache"])}, []
    jaxflash.install(local_window_size=(1, 0))
    step = quick_jit(partial(decoder.apply, mask=is_token, mutable=["cache"]))
    for token in np.split(x, 4, 1):
        row, state = step(weights | state, token)
        rows.append(row)
    assert_same(np.concatenate(rows, 1), quick_jit(partial(layer.apply, mask=is_token))(weights, x))


def test_an_option_that_changes_results_is_never_dropped():
    jaxflash.install(alibi_slopes=[1, 2, 3])
    with pytest.raises(ValueError, match=r"(?s)`alibi_slopes` has shape.*`jaxflash.install` took"):
        jax.nn.dot_product_attention(HEADS, HEADS, HEADS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(reproducable=True), "Did you mean `reproducible`"),
        (dict(num_splits=0), "`num_splits` is 0"),
        (dict(dropout_rate=0.1), "model's own"),
        (dict(return_residual=True), "`install` has no such option"),
    ],
)
def test_a_bad_option_installs_nothing(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxflash.install(**options)
    assert not is_fused(imported_early, HEADS, HEADS, HEADS)


def test_a_function_that_someone_else_replaced_is_left_with_a_warning(monkeypatch, log):
    monkeypatch.setattr(jax.nn, "dot_product_attention", jaxflash.dot_product_attention)
    jaxflash.install()
    assert "jax.nn.dot_product_attention stays as it is" in log.text
    assert jax.nn.dot_product_attention(HEADS, HEADS, HEADS).shape == HEADS.shape
