"""How jaxflash and each peer is called. A peer is imported only when it is first traced."""

import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jaxflash
from benchmarks.extras import NO_EXTRAS, Extras, same_document
from benchmarks.workloads import Workload

# Takes a workload, then query, key, value and perhaps a bias, then `extras=`.
Runner = Callable[..., jax.Array]


class Skip(Exception):
    """This peer cannot run this workload, for the reason given."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Skip(reason)


def import_peer(module: str) -> ModuleType:
    require(importlib.util.find_spec(module) is not None, "not installed")
    return importlib.import_module(module)


def jax_nn_options(workload: Workload, extras: Extras) -> dict[str, Any]:
    """The masks as `jax.nn.dot_product_attention` takes them, as do jaxflash and Tokamax."""
    if extras.mask is not None:
        return dict(mask=extras.mask)
    return dict(
        mask=None if extras.segment_ids is None else same_document(extras.segment_ids),
        is_causal=workload.is_causal,
        local_window_size=(workload.window, 0) if workload.window else None,
        query_seq_lengths=extras.lengths,
        key_value_seq_lengths=extras.lengths,
    )


def end_to_end(attend: Runner, operands: tuple[jax.Array, ...], extras: Extras) -> jax.Array:
    """Calls a function of packed tokens on a batch of documents."""
    tokens = (x.reshape(-1, *x.shape[2:]) for x in operands)
    output = attend(*tokens, extras.offsets, extras.offsets)
    return output.reshape(*operands[0].shape[:-1], -1)


def run_jaxflash(
    workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS, reproducible: bool = False
) -> jax.Array:
    options: dict[str, Any] = dict(
        logits_soft_cap=workload.soft_cap,
        dropout_rate=workload.dropout_rate,
        dropout_rng=extras.dropout_rng,
        reproducible=reproducible,
    )
    if workload.documents == "offsets":
        options["is_causal"] = workload.is_causal
        return end_to_end(functools.partial(jaxflash.varlen_attention, **options), operands, extras)
    options |= jax_nn_options(workload, extras._replace(segment_ids=None))
    if extras.layout is not None:
        options["mask"] = jaxflash.masks.blocks(extras.layout, workload.block_size)
    return jaxflash.dot_product_attention(*operands, segment_ids=extras.segment_ids, **options)


def run_cudnn(workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS) -> jax.Array:
    require(workload.platform == "gpu", "GPU only")
    require(not workload.block_share, "has no block layouts")
    require(not workload.soft_cap, "has no soft cap")
    require(extras.offsets is None, "its packed call gives NaN, and is slower than fa3's")
    # jax.nn wraps this function, but refuses dropout and a value head size of its own.
    cudnn = import_peer("jax._src.cudnn.fused_attention_stablehlo")
    is_causal = workload.is_causal and extras.mask is None
    if workload.is_padded:
        mask_type = cudnn.MaskType.PADDING_CAUSAL if is_causal else cudnn.MaskType.PADDING
    else:
        mask_type = cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK
    return cudnn.dot_product_attention(
        *operands,
        mask=extras.mask,
        q_seqlen=extras.lengths,
        kv_seqlen=extras.lengths,
        scale=workload.head_size**-0.5,
        mask_type=mask_type,
        dropout_rate=workload.dropout_rate,
        sliding_window_length=workload.window + 1 if workload.window else None,
    )


def run_flash_attention_3(
    workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS
) -> jax.Array:
    require(workload.platform == "gpu", "GPU only")
    flash = import_peer("flash_attn3_jax")
    require(not workload.block_share, "has no block layouts")
    is_built = (workload.dtype, workload.head_size, workload.value_size) == ("bfloat16", 128, 128)
    require(is_built, "built for bfloat16 at head size 128 only")
    require(extras.mask is None and not workload.is_padded, "has no mask arrays or padding")
    changes_scores = workload.has_bias or workload.soft_cap or workload.dropout_rate
    require(not changes_scores, "has no bias, soft cap or dropout")
    window = (workload.window, 0) if workload.window else (-1, -1)
    options = dict(is_causal=workload.is_causal, window_size=window)
    if extras.offsets is None:
        return flash.flash_mha(*operands, **options)
    longest = int(workload.document_lengths().max())
    attend = functools.partial(
        flash.flash_mha_varlen, max_seqlen_q=longest, max_seqlen_k=longest, **options
    )
    return end_to_end(attend, operands, extras)


@functools.cache
def import_tokamax() -> ModuleType:
    # Tokamax imports the large xprof package at once, but uses it only in its own profiler.
    if "xprof" not in sys.modules and importlib.util.find_spec("xprof") is None:
        for name in ("xprof", "xprof.cli", "xprof.cli.tools"):
            sys.modules[name] = mock.MagicMock()
    tokamax = import_peer("tokamax")
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each shape it has not tuned
    return tokamax


def run_tokamax(
    back_end: str, workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS
) -> jax.Array:
    require(workload.platform == "gpu", "GPU only")
    require(not workload.block_share, "has no block layouts")
    require(not workload.dropout_rate, "has no dropout")
    return import_tokamax().dot_product_attention(
        *operands,
        logits_soft_cap=workload.soft_cap,
        implementation=back_end,
        **jax_nn_options(workload, extras),
    )


def run_xla(workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS) -> jax.Array:
    require(not workload.block_share, "has no block layouts")
    require(not (workload.soft_cap or workload.dropout_rate), "has no soft cap or dropout")
    require(workload.value_size == workload.head_size, "needs equal head sizes")
    scores = workload.batch * workload.heads * workload.query_length * workload.key_length
    require(scores <= 2**30, "would hold over 2^30 scores")
    options = jax_nn_options(workload, extras)
    return jax.nn.dot_product_attention(*operands, implementation="xla", **options)


def run_sparse_reference(workload: Workload, *operands: jax.Array, extras: Extras) -> jax.Array:
    """Never timed. It takes one head at a time, so that the scores fit in memory."""
    assert extras.layout is not None
    mask = extras.layout.repeat(workload.block_size, 0).repeat(workload.block_size, 1)

    @jax.checkpoint
    def one_head(head: list[jax.Array]) -> jax.Array:
        query, key, value = (x[:, :, None] for x in head)
        output = jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="xla")
        return output[:, :, 0]

    return jnp.moveaxis(jax.lax.map(one_head, [jnp.moveaxis(x, 2, 0) for x in operands]), 0, 2)


OURS: dict[str, Runner] = {
    "jaxflash": run_jaxflash,
    "jaxflash-reproducible": functools.partial(run_jaxflash, reproducible=True),
}
PEERS: dict[str, Runner] = {
    "cudnn": run_cudnn,
    "fa3": run_flash_attention_3,
    "mosaic": functools.partial(run_tokamax, "mosaic"),
    "triton": functools.partial(run_tokamax, "triton"),
    "xla": run_xla,
}
