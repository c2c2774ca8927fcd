"""What is static about a call: its options, and the sizes that its operands imply."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Variant:
    """Every option that is not an operand."""

    is_causal: bool = False
    heads_first: bool = False
    reproducible: bool = False

    @property
    def head_axis(self) -> int:
        return -3 if self.heads_first else -2

    @property
    def length_axis(self) -> int:
        return -2 if self.heads_first else -3


class Sizes(NamedTuple):
    batch_shape: tuple[int, ...]
    heads: int
    kv_heads: int
    query_length: int
    key_length: int
    head_dim: int
    value_dim: int

    @classmethod
    def of(cls, variant: Variant, query: Any, key: Any, value: Any) -> "Sizes":
        heads, length = variant.head_axis, variant.length_axis
        return cls(
            batch_shape=query.shape[:-3],
            heads=query.shape[heads],
            kv_heads=key.shape[heads],
            query_length=query.shape[length],
            key_length=key.shape[length],
            head_dim=query.shape[-1],
            value_dim=value.shape[-1],
        )

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def stats_shape(self) -> tuple[int, ...]:
        """Each row keeps its largest score, and the log of the sum of exp(score - largest)."""
        return (*self.batch_shape, self.heads, self.query_length, 2)


def accumulator_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
