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
from benchmarks.foreign import ForeignPeer, ForeignStep
from benchmarks.functions import make_score_mod
from benchmarks.results import REPRODUCIBLE
from benchmarks.workloads import FP8, Workload

# Takes a workload, then the operands from its `make_inputs`, then `extras=`.
Runner = Callable[..., jax.Array]

# FlashAttention-3 leaves it to its caller to split the keys when decoding.
FA3_BLOCKS_WANTED = 2 * 132  # two for each multiprocessor of an H100
FA3_MOST_SPLITS = 64


class Skip(Exception):
    """This peer cannot run this workload, for the reason given."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Skip(reason)


def require_no_functions(workload: Workload) -> None:
    require(not (workload.has_functions or workload.has_alibi), "is not run on functions or ALiBi")


def require_plain_operands(workload: Workload) -> None:
    require_no_functions(workload)
    require(not workload.page_size, "has no pages")
    require(workload.key_dtype != FP8, "has no FP8")
    require(not workload.is_causal_from_the_end, "aligns a causal mask at the start")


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
        query_seq_lengths=extras.query_lengths if workload.is_padded else None,
        key_value_seq_lengths=extras.lengths if workload.is_padded else None,
    )


def end_to_end(attend: Runner, operands: tuple[jax.Array, ...], extras: Extras) -> jax.Array:
    """Calls a function of packed tokens on a batch of documents."""
    tokens = (x.reshape(-1, *x.shape[2:]) for x in operands)
    output = attend(*tokens, extras.offsets, extras.offsets)
    return output.reshape(*operands[0].shape[:-1], -1)


def run_jaxflash(
    workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS, reproducible: bool = False
) -> jax.Array:
    if workload.page_size:
        return _run_jaxflash_paged(workload, *operands, extras=extras, reproducible=reproducible)
    if workload.has_functions:
        return _run_jaxflash_functions(
            workload, *operands, extras=extras, reproducible=reproducible
        )
    options: dict[str, Any] = dict(
        logits_soft_cap=workload.soft_cap,
        alibi_slopes=extras.slopes,
        dropout_rate=workload.dropout_rate,
        dropout_rng=extras.dropout_rng,
        reproducible=reproducible,
    )
    if workload.documents == "offsets":
        options["is_causal"] = workload.is_causal
        return end_to_end(functools.partial(jaxflash.varlen_attention, **options), operands, extras)
    options |= jax_nn_options(workload, extras._replace(segment_ids=None))
    if workload.is_causal_from_the_end:
        options["query_offset"] = "end"
    if extras.layout is not None:
        options["mask"] = jaxflash.masks.blocks(extras.layout, workload.block_size)
    return jaxflash.dot_product_attention(*operands, segment_ids=extras.segment_ids, **options)


def _run_jaxflash_functions(
    workload: Workload, *operands: jax.Array, extras: Extras, reproducible: bool
) -> jax.Array:
    assert (extras.function_mask is None) == (workload.mask_function is None)
    query, key, value, *learned = operands
    return jaxflash.dot_product_attention(
        query,
        key,
        value,
        score_mod=make_score_mod(workload, extras.slopes, *learned),
        mask=extras.function_mask,
        is_causal=workload.is_causal and not workload.mask_function,
        reproducible=reproducible,
    )


def _run_jaxflash_paged(
    workload: Workload, query: jax.Array, *pages: jax.Array, extras: Extras, reproducible: bool
) -> jax.Array:
    assert extras.page_table is not None and extras.lengths is not None
    has_padded_queries = workload.is_padded and workload.query_length == workload.key_length
    return jaxflash.paged_attention(
        query,
        pages[0],
        None if workload.is_latent else pages[1],
        extras.page_table,
        extras.lengths,
        is_causal=workload.is_causal,
        query_seq_lengths=extras.query_lengths if has_padded_queries else None,
        value_dim=workload.value_size if workload.is_latent else None,
        local_window_size=(workload.window, 0) if workload.window else None,
        logits_soft_cap=workload.soft_cap,
        reproducible=reproducible,
    )


def run_cudnn(workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS) -> jax.Array:
    require(workload.platform == "gpu", "GPU only")
    require(not workload.block_share, "has no block layouts")
    require_no_functions(workload)
    require(not workload.soft_cap, "has no soft cap")
    require(extras.offsets is None, "its packed call gives NaN, and is slower than fa3's")
    require(not workload.is_latent, "has no latent attention")
    require(workload.key_dtype == workload.dtype, "needs the cache in the query's dtype")
    require(not workload.is_causal_from_the_end, "aligns a causal mask at the start")
    # jax.nn wraps this module, but has no dropout, pages, FP8 or value head size of its own.
    cudnn = import_peer("jax._src.cudnn.fused_attention_stablehlo")
    if workload.page_size:
        return _run_cudnn_paged(cudnn, workload, *operands, extras=extras)
    if workload.dtype == FP8:
        return _run_cudnn_fp8(cudnn, workload, *operands)
    is_causal = workload.is_causal and extras.mask is None
    if workload.is_padded:
        mask_type = cudnn.MaskType.PADDING_CAUSAL if is_causal else cudnn.MaskType.PADDING
    else:
        mask_type = cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK
    return cudnn.dot_product_attention(
        *operands,
        mask=extras.mask,
        q_seqlen=extras.query_lengths if workload.is_padded else None,
        kv_seqlen=extras.lengths if workload.is_padded else None,
        scale=workload.head_size**-0.5,
        mask_type=mask_type,
        dropout_rate=workload.dropout_rate,
        sliding_window_length=workload.window + 1 if workload.window else None,
    )


def _run_cudnn_paged(
    cudnn: ModuleType, workload: Workload, *operands: jax.Array, extras: Extras
) -> jax.Array:
    require(workload.dtype != FP8, "has no FP8 pages")
    require(not workload.is_causal, "is not run with a causal mask over pages")
    assert extras.page_table is not None
    table = extras.page_table[:, None, :, None]
    return cudnn.paged_attention(
        *operands,
        q_seqlen=extras.query_lengths,
        kv_seqlen=extras.lengths,
        page_table_k=table,
        page_table_v=table,
        scale=workload.head_size**-0.5,
        mask_type=cudnn.MaskType.PADDING,
    )


def _run_cudnn_fp8(cudnn: ModuleType, workload: Workload, *operands: jax.Array) -> jax.Array:
    """The output is FP8 too. Widening it here would add to cuDNN's time."""
    require(not (workload.is_padded or workload.window), "has no padding or window in FP8")
    output, *_ = cudnn.dot_product_attention(
        *operands,
        fp8_params=dict.fromkeys(cudnn.fp8_params_keys, jnp.ones((1, 1, 1, 1), jnp.float32)),
        scale=workload.head_size**-0.5,
        mask_type=cudnn.MaskType.CAUSAL if workload.is_causal else cudnn.MaskType.NO_MASK,
        use_fp8=True,
    )
    return output


