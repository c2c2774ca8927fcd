"""Everything about a call that is not an array."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxflash._functions.program import Program
from jaxflash._masks.nodes import PatternNode
from jaxflash._spec.layout import Layout

SCORE_STEP = math.log(2) / 8  # from one FP8 weight to the next, on average


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A field's default turns its option off. Any other value is a need; see `Call.needs`."""

    layout: Layout = Layout.BTNH

    # Scores
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    score_function: Program | None = None

    # The mask. The table of sequences hides scores by diagonals and by lengths only if these say.
    is_banded: bool = False
    is_ragged: bool = False
    sequences: int = 1  # in each batch element: more than one when tokens are packed
    pattern: tuple[PatternNode, ...] = ()
    mask_functions: tuple[Program, ...] = ()  # see PatternNode
    list_block: int = 0  # unless 0, how many keys an entry of `Sides.lists` stands for

    # Keys and values
    page_size: int = 0  # unless 0, key and value are a cache of pages: see pages.h
    value_dim: int = 0  # unless 0, the value is None and stands for the key's first channels
    fused_kv_heads: int = 0  # unless 0, key and value are None and the query holds their heads too
    has_partial_rows: bool = False  # a backward's outcome counts other calls' keys too

    # Arithmetic
    reproducible: bool = False
    highest_precision: bool = False  # float32 products keep all their bits
    # Every product of FP8 operands fits float16, and the scale is a whole number of SCORE_STEP.
    # A kernel may then round scores and weights as roughly as the operands are.
    low_precision: bool = False
    num_splits: int = 0  # the most parts of a GPU's split-KV; 0 lets the plan choose

    # Launches
    spare_multiprocessors: int = 0  # that a GPU's persistent kernels leave to other streams
    has_fine_tiles: bool = False  # set by the GPU back end itself; see fine_tiles.py

    # Results
    returns_residual: bool = False
    returns_max_logit: bool = False  # a forward then gives `Results.peaks`
    keeps_remainder: bool = False  # a forward's, for the backward; see remainder.h

    @property
    def functions(self) -> tuple[Program, ...]:
        return *([self.score_function] if self.score_function else []), *self.mask_functions

    @property
    def dropout_threshold(self) -> int:
        """16-bit draws below this drop their score."""
        return round(self.dropout_rate * 2**16)

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0.0

    @property
    def numbers(self) -> dict[str, Any]:
        """What every compiled kernel reads at run time: the members of numbers.h, in order."""
        return dict(
            soft_cap=np.float64(self.soft_cap or 0),
            dropout_gain=np.float64(self.dropout_gain),
            dropout_threshold=np.uint32(self.dropout_threshold),
        )
