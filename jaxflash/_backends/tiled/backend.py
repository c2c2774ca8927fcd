"""Plain JAX as a back end. It runs on any device, and JAX can differentiate it."""

from dataclasses import replace
from functools import partial
from typing import Any

from jaxflash._backends.listed import gathered, lists, routes
from jaxflash._backends.protocol import Backend, Implementation, Run, dtypes, names
from jaxflash._backends.slicing import on_slices
from jaxflash._backends.tiled import passes, pattern, tile
from jaxflash._spec import remainders, trees
from jaxflash._spec.call import Call
from jaxflash._spec.dtypes import output_dtype
from jaxflash._spec.operands import Gradients, Results, Sides
from jaxflash._spec.passes import BACKWARD, BACKWARD_TANGENT, FORWARD, SECOND_TANGENT, TANGENT, Pass

_EVERY_PASS = (
    dtypes("bfloat16", "float16", "float32", "float64")
    | tile.SUPPORTS
    | pattern.supports()
    | routes.NEEDS
    | names("layout sequences sinks has_partial_rows highest_precision fused_kv_heads")
    # These ask for nothing that it does not do anyway.
    | names("reproducible num_splits returns_residual live_queries live_keys")
    | names("spare_multiprocessors")
    | names("returns_max_logit")  # which only the forward has to act on
)
_FORWARD = (
    _EVERY_PASS
    | dtypes("float8_e4m3fn")
    | names("low_precision kv_lengths")
    | names("page_size page_table value_scale token_scales key:int8 keeps_remainder")
)
_BACKWARD = (
    _EVERY_PASS
    | names("d_lse remainder")
    | names("gradient:scale gradient:bias gradient:bias_axes gradient:slopes gradient:arrays")
)
_MOVING = frozenset(f"tangent:{name}" for name in Sides._fields)


def _dense_forward(call: Call, devices: int) -> Results:
    fine, stats, peaks = passes.forward(call.operands, call.spec)
    remainder = remainders.of(fine) if call.spec.keeps_remainder else None
    out = fine.astype(output_dtype(call.operands.query.dtype))
    return Results(out, stats, remainder, peaks if call.spec.returns_max_logit else None)


def _dense_backward(call: Call, devices: int) -> Gradients:
    assert call.outcome
    return passes.backward(call.operands, call.outcome, call.spec, call.wanted)


def _gathering(dense: Run, call: Call, devices: int) -> routes.Gathering:
    route = gathered.backward if call.outcome else gathered.forward
    cost = call.sizes.heads // call.sizes.kv_heads + 64
    return routes.Gathering(partial(route, dense, lists.unique_by_sorting), cost)


_forward, _backward = (
    partial(routes.run_pass, x, routes.Planner(_gathering, least_rows=16))
    for x in (_dense_forward, _dense_backward)
)


def _tangent(run: Run, call: Call, devices: int) -> Any:
    call = replace(call, spec=replace(call.spec, returns_max_logit=False))

    def at(primals: Any) -> Any:
        return on_slices(
            run, replace(call, operands=primals[0], outcome=primals[1], tangents=None), devices
        )

    return trees.push_forward(at, call.primals, call.tangents)


def _second_tangent(call: Call, devices: int) -> Any:
    def at(operands: Any) -> Any:
        return _tangent(_forward, replace(call, operands=operands, second_tangents=None), devices)

    return trees.push_forward(at, call.operands, call.second_tangents)


_PASSES: dict[Pass, tuple[frozenset[str], Run]] = {
    FORWARD: (_FORWARD, partial(on_slices, _forward)),
    BACKWARD: (_BACKWARD, partial(on_slices, _backward)),
    TANGENT: (_EVERY_PASS | _MOVING, partial(_tangent, _forward)),
    SECOND_TANGENT: (_EVERY_PASS | _MOVING, _second_tangent),
    BACKWARD_TANGENT: (_BACKWARD | _MOVING, partial(_tangent, _backward)),
}
BACKEND = Backend(
    "the loops in plain JAX",
    {pass_: Implementation(*own, routes.suits) for pass_, own in _PASSES.items()},
    has_infinite_stats=True,
)
