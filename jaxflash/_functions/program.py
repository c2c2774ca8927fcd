"""A function of one score as straight-line scalar code. Equal functions give equal programs."""

import collections
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

ARGUMENTS = ("score", "batch", "head", "query", "key")
MAX_ARRAYS = 16  # that all the functions of one call read
# The hardware's tanh is off by up to 1e-5, which this factor leaves below a 16-bit rounding.
MOST_ROUGH_TANH_GAIN = 64

# Operations whose result may jump when a float input moves by one rounding.
_STEPS = frozenset(("floor", "ceil", "round_away", "round_even", "sign", "rem"))


class Node(NamedTuple):
    """One value. Its `op` is one of ARGUMENTS, a key of operations.py's table, or:

    constant   has the bits `number`.
    read       the element of array `number` at the offset `inputs[0]`, which is always in bounds.
    convert    `inputs[0]` in this dtype.
    bitcast    its bits as this dtype, which is as wide.
    with_rule  `inputs[0]`. The other inputs are pairs of a value and the derivative by it.
    """

    op: str
    dtype: str  # NumPy's name. 16-bit floats are held in float32.
    inputs: tuple[int, ...] = ()  # the indices of earlier nodes
    number: int = 0

    @classmethod
    def constant(cls, value: Any, dtype: str) -> "Node":
        # As bits, NaN equals itself and -0 differs from 0.
        held = np.asarray(value, dtype)
        return cls("constant", dtype, (), int(held.view(f"u{held.itemsize}")))

    @property
    def value(self) -> Any:
        """A constant's, as a NumPy scalar."""
        return np.asarray(self.number, f"u{np.dtype(self.dtype).itemsize}").view(self.dtype)[()]

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def value_inputs(self) -> tuple[int, ...]:
        """Without those that only a derivative needs."""
        return self.inputs[:1] if self.op == "with_rule" else self.inputs


@dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    result: int

    def __repr__(self) -> str:
        return f"Program({len(self.nodes)} nodes)"  # it shows in every jaxpr of a call

    @functools.cached_property
    def dependence(self) -> tuple[frozenset[str], ...]:
        """For each node, the ARGUMENTS that its value depends on."""
        found: list[frozenset[str]] = []
        for node in self.nodes:
            own = frozenset([node.op] if node.op in ARGUMENTS else [])
            found.append(own.union(*(found[i] for i in node.value_inputs)))
        return tuple(found)

    @functools.cached_property
    def decisive(self) -> frozenset[int]:
        """The nodes that a comparison, a rounding or an index rests on. They need exact bits."""
        steps = (x for x in self.nodes if not x.is_float or x.op in _STEPS)
        return frozenset(self.needed_for(i for node in steps for i in node.value_inputs))

    @functools.cached_property
    def gains(self) -> dict[int, float]:
        """For each node, a bound on the factor by which its error reaches the result."""
        gains: dict[int, float] = collections.defaultdict(float, {self.result: 1.0})
        for index in reversed(self.needed_for([self.result])):
            node = self.nodes[index]
            for place, source in enumerate(node.value_inputs):
                gains[source] += gains[index] * self._most_slope(node, place)
        return dict(gains)

    def _most_slope(self, node: Node, place: int) -> float:
        if node.op in ("add", "sub", "neg", "abs", "min", "max", "select", "tanh"):
            return 1.0
        if (
            node.op in ("mul", "div")
            and (other := self.nodes[node.inputs[1 - place]]).op == "constant"
        ):
            size = abs(float(other.value))
            return size if node.op == "mul" else 1 / size if place == 0 and size else math.inf
        return math.inf

    @property
    def float_arrays(self) -> frozenset[int]:
        return frozenset(x.number for x in self.nodes if x.op == "read" and x.is_float)

    def uses(self, argument: str) -> bool:
        return any(node.op == argument for node in self.nodes)

    def needed_for(self, results: Iterable[int]) -> list[int]:
        """The nodes that the values of these need, in order."""
        needed = set(results)
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].value_inputs)
        return sorted(needed)

    def after_arrays(self, count: int) -> "Program":
        """The same, for a call that has `count` other arrays before this program's."""
        nodes = (x._replace(number=x.number + count) if x.op == "read" else x for x in self.nodes)
        return replace(self, nodes=tuple(nodes))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Traced:
    """A user's function: its program, and the arrays that it reads, each flat."""

    arrays: tuple[Any, ...]
    program: Program = field(metadata={"static": True})
