"""What is timed, and how its work is counted.

A new option is a field here, a term in `visible_pairs` if it hides scores, and an argument or a
refusal in each runner.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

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
    dtype: str = "bfloat16"
    platform: str = "gpu"

    def __post_init__(self) -> None:
        object.__setattr__(self, "key_length", self.key_length or self.query_length)
        object.__setattr__(self, "key_heads", self.key_heads or self.heads)
        object.__setattr__(self, "value_size", self.value_size or self.head_size)
        if self.is_causal and self.key_length != self.query_length:
            raise ValueError(f"{self.name}: peers align a causal mask alike only at equal lengths")

    def visible_pairs(self) -> int:
        """Query-key pairs of one head. Masked ones are not work, however a kernel treats them."""
        if self.is_causal:
            return self.batch * self.query_length * (self.query_length + 1) // 2
        return self.batch * self.query_length * self.key_length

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
        *operands, d_output = (
            jax.random.normal(jax.random.key(seed), shape, "float32").astype(self.dtype)
            for seed, shape in enumerate(shapes)
        )
        return tuple(operands), d_output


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
