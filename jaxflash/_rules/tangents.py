"""The primitives' JVP and transpose rules, which give forward mode and derivatives past the first.

The tangent of each pass is a pass too, linear in the tangents. The transpose of the forward's is
the backward. Second derivatives are symmetric, so the other two transposes are the backward's
tangent. Whatever lies beyond is left to JAX's own rules, over plain JAX.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxflash._backends import registry
from jaxflash._backends.registry import PLAIN_JAX
from jaxflash._rules import gradients, joint, meshes, primitives
from jaxflash._spec import trees
from jaxflash._spec.call import Call
from jaxflash._spec.operands import Operands, Outcome, Results
from jaxflash._spec.passes import (
    BACKWARD,
    BACKWARD_TANGENT,
    FORWARD,
    FORWARD_WITH_TANGENT,
    SECOND_TANGENT,
    TANGENT,
    Pass,
)
from jaxflash._spec.spec import Spec


def _nonzero(tangents: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) or x.dtype == jax.float0 else x for x in tangents]


def _zero(like: jax.Array) -> Any:
    return ad.Zero(jax.typeof(like).to_tangent_aval())


def _with_tangents(primals: Any, tangents: Any, tree: Any) -> Call:
    return replace(tree.unflatten(primals), tangents=tree.unflatten(_nonzero(tangents)).primals)


def _tangent(call: Call, results: Results, tangents: Operands) -> Results:
    return primitives.run(TANGENT, joint.tangent_call(call, results, tangents))


def _moves_scores(tangents: Operands) -> bool:
    return bool(jax.tree.leaves(tangents._replace(value=None)))


def _moved_results(results: Results, moved: Results, along: Operands) -> tuple[Any, Any]:
    """The forward's leaves, and a tangent for each."""
    leaves, stats = jax.tree.leaves(results), moved.stats
    return leaves, [
        moved.out,
        stats if _moves_scores(along) else _zero(stats),
        *map(_zero, leaves[2:]),
    ]


def _forward_jvp(primals: Any, tangents: Any, *, tree: Any) -> tuple[Any, Any]:
    call = _with_tangents(primals, tangents, tree)
    along = call.tangents[0]
    is_joint = _moves_scores(along) and not call.spec.keeps_remainder
    results, moved = primitives.run(FORWARD_WITH_TANGENT, call) if is_joint else joint.apart(call)
    return _moved_results(results, moved, along)


def _backward_jvp(primals: Any, tangents: Any, *, tree: Any) -> tuple[Any, Any]:
    results = primitives.BY_PASS[BACKWARD].bind(*primals, tree=tree)
    moved = primitives.run(BACKWARD_TANGENT, _with_tangents(primals, tangents, tree))
    return results, jax.tree.leaves(moved)


def _moved_tangent(call: Call, moves: Call) -> tuple[Any, Any]:
    """The forward's results only follow from the operands, so their own tangents add nothing."""
    found, terms = primitives.run(TANGENT, call), []
    if jax.tree.leaves(moves.tangents):
        terms.append(primitives.run(TANGENT, replace(call, tangents=moves.tangents)))
    if jax.tree.leaves(moves.operands):
        second = replace(call, result_tangents=found, second_tangents=moves.operands)
        terms.append(primitives.run(SECOND_TANGENT, second))
    if not terms:
        return found[:2], [*map(_zero, found[:2])]
    return found[:2], jax.tree.map(lambda x, *others: sum(others, x), *terms)[:2]


def _tangent_jvp(primals: Any, tangents: Any, *, tree: Any) -> tuple[Any, Any]:
    return _moved_tangent(tree.unflatten(primals), tree.unflatten(_nonzero(tangents)))


def _joint_jvp(primals: Any, tangents: Any, *, tree: Any) -> tuple[Any, Any]:
    call, moves = tree.unflatten(primals), tree.unflatten(_nonzero(tangents))
    results = joint.forward(call)
    leaves = jax.tree.leaves(results._replace(remainder=None))
    of_leaves = [*map(_zero, leaves)]
    if jax.tree.leaves(moves.operands):
        moved = _tangent(call, results, moves.operands)
        leaves, of_leaves = _moved_results(results._replace(remainder=None), moved, moves.operands)
    found, of_found = _moved_tangent(joint.tangent_call(call, results, call.tangents[0]), moves)
    return [*leaves, *found], [*of_leaves, *of_found]


