"""Custom calls to the C++ kernels. csrc/cpu/handlers.h describes their operands."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxflash._backends import custom_call, native
from jaxflash._backends.custom_call import BufferType
from jaxflash._backends.listed import gathered, lists, routes
from jaxflash._backends.partition import Partition, with_simple_sharing
from jaxflash._backends.protocol import Backend, Implementation, Run, dtypes, names, patterns
from jaxflash._backends.slicing import on_slices
from jaxflash._spec import remainders
from jaxflash._spec.call import Call
from jaxflash._spec.dtypes import accumulator_dtype, output_dtype
from jaxflash._spec.operands import Gradients, Outcome, Results
from jaxflash._spec.passes import BACKWARD, BACKWARD_TANGENT, FORWARD, TANGENT
from jaxflash._spec.spec import Spec

_VERSION = np.int64(1)  # of the calls' operands and attributes, which exported programs store

_EVERY_PASS = (
    dtypes("bfloat16", "float16", "float32", "float64")
    | patterns(*native.PATTERN_KINDS, "Not")
    | names("layout sequences is_banded is_ragged live_keys has_partial_rows fused_kv_heads")
    | names("soft_cap bias slopes sinks dropout_rate seeds")
    # These ask for nothing that the kernels do not do anyway.
    | names("reproducible highest_precision num_splits returns_residual live_queries")
    | names("spare_multiprocessors")
    | names("returns_max_logit")  # which only the forward has to act on
)
_FORWARD = (
    _EVERY_PASS
    | dtypes("float8_e4m3fn")
    | names("low_precision kv_lengths")
    | names("page_size page_table value_dim value_scale token_scales key:int8 keeps_remainder")
)
_BACKWARD = _EVERY_PASS | names(
    "d_lse remainder gradient:scale gradient:bias gradient:bias_axes gradient:slopes"
)
_MOVING = names("tangent:bias tangent:sinks")


def _pattern(spec: Spec) -> np.ndarray:
    """As sides.h describes it."""
    nodes: list[list[int]] = []
    for kind, sizes in spec.pattern:
        if kind == "Not":
            nodes[-1][0] = ~nodes[-1][0]
        else:
            nodes.append([native.PATTERN_KINDS.index(kind), *sizes, 0, 0][:3])
    return np.array(nodes, np.int32).ravel()


def _attributes(spec: Spec) -> dict[str, Any]:
    optional = {x: getattr(spec, x) for x in ("page_size", "value_dim", "fused_kv_heads")}
    return dict(
        version=_VERSION,
        heads_first=spec.layout.heads_first,
        sequences=np.int64(spec.sequences),
        pattern=_pattern(spec),
        **spec.numbers,
        **{name: np.int64(size) for name, size in optional.items() if size},
    )


def _divided_axes(types: list[BufferType]) -> np.ndarray:
    return np.array([-1 if axis is None else axis for x in types for axis in x.divided_axes], "i4")


def _buffer_name(path: Any) -> str:
    *outer, name = (key.name for key in path if hasattr(key, "name"))
    if outer in (["key"], ["value"]):  # a Quantized
        name = outer[0] + "_token_scales" * (name == "scale")
    return name + "_tangent" * path[0].idx


def _call(
    name: str, arguments: Any, types: Any, results: dict[str, BufferType], **attributes: Any
) -> dict[str, jax.Array]:
    """`arguments` and their `types` list the primals and perhaps the tangents, as pytrees whose
    fields give the buffers their names."""
    paths, leaves = zip(*jax.tree.leaves_with_path(types), strict=True)
    if len(types) > 1:
        attributes["tangent"] = True
    arrays = custom_call.call(
        name,
        jax.tree.leaves(arguments),
        [*leaves, *results.values()],
        argument_names=" ".join(map(_buffer_name, paths)),
        argument_axes=_divided_axes([*leaves]),
        result_names=" ".join(results),
        result_axes=_divided_axes([*results.values()]),
        **attributes,
    )
    return dict(zip(results, arrays, strict=True))


def _rounds_output(dtype: np.dtype) -> bool:
    return dtype != accumulator_dtype(dtype)


def _arguments(call: Call, partition: Partition) -> tuple[list[Any], list[Any]]:
    """Gives their types too."""
    call = with_simple_sharing(call)
    operands, outcome = call.primals
    # The kernels tell from a row's statistics that it sees nothing.
    operands = operands._replace(sides=operands.sides._replace(live_queries=None, kv_lengths=None))
    if call.results:
        outcome = Outcome(call.results.out, call.results.stats, None, None, call.results.remainder)
    if outcome and not _rounds_output(operands.query.dtype):
        outcome = outcome._replace(remainder=None)
    arguments = [(operands, outcome)]
    if call.tangents:
        moved, moved_outcome = call.tangents
        arguments.append((moved, moved_outcome and moved_outcome._replace(out=None)))
    return arguments, [custom_call.argument_types(*x, call.spec, partition) for x in arguments]


def _forward(call: Call, devices: int) -> Results:
    """Or its tangent."""
    spec, partition = call.spec, Partition.of(call, devices)
    query, sizes = call.types[0], call.sizes
    arguments, types = _arguments(call, partition)
    results = dict(
        out=replace(
            types[0][0].query,
            shape=(*query.shape[:-1], sizes.value_dim),
            dtype=output_dtype(query.dtype),
        ),
        stats=BufferType(sizes.stats_shape, accumulator_dtype(query.dtype), -3, partition.groups),
    )
    if spec.keeps_remainder and _rounds_output(query.dtype):
        results["remainder"] = replace(results["out"], dtype=remainders.DTYPE)
    if spec.returns_max_logit and not call.tangents:
        results["peaks"] = replace(results["stats"], shape=sizes.stats_shape[:-1], head_axis=-2)
    found = _call("jaxflash_cpu_forward", arguments, types, results, **_attributes(spec))
    return Results(found["out"], found["stats"], found.get("remainder"), found.get("peaks"))


def _backward(call: Call, devices: int) -> Gradients:
    """Or its tangent."""
    spec, wanted, partition = call.spec, call.wanted, Partition.of(call, devices)
    arguments, types = _arguments(call, partition)
    query, key, value, sides = types[0][0]
    batch_shape, wide = query.shape[:-3], accumulator_dtype(query.dtype)
    results = dict(dq=replace(query, dtype=wide) if wanted.scale else query)
    if not spec.fused_kv_heads:
        results["dk"] = replace(key, shape=batch_shape + key.shape[-3:])
        results["dv"] = replace(value, shape=batch_shape + value.shape[-3:])
    if wanted.bias:
        results["d_bias"] = replace(sides.bias, shape=wanted.bias_shape(batch_shape, sides.bias))
    for name, is_needed in dict(d_slopes=wanted.slopes, scratch=call.tangents).items():
        if is_needed:
            results[name] = BufferType(call.sizes.stats_shape[:-1], wide, -2, partition.groups)
    attributes = _attributes(spec) | {"raw_dq": wanted.scale}
    found = _call("jaxflash_cpu_backward", arguments, types, results, **attributes)
    d_slopes = found["d_slopes"].sum(-1) if wanted.slopes else None
    return Gradients(found["dq"], found.get("dk"), found.get("dv"), found.get("d_bias"), d_slopes)


def _gathering(dense: Run, call: Call, devices: int) -> routes.Gathering:
    group, unique = call.sizes.heads // call.sizes.kv_heads, lists.unique_by_sorting
    if call.outcome:
        return routes.Gathering(partial(gathered.backward, dense, unique), group + 64)
    return routes.Gathering(routes.in_place_or_by_copies(dense, unique, call, devices), group + 32)


_LISTS = routes.Planner(_gathering, least_rows=16)

BACKEND = Backend(
    "the CPU kernels",
    {
        FORWARD: routes.added_to(Implementation(_FORWARD, _forward), _LISTS),
        BACKWARD: routes.added_to(Implementation(_BACKWARD, _backward), _LISTS),
        TANGENT: Implementation(_EVERY_PASS | _MOVING, partial(on_slices, _forward)),
        BACKWARD_TANGENT: Implementation(
            (_BACKWARD | _MOVING) - names("has_partial_rows gradient:slopes"),
            partial(on_slices, _backward),
        ),
    },
    has_infinite_stats=True,
)