def is_hopper() -> bool:
    return jax.devices("gpu")[0].compute_capability == "9.0"


def run_full_fa3(workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS) -> jax.Array:
    """FlashAttention-3 from `dew-flash-attn`, with every head size but no pages or split keys."""
    require(workload.platform == "gpu", "GPU only")
    require(is_hopper(), "is FlashAttention-2 on this card")
    require_no_functions(workload)
    require(not workload.block_share and extras.mask is None, "has no mask arrays or layouts")
    require(not workload.page_size, "has no pages")
    require({workload.dtype, workload.key_dtype} <= {"bfloat16", "float16"}, "has 16 bits only")
    require(workload.value_size <= workload.head_size <= 256, "has head sizes up to 256 only")
    require(not workload.changes_scores, "has no bias, soft cap or dropout")
    flash = import_peer("dew_flash_attn")
    options = dict(is_causal=workload.is_causal, window_size=_fa3_window(workload))
    query, key, value = operands
    if shortfall := workload.head_size - workload.value_size:  # it takes only one head size
        value = jnp.pad(value, [(0, 0), (0, 0), (0, 0), (0, shortfall)])
    if packing := _full_fa3_packing(workload, extras):
        tokens = (x.reshape(-1, *x.shape[2:]) for x in (query, key, value))
        output = flash.flash_mha_varlen(*tokens, **packing, **options).reshape(query.shape)
    else:
        output = flash.flash_mha(query, key, value, **options)
    return output[..., : workload.value_size]


def _full_fa3_packing(workload: Workload, extras: Extras) -> dict[str, Any]:
    if extras.offsets is not None:
        return dict(cu_seqlens=extras.offsets, max_seqlen=int(workload.document_lengths().max()))
    if not workload.is_padded:
        return {}
    assert extras.query_lengths is not None and extras.lengths is not None
    return dict(
        cu_seqlens=_offsets_around_padding(extras.query_lengths, workload.query_length),
        max_seqlen=workload.query_length,
        key_cu_seqlens=_offsets_around_padding(extras.lengths, workload.key_length),
        key_max_seqlen=workload.key_length,
    )


def _offsets_around_padding(lengths: jax.Array, padded_length: int) -> jax.Array:
    """Makes each example's padding a sequence of its own, so that no token has to move."""
    starts = jnp.arange(len(lengths), dtype=jnp.int32) * padded_length
    return jnp.append(jnp.stack([starts, starts + lengths], 1), len(lengths) * padded_length)