def _plain_jvp(pass_: Pass, primals: Any, tangents: Any, *, tree: Any) -> tuple[Any, Any]:
    def run(leaves: list[Any]) -> list[Any]:
        return jax.tree.leaves(PLAIN_JAX.run(pass_, tree.unflatten(leaves)))

    registry.log_plain_derivative(f"a derivative of the {pass_.name} pass", "it is of third order")
    results = primitives.BY_PASS[pass_].bind(*primals, tree=tree)
    moved = meshes.automatically(partial(trees.push_forward, run), [*primals], _nonzero(tangents))
    return results, meshes.reshard_like(moved, [*map(jax.typeof, results)])


def _asked(tangents: Any) -> Any:
    """True for each that is being transposed, and None for the others."""
    is_linear = ad.is_undefined_primal
    return jax.tree.map(lambda x: is_linear(x) or None, tangents, is_leaf=is_linear)


def _for_leaves(leaves: Sequence[Any], primals: Any, numbers: Any, cotangents: Any) -> list[Any]:
    """Both of the last are shaped like `primals`, and say which leaf each cotangent is for."""
    found = dict(zip(*(trees.aligned(primals, x) for x in (numbers, cotangents)), strict=True))
    return [found.get(n) if ad.is_undefined_primal(x) else None for n, x in enumerate(leaves)]


def _with_numbers(tree: Any, leaves: Sequence[Any]) -> tuple[Any, Any]:
    return tree.unflatten(leaves), tree.unflatten(range(len(leaves)))


def _outcome(results: Results, cotangents: Sequence[Any]) -> Outcome:
    d_out, d_stats = _nonzero(cotangents)
    # Of the stats, only the log of the sum has a tangent.
    return gradients.outcome_of(results, d_out, None if d_stats is None else d_stats[..., 1])


def _pull_back(spec: Spec, linear: Operands, operands: Operands, outcome: Outcome) -> Operands:
    moves = gradients.Moves.of(_asked(linear).sides)
    return gradients.pull_back(gradients.Direct(spec), operands, outcome, moves)


def _hessian_times(
    spec: Spec, linear: Operands, primals: tuple[Operands, Outcome], along: Operands, moved: Results
) -> Operands:
    """How the gradients change as the operands move `along`, under fixed cotangents."""
    tangents = along, Outcome(moved.out, moved.stats, None)
    return trees.push_forward(lambda x: _pull_back(spec, linear, *x), primals, tangents)


def _transpose_forward(cotangents: Any, *leaves: Any, tree: Any) -> list[Any]:
    """The output is linear in the value, as iterative solvers may use."""
    call, numbers = _with_numbers(tree, leaves)
    if jax.tree.leaves(_asked(call.operands._replace(value=None))):
        raise NotImplementedError("Attention is linear only in `value`. Use `jax.vjp` instead.")
    operands = call.operands._replace(value=ad.zeros_like_aval(call.operands.value.aval))
    results = primitives.forward_for_backward(replace(call, operands=operands))
    outcome = gradients.outcome_of(results, _nonzero(cotangents)[0], None)
    found = _pull_back(replace(call.spec, keeps_remainder=False), call.operands, operands, outcome)
    return _for_leaves(leaves, operands, numbers.operands, found)


def _transpose_tangent(cotangents: Any, *leaves: Any, tree: Any) -> list[Any]:
    call, numbers = _with_numbers(tree, leaves)
    outcome = _outcome(call.results, cotangents)
    found = _pull_back(call.spec, call.tangents[0], call.operands, outcome)
    return _for_leaves(leaves, call.operands, numbers.tangents[0], found)


def _transpose_second_tangent(cotangents: Any, *leaves: Any, tree: Any) -> list[Any]:
    """It is linear in either of its two sets of tangents."""
    call, numbers = _with_numbers(tree, leaves)
    (along, _), linear, moved = call.tangents, call.second_tangents, call.result_tangents
    places = numbers.second_tangents
    if jax.tree.leaves(_asked(along)):
        along, linear, places = linear, along, numbers.tangents[0]
        moved = _tangent(call, call.results, along)
    primals = call.operands, _outcome(call.results, cotangents)
    found = _hessian_times(call.spec, linear, primals, along, moved)
    return _for_leaves(leaves, call.operands, places, found)


