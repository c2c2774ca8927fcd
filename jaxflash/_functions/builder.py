"""Collects a program's nodes. It shares equal ones, folds constants and drops dead code."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxflash._functions import bounds, operations
from jaxflash._functions.program import Node, Program


class Builder:
    """Values are indices into `nodes`."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes: list[Node] = []
        self._bounds: list[bounds.Bounds | None] = []
        self._indices: dict[Node, int] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> int:
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
            self._bounds.append(bounds.of(node, [self._bounds[x] for x in node.inputs]))
        return self._indices[node]

    def constant(self, value: Any, dtype: str = "int32") -> int:
        return self.add(Node.constant(value, dtype))

    def dtype(self, x: int) -> str:
        return self.nodes[x].dtype

    def known(self, x: int) -> Any:
        """The value of a constant, or None."""
        return self.nodes[x].value if self.nodes[x].op == "constant" else None

    def convert(self, x: int, dtype: str) -> int:
        if self.dtype(x) == dtype:
            return x
        saturates = self.nodes[x].is_float and np.dtype(dtype).kind in "iu"  # unlike NumPy
        if (value := self.known(x)) is None or saturates:
            return self.add(Node("convert", dtype, (x,)))
        with np.errstate(all="ignore"):
            return self.constant(value.astype(dtype), dtype)

    def apply(self, op: str, *inputs: int) -> int:
        dtype = "bool" if op in operations.PREDICATES else self.dtype(inputs[-1])
        values = [self.known(x) for x in inputs]
        if all(x is not None for x in values) and (folded := _fold(op, values)) is not None:
            return self.constant(folded, dtype)
        simpler = self._simplify(op, inputs, values)
        return self.add(Node(op, dtype, inputs)) if simpler is None else simpler

    def with_number(self, op: str, x: int, number: Any) -> int:
        return self.apply(op, x, self.constant(number, self.dtype(x)))

    def clip(self, x: int, last: int) -> int:
        """An index of any integer dtype, as the nearest int32 from 0 to `last`."""
        if last == 0:
            return self.constant(0)
        last = min(last, np.iinfo(self.dtype(x)).max)
        return self.convert(self.with_number("min", self.with_number("max", x, 0), last), "int32")

    def finish(self, result: int) -> tuple[Program, list[int]]:
        """Also gives the old number of each array that the program still reads."""
        live = {result}
        for index in reversed(range(result + 1)):
            if index in live:
                live.update(self.nodes[index].inputs)
        places = {old: new for new, old in enumerate(sorted(live))}
        arrays: dict[int, int] = {}
        nodes = []
        for node in (self.nodes[old] for old in places):
            if node.op == "read":
                node = node._replace(number=arrays.setdefault(node.number, len(arrays)))
            nodes.append(node._replace(inputs=tuple(places[x] for x in node.inputs)))
        return Program(tuple(nodes), places[result]), list(arrays)

    def _simplify(self, op: str, inputs: Sequence[int], values: Sequence[Any]) -> int | None:
        if op == "select":
            if values[0] is not None or inputs[1] == inputs[2]:
                return inputs[1 if values[0] else 2]
            return self._floored(*inputs)
        if op in ("add", "mul"):
            for value, other in zip(values, reversed(inputs), strict=True):
                # Adding 0.0 would change -0.0.
                if value == 1 if op == "mul" else value == 0 and not self.nodes[other].is_float:
                    return other
        if op == "ne" and self.dtype(inputs[0]) == "bool" and values[1] == np.False_:
            return inputs[0]
        return self._by_order(op, *inputs) if op in ("min", "max", "lt") else None

    def _by_order(self, op: str, x: int, y: int) -> int | None:
        """Drops a check that the bounds settle, such as those on an index that was clipped."""
        first, second = self._bounds[x], self._bounds[y]
        if first and second and first[0] >= second[1]:
            return self.constant(False, "bool") if op == "lt" else y if op == "min" else x
        return x if first and second and first[1] <= second[0] and op == "min" else None

    def _floored(self, condition: int, corrected: int, truncated: int) -> int | None:
        """Finds jax.numpy's `//` and `%` by a power of 2, which NVRTC leaves as six operations."""
        node = self.nodes[truncated]
        if node.op not in ("div", "rem") or node.is_float:
            return None
        x, divisor = node.inputs[0], int(self.known(node.inputs[1]) or 0)
        if divisor < 2 or divisor & (divisor - 1) or not node.dtype.startswith("int"):
            return None
        is_inexact = self.with_number("ne", self.with_number("rem", x, divisor), 0)
        if node.op == "div":
            is_negative = self.with_number("ne", self.apply("sign", x), 1)
            expected = self.with_number("sub", truncated, 1)
            short = self.with_number("shift_right_arithmetic", x, divisor.bit_length() - 1)
        else:
            is_negative = self.with_number("lt", truncated, 0)
            expected = self.with_number("add", truncated, divisor)
            short = self.with_number("bit_and", x, divisor - 1)
        matches = condition == self.apply("bit_and", is_negative, is_inexact)
        return short if matches and corrected == expected else None


def _fold(op: str, values: Sequence[Any]) -> Any:
    """None where NumPy may differ from JAX."""
    with np.errstate(all="ignore"):
        if op in operations.IN_NUMPY:
            return operations.IN_NUMPY[op](*values)
        if op == "div" and values[0].dtype.kind == "f":
            return values[0] / values[1]
        if op in ("div", "rem") and values[0] >= 0 and values[1] > 0:
            return divmod(values[0], values[1])[op == "rem"]
    return None
