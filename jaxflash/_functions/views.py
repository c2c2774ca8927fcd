"""Arrays within a function, which are never built: each only says how to find one element.

So `table[head][index]` becomes one read, and `abs(places[q] - places[k]).max()` a few. Each rule
takes a primitive's inputs, the shape of its result and its parameters.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxflash._functions.builder import Builder

Shape = tuple[int, ...]
Index = tuple[int, ...]  # for each axis, an int32 value of the builder that is within its bounds
Element = Callable[[Index], int]

MOST_TERMS = 32  # of a reduction, which is unrolled


class View(NamedTuple):
    shape: Shape
    at: Element


def offset(build: Builder, index: Index, shape: Shape) -> int:
    total = build.constant(0)
    for axis, place in enumerate(index):
        if shape[axis] > 1:
            step = build.with_number("mul", place, math.prod(shape[axis + 1 :]))
            total = build.apply("add", total, step)
    return total


def broadcast_at(build: Builder, x: View, index: Index) -> int:
    """`x` is a scalar, or has the index's rank."""
    pairs = zip(index, x.shape, strict=False)
    return x.at(tuple(build.constant(0) if size == 1 else place for place, size in pairs))


def _broadcast_in_dim(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    axes = params["broadcast_dimensions"]
    return lambda index: broadcast_at(build, inputs[0], tuple(index[axis] for axis in axes))


def _reshape(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    x = inputs[0]
    if order := params.get("dimensions") if "new_sizes" in params else None:
        moved = tuple(x.shape[axis] for axis in order)
        x = View(moved, _transpose(build, [x], moved, {"permutation": order}))
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]

    def at(index: Index) -> int:
        places = [place for place, size in zip(index, shape, strict=True) if size != 1]
        if [size for size in shape if size != 1] != [x.shape[axis] for axis in long_axes]:
            flat = offset(build, index, shape)
            rows = (build.with_number("div", flat, math.prod(x.shape[i + 1 :])) for i in long_axes)
            pairs = zip(rows, long_axes, strict=True)
            places = [build.with_number("rem", row, x.shape[axis]) for row, axis in pairs]
        own = dict(zip(long_axes, places, strict=True))
        return x.at(tuple(own.get(axis, build.constant(0)) for axis in range(len(x.shape))))

    return at


def _transpose(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    sources = np.argsort(params["permutation"])
    return lambda index: inputs[0].at(tuple(index[axis] for axis in sources))


def _strided(build: Builder, x: View, starts: Sequence[int], strides: Sequence[int]) -> Element:
    def at(index: Index) -> int:
        steps = (build.with_number("mul", *pair) for pair in zip(index, strides, strict=True))
        return x.at(tuple(build.apply("add", *pair) for pair in zip(starts, steps, strict=True)))

    return at


def _slice(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    starts = [build.constant(start) for start in params["start_indices"]]
    return _strided(build, inputs[0], starts, params["strides"] or [1] * len(shape))


def _rev(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    flips = [axis in params["dimensions"] for axis in range(len(shape))]
    starts = [build.constant(flip * (size - 1)) for flip, size in zip(flips, shape, strict=True)]
    return _strided(build, inputs[0], starts, [-1 if flip else 1 for flip in flips])


def _dynamic_slice(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    x, *starts = inputs
    clipped = [build.clip(start.at(()), x.shape[i] - shape[i]) for i, start in enumerate(starts)]
    return _strided(build, x, clipped, [1] * len(shape))


def _gather(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    (x, indices), axes, sizes = inputs, params["dimension_numbers"], params["slice_sizes"]
    dropped = *axes.collapsed_slice_dims, *axes.operand_batching_dims
    sliced = [axis for axis in range(len(x.shape)) if axis not in dropped]

    def at(index: Index) -> int:
        outer = [place for axis, place in enumerate(index) if axis not in axes.offset_dims]
        places = [build.constant(0)] * len(x.shape)
        for axis, source in zip(sliced, axes.offset_dims, strict=True):
            places[axis] = index[source]
        pairs = zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True)
        for axis, source in pairs:
            places[axis] = outer[source]
        checks = []
        for number, axis in enumerate(axes.start_index_map):
            start = indices.at((*outer, build.constant(number)))
            clipped = build.clip(start, x.shape[axis] - sizes[axis])
            checks.append(build.apply("eq", start, build.convert(clipped, build.dtype(start))))
            places[axis] = build.apply("add", clipped, places[axis])
        value = x.at(tuple(places))
        outside = value
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            outside = build.constant(params["fill_value"], build.dtype(value))
        elif params["mode"] != lax.GatherScatterMode.CLIP and build.nodes[value].is_float:
            outside = build.apply("stop_gradient", value)  # JAX's transpose drops such an index
        for is_inside in checks:
            value = build.apply("select", is_inside, value, outside)
        return value

    return at


def _concatenate(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    axis = params["dimension"]

    def at(index: Index) -> int:
        value, start = None, 0
        for x in (x for x in inputs if x.shape[axis]):
            place = build.clip(build.with_number("sub", index[axis], start), x.shape[axis] - 1)
            own = x.at((*index[:axis], place, *index[axis + 1 :]))
            is_reached = build.with_number("ge", index[axis], start)
            value = own if value is None else build.apply("select", is_reached, own, value)
            start += x.shape[axis]
        assert value is not None
        return value

    return at


def _stack(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    axis = params["axis"]
    part = *shape[:axis], 1, *shape[axis + 1 :]
    parts = [View(part, _reshape(build, [x], part, {})) for x in inputs]
    return _concatenate(build, parts, shape, {"dimension": axis})


def parts(build: Builder, x: View, axis: int, shapes: Sequence[Shape]) -> list[Element]:
    """The results of `split`, or of `unstack`, whose shapes lack the axis."""
    found, start = [], 0
    for shape in shapes:
        size = shape[axis] if len(shape) == len(x.shape) else 1
        starts = [build.constant(start * (i == axis)) for i in range(len(x.shape))]
        own = *x.shape[:axis], size, *x.shape[axis + 1 :]
        found.append(
            _reshape(build, [View(own, _strided(build, x, starts, [1] * len(own)))], shape, {})
        )
        start += size
    return found


def _terms(build: Builder, x: View, axes: Sequence[int], index: Index) -> list[int]:
    kept = iter(index)
    choices = (
        map(build.constant, range(size)) if axis in axes else [next(kept)]
        for axis, size in enumerate(x.shape)
    )
    return [x.at(places) for places in itertools.product(*choices)]


def _reduce(op: str, build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    combine = functools.partial(build.apply, op)
    return lambda index: functools.reduce(combine, _terms(build, inputs[0], params["axes"], index))


def _argmax(build: Builder, inputs: list[View], shape: Shape, params: Any) -> Element:
    """`jnp.select` finds its first true condition with this."""
    dtype = np.dtype(params["index_dtype"]).name

    def at(index: Index) -> int:
        best, *others = _terms(build, inputs[0], params["axes"], index)
        place = build.constant(0, dtype)
        for number, x in enumerate(others, 1):
            is_first_nan = build.apply("gt", build.apply("ne", x, x), build.apply("ne", best, best))
            wins = build.apply("bit_or", build.apply("gt", x, best), is_first_nan)
            place = build.apply("select", wins, build.constant(number, dtype), place)
            best = build.apply("select", wins, x, best)
        return place

    return at


Rule = Callable[[Builder, list[View], Shape, Any], Element]

REDUCTIONS: dict[str, Rule] = {
    "argmax": _argmax,
    "reduce_sum": functools.partial(_reduce, "add"),
    "reduce_prod": functools.partial(_reduce, "mul"),
    "reduce_min": functools.partial(_reduce, "min"),
    "reduce_max": functools.partial(_reduce, "max"),
    "reduce_and": functools.partial(_reduce, "bit_and"),
    "reduce_or": functools.partial(_reduce, "bit_or"),
}

MOVES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "rev": _rev,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "concatenate": _concatenate,
    "stack": _stack,
}
