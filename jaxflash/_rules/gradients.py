"""Reverse mode: one custom_vjp, over any route to the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxflash._rules import as_one, meshes, primitives
from jaxflash._spec import fused, remainders, row_stats
from jaxflash._spec.call import Call
from jaxflash._spec.layout import Layout
from jaxflash._spec.operands import Gradients, Operands, Outcome, Results, Sides, Wanted
from jaxflash._spec.passes import BACKWARD, FORWARD
from jaxflash._spec.spec import Spec


class Route(Protocol):
    """How the two passes are run. It is a pytree, whose arrays get no gradients.

    A route may take query, key and value as lists of pieces. Its results, outcomes and their
    gradients are then lists too.
    """

    defers_scale: ClassVar[bool]  # its dq is always as `Wanted.scale` describes

    @property
    def spec(self) -> Spec: ...

    def forward(self, operands: Operands, is_for_backward: bool) -> Any:
        """`Results` for each piece of the query."""

    def backward(self, operands: Operands, outcomes: Any, wanted: Wanted) -> Gradients:
        """Those of the sides may be summed over the batch already."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Direct:
    """The route of one primitive for each pass."""

    spec: Spec = field(metadata={"static": True})
    defers_scale: ClassVar[bool] = False

    def forward(self, operands: Operands, is_for_backward: bool) -> Results:
        # With `low_precision`, the stats show which rows must not get the values' mean back.
        reads_stats = self.spec.returns_residual or self.spec.low_precision
        call = Call(self.spec, operands, reads_stats=reads_stats)
        if is_for_backward:
            return primitives.forward_for_backward(call)
        return primitives.run(FORWARD, call)

    def backward(self, operands: Operands, outcomes: Outcome, wanted: Wanted) -> Gradients:
        return primitives.run(BACKWARD, Call(self.spec, operands, outcomes, wanted))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Moves:
    from_kernels: Wanted
    sinks: bool

    @classmethod
    def of(cls, perturbed: Sides) -> "Moves":
        """`perturbed` is true for each side that needs a gradient."""
        arrays = tuple(number for number, x in enumerate(perturbed.arrays) if x)
        wanted = Wanted(
            bool(perturbed.scale), bool(perturbed.bias), bool(perturbed.slopes), arrays=arrays
        )
        return cls(wanted, bool(perturbed.sinks))


def name_results(results: Results) -> Results:
    """The names are public: a `jax.checkpoint` policy that saves both spares a second forward."""
    out, *others = results
    others = jax.tree.map(lambda x: checkpoint_name(x, "jaxflash_stats"), others)
    return Results(checkpoint_name(out, "jaxflash_output"), *others)


@jax.custom_vjp
def attend(route: Route, operands: Operands) -> Any:
    """For each piece of the query: the output, and the log-sum-exp as (batch, heads, length).

    The rows' peaks follow, if the route's results have them. Their cotangent is dropped.
    """
    return _each(with_log_sum_exp, route.forward(operands, is_for_backward=False))


def _each(function: Callable[..., Any], pieces: Any, *others: Any) -> Any:
    """Maps over the pieces of a list. Anything else is one piece."""
    return jax.tree.map(function, pieces, *others, is_leaf=lambda x: not isinstance(x, list))


def _total(function: Callable[..., jax.Array], *pieces: Any) -> jax.Array:
    return reduce(jnp.add, jax.tree.leaves(_each(function, *pieces)))


def with_log_sum_exp(results: Results) -> tuple[jax.Array, ...]:
    return results.out, row_stats.log_sum_exp(results.stats), *jax.tree.leaves(results.peaks)


def _forward(*primals: Any) -> tuple[Any, Any]:
    route, operands = jax.tree.map(lambda primal: primal.value, primals)
    moves = Moves.of(jax.tree.map(lambda primal: primal.perturbed, primals[1].sides))
    results = _each(name_results, route.forward(operands, is_for_backward=True))
    saved = _each(lambda x: x._replace(peaks=None), results)
    return _each(with_log_sum_exp, results), (route, operands, saved, moves)


def _backward(saved: Any, cotangents: Any) -> tuple[None, Operands]:
    route, operands, results, moves = saved
    outcomes = _each(lambda x, d_x: outcome_of(x, *d_x[:2]), results, cotangents)
    return None, pull_back(route, operands, outcomes, moves)


def outcome_of(results: Results, *cotangents: Any) -> Outcome:
    """The cotangents are of the output and of the log-sum-exp. Each may be None, or a zero."""
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    out, stats, remainder, _ = results
    return Outcome(out, stats, jnp.zeros_like(out) if d_out is None else d_out, d_lse, remainder)