def run_old_fa3(workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS) -> jax.Array:
    """FlashAttention-3 from `flash-attn3-jax`, with one head size but with pages and split keys."""
    require(workload.platform == "gpu", "GPU only")
    flash = import_peer("flash_attn3_jax")
    require_no_functions(workload)
    require(not workload.block_share, "has no block layouts")
    is_built = (workload.dtype, workload.head_size, workload.value_size) == ("bfloat16", 128, 128)
    require(is_built and workload.key_dtype != FP8, "built for bfloat16 at head size 128 only")
    require(not workload.changes_scores, "has no bias, soft cap or dropout")
    options = dict(is_causal=workload.is_causal, window_size=_fa3_window(workload))
    if workload.is_inference:
        return flash.flash_mha_with_kvcache(
            *operands,
            cache_seqlens=extras.lengths,
            page_table=extras.page_table,
            num_splits=_fa3_splits(workload),
            **options,
        )
    require(extras.mask is None and not workload.is_padded, "has no mask arrays or padding")
    if extras.offsets is None:
        return flash.flash_mha(*operands, **options)
    longest = int(workload.document_lengths().max())
    attend = functools.partial(
        flash.flash_mha_varlen, max_seqlen_q=longest, max_seqlen_k=longest, **options
    )
    return end_to_end(attend, operands, extras)


def _fa3_window(workload: Workload) -> tuple[int, int]:
    return (workload.window, 0) if workload.window else (-1, -1)


def _fa3_splits(workload: Workload) -> int:
    if not workload.is_decoding:
        return 1
    splits = FA3_BLOCKS_WANTED // (workload.batch * workload.key_heads)
    return min(max(splits, 1), FA3_MOST_SPLITS)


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
    require_plain_operands(workload)
    return import_tokamax().dot_product_attention(
        *operands,
        logits_soft_cap=workload.soft_cap,
        implementation=back_end,
        **jax_nn_options(workload, extras),
    )


def run_xla(workload: Workload, *operands: jax.Array, extras: Extras = NO_EXTRAS) -> jax.Array:
    require(not workload.block_share, "has no block layouts")
    require(not (workload.soft_cap or workload.dropout_rate), "has no soft cap or dropout")
    require_plain_operands(workload)
    require(workload.value_size == workload.head_size, "needs equal head sizes")
    require(workload.scores() <= 2**30, "would hold over 2^30 scores")
    options = jax_nn_options(workload, extras)
    return jax.nn.dot_product_attention(*operands, implementation="xla", **options)


def prepare_flex(workload: Workload, mode: str, make_inputs: Callable[[], Any]) -> ForeignStep:
    require(workload.has_functions, "is run only on functions")
    require(workload.platform == "gpu" or mode == "forward", "has no backward on a CPU")
    import_peer("torch")
    from benchmarks.flex import FlexStep

    return FlexStep(workload, mode, make_inputs())


def prepare_fa2(workload: Workload, mode: str, make_inputs: Callable[[], Any]) -> ForeignStep:
    require(workload.platform == "gpu", "GPU only")
    require_plain_operands(workload)
    hides_more = workload.window or workload.is_padded or workload.documents or workload.block_share
    require(not hides_more, "has no mask but the causal one")
    require(not workload.changes_scores, "is not run with a bias, soft cap or dropout")
    require({workload.dtype, workload.key_dtype} <= {"bfloat16", "float16"}, "has 16 bits only")
    require(workload.value_size == workload.head_size <= 256, "has one head size, up to 256")
    import_peer("torch")
    from benchmarks.fa2 import Fa2Step

    return Fa2Step(workload, mode, make_inputs())


def prepare_flash_mla(workload: Workload, mode: str, make_inputs: Callable[[], Any]) -> ForeignStep:
    require(workload.is_latent, "has latent attention only")
    sizes = workload.head_size, workload.value_size, workload.page_size, workload.key_dtype
    require(sizes == (576, 512, 64, "bfloat16"), "takes 576/512 in bfloat16 pages of 64 only")
    import_peer("flash_mla")
    from benchmarks.flash_mla import FlashMlaStep

    return FlashMlaStep(workload, mode, make_inputs())


OURS: dict[str, Runner] = {
    "jaxflash": run_jaxflash,
    REPRODUCIBLE: functools.partial(run_jaxflash, reproducible=True),
}
PEERS: dict[str, Runner | ForeignPeer] = {
    "cudnn": run_cudnn,
    "fa3all": run_full_fa3,
    "fa3": run_old_fa3,
    "fa2": ForeignPeer(prepare_fa2),
    "flashmla": ForeignPeer(prepare_flash_mla),
    "mosaic": functools.partial(run_tokamax, "mosaic"),
    "triton": functools.partial(run_tokamax, "triton"),
    "xla": run_xla,
    "flex": ForeignPeer(prepare_flex),
}
