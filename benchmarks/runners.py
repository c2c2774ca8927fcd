"""How jaxflash and each peer is called. A peer is imported only when it is first traced."""

import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import jax

import jaxflash
from benchmarks.workloads import Workload

Runner = Callable[[Workload, jax.Array, jax.Array, jax.Array], jax.Array]


class Skip(Exception):
    """This peer cannot run this workload, for the reason given."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Skip(reason)


def import_peer(module: str) -> ModuleType:
    require(importlib.util.find_spec(module) is not None, "not installed")
    return importlib.import_module(module)


def run_jaxflash(workload: Workload, *operands: jax.Array, reproducible: bool = False) -> jax.Array:
    return jaxflash.dot_product_attention(
        *operands, is_causal=workload.is_causal, reproducible=reproducible
    )


def run_cudnn(workload: Workload, *operands: jax.Array) -> jax.Array:
    require(workload.platform == "gpu", "GPU only")
    # jax.nn wraps this function, but refuses a value head size of its own.
    cudnn = import_peer("jax._src.cudnn.fused_attention_stablehlo")
    mask_type = cudnn.MaskType.CAUSAL if workload.is_causal else cudnn.MaskType.NO_MASK
    scale = workload.head_size**-0.5
    return cudnn.dot_product_attention(*operands, scale=scale, mask_type=mask_type)


def run_flash_attention_3(workload: Workload, *operands: jax.Array) -> jax.Array:
    require(workload.platform == "gpu", "GPU only")
    flash = import_peer("flash_attn3_jax")
    is_built = (workload.dtype, workload.head_size, workload.value_size) == ("bfloat16", 128, 128)
    require(is_built, "built for bfloat16 at head size 128 only")
    return flash.flash_mha(*operands, is_causal=workload.is_causal)


@functools.cache
def import_tokamax() -> ModuleType:
    # Tokamax imports the large xprof package at once, but uses it only in its own profiler.
    if "xprof" not in sys.modules and importlib.util.find_spec("xprof") is None:
        for name in ("xprof", "xprof.cli", "xprof.cli.tools"):
            sys.modules[name] = mock.MagicMock()
    tokamax = import_peer("tokamax")
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each shape it has not tuned
    return tokamax


def run_mosaic(workload: Workload, *operands: jax.Array) -> jax.Array:
    require(workload.platform == "gpu", "GPU only")
    return import_tokamax().dot_product_attention(
        *operands, is_causal=workload.is_causal, implementation="mosaic"
    )


def run_xla(workload: Workload, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    require(workload.value_size == workload.head_size, "needs equal head sizes")
    scores = workload.batch * workload.heads * workload.query_length * workload.key_length
    require(scores <= 2**30, "would hold over 2^30 scores")
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=workload.is_causal, implementation="xla"
    )


OURS: dict[str, Runner] = {
    "jaxflash": run_jaxflash,
    "jaxflash-reproducible": functools.partial(run_jaxflash, reproducible=True),
}
PEERS: dict[str, Runner] = {
    "cudnn": run_cudnn,
    "fa3": run_flash_attention_3,
    "mosaic": run_mosaic,
    "xla": run_xla,
}