@as_one.jit()
def pull_back(route: Route, operands: Operands, outcomes: Any, moves: Moves) -> Operands:
    """The operands' gradients, or None, for any batch axes. Second derivatives run through it."""
    query, key, value, sides = operands
    spec, wanted = route.spec, moves.from_kernels
    if spec.fused_kv_heads and wanted.scale:  # then dq is wider than dk and dv
        arrays, spec = fused.split(query, spec)
        apart = Operands._make([*arrays, sides])
        return fused.joined(pull_back(Direct(spec), apart, outcomes, moves), spec)
    if wanted.bias:
        own_axes = [axis for axis, size in enumerate(sides.bias.shape[:-4]) if size != 1]
        if any(query.shape[x] != 1 for x in {*range(max(own_axes, default=0))} - {*own_axes}):
            # The kernels sum a bias's gradient over the last batch axes only.
            first = range(len(own_axes))
            moved = _move_axes((operands, outcomes), own_axes, first)
            return _move_axes(pull_back(route, *moved, moves), first, own_axes)
        wanted = wanted._replace(bias_axes=max(own_axes, default=-1) + 1)
    # JAX may report a tangent for integers, or for the arrays of a mask.
    floats = spec.score_function.float_arrays if spec.score_function else frozenset()
    wanted = wanted._replace(arrays=tuple(x for x in wanted.arrays if x in floats))
    wanted = wanted._replace(scale=wanted.scale or route.defers_scale)
    dq, dk, dv, d_bias, d_slopes, found = route.backward(operands, outcomes, wanted)
    d_sides = jax.tree.map(lambda _: None, sides)
    if wanted.bias:
        d_sides = d_sides._replace(bias=sum_like(d_bias, sides.bias))
    if moves.from_kernels.scale:
        d_sides = d_sides._replace(scale=_total(partial(_scale_gradient, sides.scale), query, dq))
    if wanted.scale:
        dq = _each(lambda x, d_x: (d_x * sides.scale[..., 0]).astype(x.dtype), query, dq)
    if wanted.slopes:
        d_sides = d_sides._replace(
            slopes=sum_like(d_slopes[..., None, :, None, None], sides.slopes)
        )
    if moves.sinks:
        d_sinks = _total(partial(_sink_gradient, sides.sinks, spec.layout), outcomes)
        d_sides = d_sides._replace(sinks=d_sinks)
    d_arrays = list(d_sides.arrays)
    for number, terms in zip(wanted.arrays, found, strict=True):
        array = sides.arrays[number]
        d_arrays[number] = sum_like(terms[..., None, :, None, :], array).astype(array.dtype)
    d_sides = d_sides._replace(arrays=tuple(d_arrays))
    dk, dv = jax.tree.map(sum_like, (dk, dv), (key, value))
    return Operands(dq, dk, dv, d_sides)


def _move_axes(arrays: Any, source: Sequence[int], destination: Sequence[int]) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), arrays)


def sum_like(terms: jax.Array, operand: jax.Array) -> jax.Array:
    shared = [axis for axis, size in enumerate(operand.shape) if size != terms.shape[axis]]
    total = terms.sum(shared, keepdims=True) if shared else terms
    return meshes.reshard_like([total], [jax.typeof(operand)])[0]


def _scale_gradient(scale: jax.Array, query: jax.Array, unscaled_dq: jax.Array) -> jax.Array:
    # A query past its length has gradient 0, and may hold NaN.
    terms = unscaled_dq * jnp.where(jnp.isfinite(query), query, 0).astype(unscaled_dq.dtype)
    return sum_like(terms[..., None], scale)


def _sink_gradient(sinks: jax.Array, layout: Layout, outcome: Outcome) -> jax.Array:
    """A sink is a key whose value is 0, so its score's gradient is -probability * delta."""
    out, stats, d_out, d_lse, remainder = outcome
    out, d_out = remainders.refine(out, remainder), d_out.astype(stats.dtype)
    # Padding has a sink too, and its d_out may be NaN.
    delta = jnp.sum(out * jnp.where((out == 0) & ~jnp.isfinite(d_out), 0, d_out), -1)
    delta = delta if layout.heads_first else delta.swapaxes(-2, -1)
    if d_lse is not None:
        delta -= d_lse
    row_max, log_sum = stats[..., 0], stats[..., 1]
    # Each factor is masked, or an empty row's NaN would reach the derivatives of the other.
    is_empty = row_stats.is_empty(stats)
    probs = jnp.exp(jnp.where(is_empty, -jnp.inf, sinks[..., 0, :, :, 0] - row_max - log_sum))
    terms = -probs * jnp.where(is_empty, 0, delta)
    return sum_like(terms[..., None, :, :, None], sinks)


attend.defvjp(_forward, _backward, symbolic_zeros=True)
