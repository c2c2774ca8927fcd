"""The arrays that the primitives and the back ends take and give."""

from typing import Any, NamedTuple


class Sides(NamedTuple):
    """The operands beside query, key and value. Those of an option that is off are None.

    They are shaped (*batch, sequences, heads, rows, cols), where batch axes, sequences and heads
    may have size 1.
    """

    scale: Any  # one accumulator value. It differs by head only for FP8.
    sequences: Any  # one row of int32: band.h's Sequence
    bias: Any = None  # (query length or 1, key length or 1), in its own float dtype
    slopes: Any = None  # one accumulator value
    sinks: Any = None  # one accumulator value
    seeds: Any = None  # one uint32, or three for a block of a sequence; see dropout.h
    patterns: tuple[Any, ...] = ()  # see pattern.h
    page_table: Any = None  # one row of int32; see pages.h
    # One int32, as the caller gave it, if `sequences` and `sinks` follow from it, the page table
    # and Spec.is_banded, which then means causal. A back end reads either those two or this.
    kv_lengths: Any = None
    value_scale: Any = None  # one accumulator value, which multiplies the output
    arrays: tuple[Any, ...] = ()  # one row each, which the spec's functions read by number
    example_numbers: Any = None  # one int32, if a function reads `batch`
    head_numbers: Any = None  # one int32, if a function reads `head`
    live_queries: Any = None  # one row of uint32; see live.h
    live_keys: Any = None
    lists: Any = None  # (query length, entries) of int32, by key head and not by query head


class Operands(NamedTuple):
    """Pages that have a scale for each token and head are a `Quantized`, and all else is arrays."""

    query: Any
    key: Any  # or None; see Spec.fused_kv_heads
    value: Any  # likewise, and see Spec.value_dim
    sides: Sides


class Results(NamedTuple):
    out: Any
    stats: Any  # see Sizes.stats_shape
    remainder: Any = None  # shaped like `out`; see Spec.keeps_remainder
    # (*batch, heads, query length), with Spec.returns_max_logit: exactly each row's largest visible
    # score, never its sink, or -inf. They have no derivatives, and no later pass takes them.
    peaks: Any = None


class Outcome(NamedTuple):
    """What the backward pass needs beside the operands."""

    out: Any
    stats: Any
    d_out: Any
    d_lse: Any = None  # (*batch, heads, query length)
    remainder: Any = None


class Wanted(NamedTuple):
    """Which side operands need gradients.

    For the scale, dq is left unscaled and in the accumulator's dtype, so that it gives both. Such a
    call is never fused.
    """

    scale: bool = False
    bias: bool = False
    slopes: bool = False
    bias_axes: int = 0  # leading batch axes whose items each get their own gradient of the bias
    arrays: tuple[int, ...] = ()  # numbers in Sides.arrays, rising

    def bias_shape(self, batch_shape: tuple[int, ...], bias: Any) -> tuple[int, ...]:
        """The bias itself has size 1 along the later batch axes."""
        return *batch_shape[: self.bias_axes], *bias.shape[self.bias_axes :]


class Gradients(NamedTuple):
    """Those of query, key and value are fused if the operands are."""

    query: Any
    key: Any
    value: Any
    bias: Any = None  # in the bias's dtype; see Wanted.bias_shape
    slopes: Any = None  # (*batch, heads), in the accumulator's dtype
    arrays: tuple[Any, ...] = ()  # (*batch, heads, size) likewise, one for each of Wanted.arrays
