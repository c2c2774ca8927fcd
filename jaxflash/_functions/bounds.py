"""The least and greatest value of an integer node, which spare an index needless checks."""

from collections.abc import Sequence

import numpy as np

from jaxflash._functions.program import Node

Bounds = tuple[int, int]


def of(node: Node, inputs: Sequence[Bounds | None]) -> Bounds | None:
    """None unless the node is an integer. They hold for any arguments and any arrays."""
    if np.dtype(node.dtype).kind not in "iu":
        return None
    held = np.iinfo(node.dtype)
    found = _without_overflow(node, [x for x in inputs if x])
    return found if found and held.min <= found[0] <= found[1] <= held.max else (held.min, held.max)


def _without_overflow(node: Node, inputs: Sequence[Bounds]) -> Bounds | None:
    if node.op == "constant":
        return int(node.value), int(node.value)
    if node.op == "convert" and inputs:
        return inputs[0]
    if len(inputs) != 2:
        return None
    (low, high), (other_low, other_high) = inputs
    return {
        "add": (low + other_low, high + other_high),
        "sub": (low - other_high, high - other_low),
        "min": (min(low, other_low), min(high, other_high)),
        "max": (max(low, other_low), max(high, other_high)),
        "select": (min(low, other_low), max(high, other_high)),
        "bit_and": (0, other_high) if other_low >= 0 else None,
    }.get(node.op)