def _transpose_backward_tangent(cotangents: Any, *leaves: Any, tree: Any) -> list[Any]:
    (call, numbers), given = _with_numbers(tree, leaves), _nonzero(cotangents)
    wanted = call.wanted
    if not jax.tree.leaves(given):
        return [None] * len(leaves)
    if call.spec.has_partial_rows or wanted.scale or wanted.slopes or wanted.arrays:
        found = _plain_transpose(call, given)
    else:
        found = _transpose_by_symmetry(call, given)
    return _for_leaves(leaves, call.primals, numbers.tangents, found)


def _transpose_by_symmetry(call: Call, given: list[Any]) -> tuple[Operands, Outcome]:
    """The gradients' cotangents serve as the operands' tangents."""
    assert call.outcome
    spec, operands, outcome = call.spec, call.operands, call.outcome
    dq, dk, dv, d_bias, *_ = primitives.result_tree(
        BACKWARD, Call(spec, *call.primals, call.wanted)
    ).unflatten(given)
    sides = jax.tree.map(lambda _: None, operands.sides)._replace(bias=d_bias)
    along = Operands(dq, dk, dv, sides)

    def widen(x: jax.Array, tangent: Any) -> jax.Array:
        """A shared operand has a gradient for each example."""
        return x if tangent is None or tangent.shape == x.shape else x + jnp.zeros_like(tangent)

    wide = jax.tree.map(widen, operands, along)
    moved = _tangent(
        Call(spec, wide), Results(outcome.out, outcome.stats, outcome.remainder), along
    )
    found = _hessian_times(spec, call.tangents[0], (wide, outcome), along, moved)
    found = jax.tree.map(
        lambda x, d_x: None if d_x is None else gradients.sum_like(d_x, x), operands, found
    )
    d_lse = None if outcome.d_lse is None else moved.stats[..., 1]
    return found, Outcome(None, None, moved.out, d_lse)


def _plain_transpose(call: Call, given: list[Any]) -> Any:
    moves, is_given = _asked(call.tangents), [x is not None for x in given]

    def backward(primals: Any) -> list[Any]:
        operands, outcome = primals
        found = PLAIN_JAX.run(BACKWARD, Call(call.spec, operands, outcome, call.wanted))
        return [*itertools.compress(jax.tree.leaves(found), is_given)]

    def pull_back(primals: Any, given: list[Any]) -> list[Any]:
        of_moving, moving = trees.of_moving(backward, primals, moves)
        return jax.vjp(of_moving, moving)[1](given)[0]

    reason = "it is a ring's, or goes back to the scale, ALiBi's slopes or a function's arrays"
    registry.log_plain_derivative("the gradient of a gradient", reason)
    found = meshes.automatically(pull_back, call.primals, jax.tree.leaves(given))
    _, moving = trees.of_moving(backward, call.primals, moves)
    return jax.tree.unflatten(
        jax.tree.structure(moves), meshes.reshard_like(found, [*map(jax.typeof, moving)])
    )


_JVPS = {
    FORWARD: _forward_jvp,
    BACKWARD: _backward_jvp,
    TANGENT: _tangent_jvp,
    FORWARD_WITH_TANGENT: _joint_jvp,
}
_TRANSPOSES = {
    FORWARD: _transpose_forward,
    TANGENT: _transpose_tangent,
    SECOND_TANGENT: _transpose_second_tangent,
    BACKWARD_TANGENT: _transpose_backward_tangent,
}
for _pass, _primitive in primitives.BY_PASS.items():
    ad.primitive_jvps[_primitive] = _JVPS.get(_pass) or partial(_plain_jvp, _pass)
    if _pass in _TRANSPOSES:
        ad.primitive_transposes[_primitive] = _TRANSPOSES[_pass]


def is_in_forward_mode(arrays: Any) -> bool:
    """Whether `jax.jvp` traces any of them, with no `jit` or loop between that and here."""

    def moves(x: Any) -> bool:
        if not isinstance(x, jax.core.Tracer):
            return False
        # These are where the tracers of vmap, shard_map and grad keep what they wrap.
        inner = (getattr(x, name, None) for name in ("val", "primal"))
        return isinstance(x, ad.JVPTracer) or any(map(moves, inner))

    return any(map(moves, jax.tree.leaves(arrays)))


def attend(spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    """`gradients.attend` without its custom_vjp, which forbids forward mode."""
    return gradients.with_log_sum_exp(gradients.Direct(spec).forward(operands, False))
