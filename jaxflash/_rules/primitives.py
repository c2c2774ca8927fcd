"""A primitive for each pass, with its shape, batching and lowering rules.

Its operands are the leaves of a `Call`, and its one parameter is that call's structure. vmap
prepends a batch axis, along which an unmapped key, value or side has size 1. tangents.py has the
rules for derivatives.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxflash._backends import registry
from jaxflash._rules import lowering, meshes
from jaxflash._spec import remainders
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Results
from jaxflash._spec.passes import FORWARD, PASSES, Pass
from jaxflash._spec.trees import aligned


def _shared(indices: Call, unmapped: set[int]) -> set[int]:
    """The leaves that vmap need not copy. An operand and its tangent must keep one shape."""
    operands = indices.operands._replace(query=None)
    alike = operands, indices.tangents and indices.tangents[0], indices.second_tangents
    columns = (aligned(operands, x._replace(query=None)) for x in alike if x)
    groups = ({*group} - {None} for group in zip(*columns, strict=True))
    return set().union(*(group for group in groups if group <= unmapped))


def batch(
    primitive: Primitive, axis: Any, leaves: Sequence[Any], dims: Sequence[Any], *, tree: Any
) -> tuple[list[Any], list[int | None]]:
    unmapped = {index for index, dim in enumerate(dims) if dim is None}
    if len(unmapped) == len(dims):
        results = primitive.bind(*leaves, tree=tree)
        return results, [None] * len(results)
    indices = tree.unflatten(range(len(leaves)))
    shared, wanted = _shared(indices, unmapped), indices.wanted
    leaves = [
        x[None]
        if index in shared
        else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for index, (x, dim) in enumerate(zip(leaves, dims, strict=True))
    ]
    if wanted.bias:
        wanted = wanted._replace(bias_axes=wanted.bias_axes + 1)
    results = primitive.bind(*leaves, tree=jax.tree.structure(replace(indices, wanted=wanted)))
    return results, [0] * len(results)


def _define(pass_: Pass) -> Primitive:
    primitive = Primitive(f"jaxflash_{pass_.name}")
    primitive.multiple_results = True

    @primitive.def_abstract_eval
    def result_types(*types: Any, tree: Any) -> list[Any]:
        return jax.tree.leaves(pass_.result_types(tree.unflatten(types)))

    compiled = jax.jit(primitive.bind, static_argnames="tree")

    @primitive.def_impl
    def run_eagerly(*leaves: Any, tree: Any) -> Any:
        checks = dict(nan=jax.debug_nans.value, inf=jax.debug_infs.value)
        # With any of these on, `compiled` might call this again.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = compiled(*leaves, tree=tree)
            for kind, test in dict(nan=jnp.isnan, inf=jnp.isinf).items():
                if checks[kind] and any(test(x).any() for x in results):
                    raise FloatingPointError(f"invalid value ({kind}) encountered in {primitive}")
        return results

    batching.fancy_primitive_batchers[primitive] = partial(batch, primitive)
    for platform in None, *registry.BY_PLATFORM:
        mlir.register_lowering(primitive, partial(lowering.lower, pass_, platform), platform)
    return primitive


BY_PASS = {pass_: _define(pass_) for pass_ in PASSES}


def _result_types(pass_: Pass, call: Call) -> tuple[list[Any], Any]:
    return jax.tree.flatten(pass_.result_types(jax.tree.map(jax.typeof, call)))


def result_tree(pass_: Pass, call: Call) -> Any:
    return _result_types(pass_, call)[1]


def run(pass_: Pass, call: Call) -> Any:
    """On whichever back end suits the platform that the program is lowered for."""
    leaves, tree = jax.tree.flatten(call)
    return result_tree(pass_, call).unflatten(BY_PASS[pass_].bind(*leaves, tree=tree))


def run_inline(pass_: Pass, call: Call) -> Any:
    """In plain JAX and with no primitive, so that JAX's own rules give every derivative."""
    results = meshes.automatically(partial(registry.PLAIN_JAX.run, pass_), call)
    types, structure = _result_types(pass_, call)
    return structure.unflatten(meshes.reshard_like(jax.tree.leaves(results), types))


def forward_for_backward(call: Call) -> Results:
    is_needed = remainders.is_needed(call.operands.query.dtype, call.spec.highest_precision)
    spec = replace(call.spec, keeps_remainder=is_needed)
    return run(FORWARD, replace(call, spec=spec, reads_stats=True))
