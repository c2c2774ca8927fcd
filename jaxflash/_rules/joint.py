"""The forward and its tangent as one primitive, which a GPU runs as one kernel.

JAX relies on a primal result never depending on a tangent. So wherever a transformation tells the
two apart, the primitive becomes the two passes that it stands for.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import jit_p
from jax.interpreters import batching, mlir
from jax.interpreters import partial_eval as pe

from jaxflash._backends import registry
from jaxflash._rules import gradients, lowering, primitives
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Operands, Results
from jaxflash._spec.passes import FORWARD_WITH_TANGENT, TANGENT

_PRIMITIVE = primitives.BY_PASS[FORWARD_WITH_TANGENT]


def forward(call: Call, is_named: bool = True) -> Results:
    """Names are for `jax.checkpoint`. By the time of pruning and lowering, JAX may refuse them."""
    results = primitives.forward_for_backward(replace(call, tangents=None))
    return gradients.name_results(results) if is_named else results


def tangent_call(call: Call, results: Results, tangents: Operands) -> Call:
    spec, results = replace(call.spec, keeps_remainder=False), results._replace(peaks=None)
    return Call(spec, call.operands, results=results, tangents=(tangents, None))


def apart(call: Call, is_named: bool = True) -> tuple[Results, Results]:
    """The forward's results, and their tangents."""
    results = forward(call, is_named)
    moved = primitives.run(TANGENT, tangent_call(call, results, call.tangents[0]))
    return results if call.spec.keeps_remainder else results._replace(remainder=None), moved


def _leaves_apart(*leaves: Any, tree: Any, is_named: bool) -> list[Any]:
    return jax.tree.leaves(apart(tree.unflatten(leaves), is_named))


def _holds_for_no_primal(flags: Sequence[bool], tree: Any) -> bool:
    """But for some tangent. There is a flag for each leaf."""
    return any(flags) and not any(jax.tree.leaves(tree.unflatten(flags).operands))


def _batch(axis: Any, leaves: Sequence[Any], dims: Sequence[Any], *, tree: Any) -> Any:
    if not _holds_for_no_primal([dim is not None for dim in dims], tree):
        return primitives.batch(_PRIMITIVE, axis, leaves, dims, tree=tree)
    mapped = jax.vmap(lambda *x: apart(tree.unflatten(x)), tuple(dims), (None, 0))(*leaves)
    return jax.tree.leaves(mapped), [None] * len(jax.tree.leaves(mapped[0])) + [0, 0]


def _stage(trace: Any, *tracers: Any, tree: Any) -> list[Any]:
    if not _holds_for_no_primal([not x.is_known() for x in tracers], tree):
        return trace.default_process_primitive(_PRIMITIVE, tracers, dict(tree=tree))
    with core.set_current_trace(trace):
        return _leaves_apart(*tracers, tree=tree, is_named=True)


def _as_for_jit(rules: dict[Any, Any], *arguments: Any, is_named: bool) -> Any:
    """Puts the two passes in a `jit`, which JAX's own rule can divide.

    The last argument is the equation. Those before it differ between versions of JAX.
    """
    *others, equation = arguments
    with equation.ctx.manager:
        function = jax.jit(partial(_leaves_apart, **equation.params, is_named=is_named))
        (own,) = jax.make_jaxpr(function)(*(x.aval for x in equation.invars)).eqns
    return rules[jit_p](*others, equation.replace(primitive=jit_p, params=own.params))


def _prune(is_used: list[bool], *arguments: Any) -> Any:
    if any(is_used[-2:]):  # the tangents
        return [True] * len(arguments[-1].invars), arguments[-1]
    return _as_for_jit(pe.dce_rules, is_used, *arguments, is_named=False)


def _lower(platform: str | None, ctx: Any, *values: Any, tree: Any) -> Any:
    call = tree.unflatten(ctx.avals_in)
    if platform and registry.has_kernel(platform, FORWARD_WITH_TANGENT, call):
        return lowering.lower(FORWARD_WITH_TANGENT, platform, ctx, *values, tree=tree)
    return mlir.lower_fun(_leaves_apart)(ctx, *values, tree=tree, is_named=False)


batching.fancy_primitive_batchers[_PRIMITIVE] = _batch
pe.custom_partial_eval_rules[_PRIMITIVE] = _stage
pe.partial_eval_jaxpr_custom_rules[_PRIMITIVE] = partial(
    _as_for_jit, pe.partial_eval_jaxpr_custom_rules, is_named=True
)
pe.dce_rules[_PRIMITIVE] = _prune
for _platform in None, *registry.BY_PLATFORM:
    mlir.register_lowering(_PRIMITIVE, partial(_lower, _platform), _platform)
