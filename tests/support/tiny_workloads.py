"""Benchmark workloads that a CPU runs in a moment."""

from dataclasses import replace

from benchmarks import suites
from benchmarks.workloads import FP8, Workload

TINY = Workload("tiny", 2, 24, 4, 8, is_causal=True, key_heads=2, dtype="float32", platform="cpu")
PACKED = replace(
    TINY, query_length=1024, key_length=1024, heads=1, key_heads=1, documents="segment_ids"
)
PADDED = replace(TINY, query_length=96, key_length=96, head_size=32, value_size=32, is_padded=True)
SPARSE = Workload(
    "tiny", 1, 64, 2, 8, block_share=0.5, block_size=8, dtype="float32", platform="cpu"
)
WITH_OPTIONS = {
    "window": replace(TINY, window=5),
    "bias": replace(TINY, has_bias=True),
    "padded": replace(PADDED, is_causal=False),
    "padded-bias": replace(PADDED, is_causal=False, has_bias=True),
    "segment_ids": PACKED,
    "offsets": replace(PACKED, documents="offsets"),
    "mask": replace(PACKED, documents="mask"),
}
DECODE = replace(
    TINY,
    query_length=1,
    key_length=64,
    head_size=64,
    value_size=64,
    is_causal=False,
    is_padded=True,
)
PREFILL = replace(TINY, query_length=8, page_size=4)
TINY_FP8 = Workload("tiny", 2, 32, 2, 32, is_causal=True, dtype=FP8, platform="cpu")
WITH_FUNCTIONS = {
    workload.name: replace(
        workload,
        name="tiny",
        batch=2,
        query_length=144,  # beyond T5's greatest distance, and more than one block
        key_length=144,
        heads=2,
        key_heads=2,
        head_size=16,
        value_size=16,
        soft_cap=workload.soft_cap and 2.0,  # low enough to matter
        dtype="float32",
        platform="cpu",
    )
    for workload in [*suites.SUITES["functions"], suites.SUITES["builtins"][0]]
}
