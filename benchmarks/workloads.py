"""What is timed, and how its work is counted.

A new option is a field here, a term in `visible_pairs` if it hides scores, and an argument or a
refusal in each runner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import numpy as np

# The backward has five products to the forward's two.
FORWARDS_PER_STEP = {"forward": 1.0, "training": 3.5}
MODES = tuple(FORWARDS_PER_STEP)


@dataclass(frozen=True)
class Workload:
    """Key length, key heads and value size follow the query's where they are left at 0."""

    name: str
    batch: int
    query_length: int
    heads: int
    head_size: int
    is_causal: bool = False
    key_length: int = 0
    key_heads: int = 0
    value_size: int = 0
    window: int = 0  # keys that a causal query sees before its own; 0 for all
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    has_bias: bool = False  # learned, and shared by the batch
    is_padded: bool = False
    documents: Literal["segment_ids", "offsets", "mask"] | None = None  # how jaxflash is told
    block_share: float = 0.0  # of the blocks that a sparse layout keeps; 0 for no layout
    block_size: int = 128
    dtype: str = "bfloat16"
    platform: str = "gpu"

    def __post_init__(self) -> None:
        object.__setattr__(self, "key_length", self.key_length or self.query_length)
        object.__setattr__(self, "key_heads", self.key_heads or self.heads)
        object.__setattr__(self, "value_size", self.value_size or self.head_size)
        if self.is_causal and self.key_length != self.query_length:
            raise ValueError(f"{self.name}: peers align a causal mask alike only at equal lengths")

    def lengths(self) -> np.ndarray:
        """Each example's keys. Padded ones fill at least a quarter, and have as many queries."""
        shortest = self.key_length // 4 if self.is_padded else self.key_length
        lengths = np.random.default_rng(0).integers(shortest, self.key_length + 1, self.batch)
        return lengths.astype(np.int32)

    def segment_ids(self) -> np.ndarray:
        """Each token's document. Their lengths are log-normal, with a median of 665."""
        lengths = np.random.default_rng(0).lognormal(6.5, 1.0, (self.batch, 256)).astype(int) + 1
        rows = [np.repeat(np.arange(len(row)), row)[: self.query_length] for row in lengths]
        return np.array(rows, np.int32)

    def document_lengths(self) -> np.ndarray:
        return np.concatenate([np.bincount(row) for row in self.segment_ids()])

    def block_layout(self) -> np.ndarray:
        """Random, and shared by all examples and heads."""
        rows, columns = self.query_length // self.block_size, self.key_length // self.block_size
        ranks = np.random.default_rng(0).permutation(rows * columns).reshape(rows, columns)
        return ranks < round(self.block_share * ranks.size)

    def visible_pairs(self) -> int:
        """Query-key pairs of one head. Masked ones are not work, however a kernel treats them."""
        if self.block_share:
            return self.batch * int(self.block_layout().sum()) * self.block_size**2
        if self.key_length != self.query_length:
            return self.batch * self.query_length * self.key_length
        lengths = (self.document_lengths() if self.documents else self.lengths()).tolist()
        if not self.is_causal:
            return sum(length**2 for length in lengths)
        most = self.window + 1 if self.window else self.key_length
        return sum(int(np.arange(1, length + 1).clip(max=most).sum()) for length in lengths)

    def flops(self, mode: str) -> float:
        forward = 2 * self.visible_pairs() * self.heads * (self.head_size + self.value_size)
        return forward * FORWARDS_PER_STEP[mode]

    def make_inputs(self) -> tuple[tuple[jax.Array, ...], jax.Array]:
        """The operands and the output's cotangent. Random, since zeros let a GPU clock higher."""
        shapes = [
            (self.batch, self.query_length, self.heads, self.head_size),
            (self.batch, self.key_length, self.key_heads, self.head_size),
            (self.batch, self.key_length, self.key_heads, self.value_size),
            (self.batch, self.query_length, self.heads, self.value_size),
        ]
        if self.has_bias:
            shapes.insert(3, (1, self.heads, self.query_length, self.key_length))
        *operands, d_output = (
            jax.random.normal(jax.random.key(seed), shape, "float32").astype(self.dtype)
            for seed, shape in enumerate(shapes)
        )
        return tuple(operands), d_output


_PACKED = Workload(
    "packed-docs", 2, 8192, 32, 128, is_causal=True, key_heads=8, documents="segment_ids"
)

SUITES = {
    # The grid of the FlashAttention papers: 16k tokens and a hidden size of 2048.
    "dense": [
        Workload(f"d{size}-{mask}-{n}", 16384 // n, n, 2048 // size, size, mask == "causal")
        for size in (64, 128, 256)
        for mask in ("full", "causal")
        for n in (1024, 4096, 16384)
    ],
    "sizes": [
        Workload(f"d{size}-causal-4096", 4, 4096, 16, size, is_causal=True)
        for size in (16, 32, 80, 96, 192)
    ],
    "models": [
        Workload("llama3-8k", 2, 8192, 32, 128, is_causal=True, key_heads=8),
        Workload("gpt2-1k", 32, 1024, 12, 64, is_causal=True),
        Workload("vit-197", 256, 197, 12, 64),
        Workload("dit-d72", 32, 1024, 16, 72),
        Workload("cross-4096x77", 16, 4096, 10, 64, key_length=77),
        Workload("mla-192-128", 2, 4096, 32, 192, is_causal=True, value_size=128),
        Workload("mistral-window", 1, 16384, 32, 128, is_causal=True, key_heads=8, window=4095),
        Workload("gemma2-softcap", 2, 8192, 16, 256, is_causal=True, key_heads=8, soft_cap=50.0),
        Workload("bert-padded-dropout", 64, 512, 12, 64, is_padded=True, dropout_rate=0.1),
        Workload("t5-bias", 32, 512, 12, 64, has_bias=True),
        _PACKED,
        Workload("flax-dense-mask", 4, 4096, 16, 128, is_causal=True, documents="mask"),
    ],
    "varlen": [replace(_PACKED, name="varlen-docs", documents="offsets")],
    "sparse": [
        Workload(f"d{size}-sparse-16384", 1, 16384, 2048 // size, size, block_share=0.1)
        for size in (64, 128, 256)
    ],
    "float32": [
        Workload("f32-seed-causal", 8, 8192, 1, 64, is_causal=True, dtype="float32"),
        Workload("f32-gpt2", 16, 1024, 12, 64, is_causal=True, dtype="float32"),
        Workload("f32-d128", 2, 4096, 16, 128, dtype="float32"),
    ],
    "cpu": [
        Workload("cpu-causal-2048", 1, 2048, 8, 64, is_causal=True, dtype="float32", platform="cpu")
    ],
}


def select(names: Sequence[str]) -> dict[Workload, str]:
    """The workloads that these suite or workload names stand for, each with its suite."""
    suite_of = {workload: suite for suite, workloads in SUITES.items() for workload in workloads}
    selected = {}
    for name in names:
        found = {w: suite for w, suite in suite_of.items() if name in (suite, w.name)}
        if not found:
            raise ValueError(f"{name!r} is no suite or workload; --help lists them")
        selected.update(found)
    return selected
