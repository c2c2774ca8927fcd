"""Which workloads the benchmarks give to each peer, and how FlashAttention-3 is called."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_workloads import DECODE, PACKED, TINY, WITH_OPTIONS

from benchmarks import entries, runners, suites
from benchmarks.extras import make_extras


def test_slow_peers_are_spared_only_where_they_cannot_win():
    def where(peer):
        selected = suites.select(["dense", "sizes", "models", "edges", "float32", "serving"])
        return {w.name for w in selected if peer not in entries.spared(w, "training")}

    short = {"cross-4096x77", "short-16", "short-49-bias", "short-64", "short-128-causal"}
    both = short | {workload.name for workload in suites.SUITES["float32"]}
    assert where("triton") == both | {"t5-bias", "triangle-512"}
    assert where("xla") == both | {"d512-causal-8k", "d512-vae-4k"}


def plain_fa3(query, key, value, is_causal, window_size, documents=None):
    """What the wheel documents, with each document's last query aligned to its last key."""
    assert key.shape == value.shape
    of_query, of_key = documents or (jnp.zeros(x.shape[1], int) for x in (query, key))
    to_end = [jnp.searchsorted(x, x, side="right") - jnp.arange(len(x)) for x in (of_query, of_key)]
    behind = to_end[1] - to_end[0][:, None]
    mask = (of_query[:, None] == of_key) & (behind >= 0 if is_causal else True)
    if window_size != (-1, -1):
        mask &= (-window_size[1] <= behind) & (behind <= window_size[0])
    return jax.nn.dot_product_attention(query, key, value, mask=mask[None, None])


def plain_fa3_varlen(*tokens, cu_seqlens, max_seqlen, is_causal, window_size, **keys):
    offsets = cu_seqlens, keys.get("key_cu_seqlens", cu_seqlens)
    longest = max_seqlen, keys.get("key_max_seqlen", max_seqlen)
    documents = []
    for x, starts, most in zip(tokens, offsets, longest, strict=False):
        assert (starts.dtype, starts[0], starts[-1]) == (jnp.int32, 0, len(x))
        assert np.diff(starts).max() <= most
        documents.append(jnp.searchsorted(starts, jnp.arange(len(x)), side="right"))
    return plain_fa3(*(x[None] for x in tokens), is_causal, window_size, documents)[0]


@pytest.fixture
def full_fa3(on_cpu, monkeypatch):
    wheel = SimpleNamespace(flash_mha=plain_fa3, flash_mha_varlen=plain_fa3_varlen)
    monkeypatch.setattr(runners, "import_peer", {"dew_flash_attn": wheel}.get)
    monkeypatch.setattr(runners, "is_hopper", lambda: True)
    return runners.PEERS["fa3all"]


@pytest.mark.parametrize(
    "workload",
    [
        WITH_OPTIONS["window"],
        replace(TINY, value_size=4),
        PACKED,
        replace(DECODE, query_length=4, is_causal=True),
    ],
    ids=["window", "narrow-values", "packed", "padded-cache"],
)
def test_the_full_fa3_is_asked_for_the_same_attention(full_fa3, workload):
    workload = replace(workload, dtype="float16", platform="gpu")
    (operands, _), extras = jax.jit(workload.make_inputs)(), make_extras(workload)
    theirs, ours = (x(workload, *operands, extras=extras) for x in (full_fa3, runners.run_jaxflash))
    np.testing.assert_allclose(theirs, ours, atol=4e-3, strict=True)


def test_the_full_fa3_gets_every_workload_that_it_can_take(full_fa3, monkeypatch):
    def accepted(workload):
        extras = jax.eval_shape(lambda: make_extras(workload))
        with pytest.raises((runners.Skip, LookupError)) as raised:
            full_fa3(workload, extras=extras)
        return raised.type is not runners.Skip

    monkeypatch.setattr(runners, "import_peer", {}.__getitem__)  # it comes after the refusals
    selected = suites.select(["dense", "sizes", "models", "edges", "varlen", "serving"])
    assert {w.name for w in selected if not (w.page_size or accepted(w))} == {
        *("gemma2-softcap", "bert-padded-dropout", "flax-dense-mask"),
        *("t5-bias", "short-49-bias", "triangle-512", "d512-causal-8k", "d512-vae-4k"),
    }
