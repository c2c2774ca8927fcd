"""What is timed in turns with a row's runners, to put jaxflash's time in proportion."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.results import BUILT_IN, DENSE, FP8_CACHE, PAGED
from benchmarks.workloads import FP8, Workload

PAGE_SIZE = 16
COPY_SOURCE_BYTES = {"gpu": 2**31, "cpu": 2**28}  # far more than the device's caches hold


class Variant(NamedTuple):
    """A changed workload for jaxflash. Its inputs come from the same seeds as the original's."""

    workload: Workload
    has_same_output: bool  # but for rounding


def variants(workload: Workload) -> dict[str, Variant]:
    found = {}
    if workload.block_share:
        found[DENSE] = Variant(replace(workload, block_share=0.0), has_same_output=False)
    if workload.is_decoding and workload.key_dtype != FP8:
        found[FP8_CACHE] = Variant(replace(workload, cache_dtype=FP8), has_same_output=True)
    if workload.dtype == FP8 and not workload.page_size:
        found[PAGED] = Variant(replace(workload, page_size=PAGE_SIZE), has_same_output=True)
    if workload.has_functions and _has_built_in_form(workload):
        built_in = replace(workload, score_function=None, mask_function=None)
        found[BUILT_IN] = Variant(built_in, has_same_output=True)
    return found


def _has_built_in_form(workload: Workload) -> bool:
    return workload.score_function != "t5_bias" and workload.mask_function in (None, "causal")


def make_copy_inputs(platform: str) -> tuple[jax.Array]:
    return (jnp.ones(COPY_SOURCE_BYTES[platform] // 2, jnp.bfloat16),)


def copy(source: jax.Array) -> tuple[jax.Array]:
    """The addition keeps a compiler from handing back the source."""
    return (source + 1,)


def copied_bytes(platform: str) -> int:
    """Bandwidth counts the bytes that are read and those that are written."""
    return 2 * COPY_SOURCE_BYTES[platform]
