"""A score function's derivatives as more nodes, from JAX's own autodiff."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxflash._functions.builder import Builder
from jaxflash._functions.evaluate import evaluate
from jaxflash._functions.program import ARGUMENTS, Node, Program
from jaxflash._functions.translate import Translator


class Site(NamedTuple):
    """One read of an array that needs a gradient."""

    array: int
    offset: int  # a node
    slope: int  # the node of d result / d element


class Derivatives(NamedTuple):
    program: Program  # the function's own nodes keep their indices, and the rest follow
    slope: int  # the node of d result / d score
    sites: tuple[Site, ...]

    def need_score(self, *nodes: int) -> bool:
        return any("score" in self.program.dependence[node] for node in nodes)

    @property
    def has_constant_slope(self) -> bool:
        node = self.program.nodes[self.slope]
        return node.op == "constant" and math.isfinite(node.value)


@functools.lru_cache(256)
def differentiate(program: Program, wanted: tuple[int, ...] = ()) -> Derivatives:
    """`wanted` has the numbers of the arrays that need gradients."""
    build = Builder(program.nodes)
    dtype = build.dtype(program.result)
    score = build.add(Node("score", dtype))
    leaves = [i for i, x in enumerate(build.nodes) if x.op in (*ARGUMENTS, "read")]
    reads = [i for i in leaves if build.nodes[i].op == "read" and build.nodes[i].number in wanted]

    def function(moving: list[Any], given: Mapping[int, Any]) -> jax.Array:
        values = {**given, **dict(zip([score, *reads], moving, strict=True))}
        arguments = {build.nodes[i].op: x for i, x in values.items()}
        return evaluate(program, arguments, lambda node, _: values[build.add(node)])

    def slopes(*values: Any) -> list[Any]:
        given = dict(zip(leaves, values, strict=True))
        return jax.grad(function)([given[i] for i in (score, *reads)], given)

    with jax.enable_x64(any(x.dtype.endswith("64") for x in program.nodes)):
        closed = jax.make_jaxpr(slopes)(*(jax.ShapeDtypeStruct((), build.dtype(i)) for i in leaves))
        translator = Translator(build, "The derivative of `score_mod`")
        slope, *found = translator.scalar(closed, leaves)
    assert not translator.arrays, "a derivative's constants must be literals"
    sites = tuple(
        Site(build.nodes[read].number, build.nodes[read].inputs[0], build.convert(x, dtype))
        for read, x in zip(reads, found, strict=True)
        if build.known(x) != 0
    )
    return Derivatives(Program(tuple(build.nodes), program.result), slope, sites)
