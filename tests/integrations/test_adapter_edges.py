"""Odd shapes, misplaced options and unusual import systems, for the adapters and `install`."""

import importlib.util
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import assert_same, normal

import jaxflash
import jaxflash.equinox
import jaxflash.flax

hk = pytest.importorskip("haiku")
pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize(
    "option",
    [dict(num_kv_heads=1), dict(dropout_p=0.5), dict(inference=True), dict(dtype=jnp.bfloat16)],
    ids=lambda option: next(iter(option)),
)
def test_converting_refuses_what_the_layer_has_settled(option):
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 2, 8, key=jax.random.key(0))
    with pytest.raises(TypeError, match=f"`{next(iter(option))}` is .* has no such option"):
        jaxflash.equinox.convert(layer, **option)


@pytest.mark.parametrize("shape", [(1, 1, 5, 5), (5, 1, 3, 5), (3, 1, 1, 5), (5, 1, 1, 4)], ids=str)
def test_a_decoding_step_refuses_a_mask_of_another_shape(shape):
    """The first has as many rows as there are examples, and must not give each its position."""
    cache = normal(5, 5, 2, 8)
    with pytest.raises(ValueError, match=r"`mask` has shape .* does not broadcast"):
        jaxflash.flax.attention_fn(cache[:, :1], cache, cache, mask=np.ones(shape, bool))


@pytest.mark.parametrize("queries, caches", [(2, 1), (1, 2)])
def test_a_decoding_step_may_share_its_query_or_its_cache(queries, caches):
    query, cache = normal(queries, 1, 2, 8), normal(caches, 5, 2, 8, seed=1)
    ids, positions = np.array([[0, 0, 1, 1, 1], [0, 1, 1, 1, 1]]), np.array([3, 2])
    written = np.arange(5) <= positions[:, None, None, None]
    visible = written & (ids == 1)[:, None, None]
    mask = jaxflash.masks.causal() & written
    found = jax.jit(
        lambda: jaxflash.flax.attention_fn(query, cache, cache, None, mask, segment_ids=ids)
    )
    assert_same(found(), jaxflash.dot_product_attention(query, cache, cache, mask=visible))


def test_flax_takes_operands_without_a_length_axis():
    """As in `jax.nn`, the missing axes have size 1, so the one value is the output."""
    query, value = normal(2, 8), normal(2, 8, seed=1)
    assert_same(jax.jit(jaxflash.flax.attention_fn)(query, query, value), value)


def test_haiku_does_not_take_the_batch_axis_of_a_list_for_the_heads():
    x, mask = normal(2, 3, 8), np.ones((2, 3, 3), bool).tolist()
    model = hk.transform(
        lambda: jaxflash.haiku.MultiHeadAttention(2, 4, w_init=jnp.ones)(x, x, x, mask)
    )
    with pytest.raises(ValueError, match="must have 4 axes"):
        jax.eval_shape(model.init, jax.random.key(0))


def test_install_passes_over_a_finder_without_find_spec(monkeypatch):
    class OldFinder:
        def find_module(self, name, path=None):
            return None

    monkeypatch.setattr(sys, "meta_path", [OldFinder(), *sys.meta_path])
    monkeypatch.delitem(sys.modules, "haiku")
    with jaxflash.install():
        assert importlib.util.find_spec("haiku").name == "haiku"


def test_uninstall_works_after_the_finders_were_restored():
    finders, body = list(sys.meta_path), jax.nn.dot_product_attention.__code__
    jaxflash.install()
    sys.meta_path[:] = finders
    jaxflash.uninstall()
    assert jax.nn.dot_product_attention.__code__ is body
