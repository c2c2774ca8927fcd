"""Writes the stack program that csrc/cuda/launch.cc runs.

Sizes and addresses are expressions over the call's buffers, evaluated at each launch.
"""

import enum
import functools
import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxflash._backends.cuda.jit import build, structs
from jaxflash._backends.cuda.jit.source import Instance
from jaxflash._backends.custom_call import BufferType

VERSION = 1


class Op(enum.IntEnum):
    CONSTANT = 0
    DIMENSION = 1
    ADDRESS = 2
    MULTIPROCESSORS = 3
    ADD = 4
    MULTIPLY = 5
    DIVIDE = 6
    MINIMUM = 7
    LESS = 8
    SET_PARAM = 9
    SET_TENSOR_MAP = 10
    FILL = 11
    LAUNCH = 12
    LAUNCH_EARLY = 13


@dataclass(frozen=True)
class Expression:
    words: tuple[int, ...]

    def __mul__(self, other: "Value") -> "Expression":
        return apply(Op.MULTIPLY, self, other)

    def __floordiv__(self, other: "Value") -> "Expression":
        return apply(Op.DIVIDE, self, other)


Value: TypeAlias = Expression | int


def apply(op: Op, *operands: Value) -> Expression:
    pushes = (x.words if isinstance(x, Expression) else (Op.CONSTANT, x) for x in operands)
    return Expression((*(word for push in pushes for word in push), op))


def product(factors: Iterable[Value]) -> Expression:
    first, *rest = list(factors) or [1]
    start = first if isinstance(first, Expression) else Expression((Op.CONSTANT, first))
    return functools.reduce(operator.mul, rest, start)


def runs_of(length: int, items: Value) -> Expression:
    """The last may be short."""
    return apply(Op.ADD, items, length - 1) // length


def multiprocessors(spare: int = 0) -> Expression:
    """At least one, since the device may be a smaller card than the plan's, or a part of one."""
    count = apply(Op.MULTIPROCESSORS)
    if not spare:
        return count
    return apply(Op.ADD, count, apply(Op.MINIMUM, spare, apply(Op.ADD, count, -1)) * -1)


def persistent_grid(items: Value, spare: int, resident: int = 1) -> Expression:
    return apply(Op.MINIMUM, items, multiprocessors(spare) * resident)


@dataclass(frozen=True)
class Buffer(BufferType):
    """One of the call's arguments or, numbered after them, one of its results."""

    number: int

    @property
    def whole(self) -> "Buffer":
        """The buffer whose strides it has."""
        return self

    @property
    def address(self) -> Expression:
        return apply(Op.ADDRESS, self.number)

    def size(self, *axes: int) -> Expression:
        """The product of these axes, on one device."""
        axes = tuple(axis % len(self.shape) for axis in axes)
        groups = [group for group, axis in enumerate(self.divided_axes) if axis in axes]
        return self._extent([*groups, *(len(self.groups) + axis for axis in axes)])

    @property
    def bytes(self) -> Expression:
        """Of all its copies."""
        return self._extent(range(len(self.grouped_shape))) * self.dtype.itemsize

    def _extent(self, grouped_axes: Iterable[int]) -> Expression:
        return product(apply(Op.DIMENSION, self.number, axis) for axis in grouped_axes)

    def split_heads(self, counts: Sequence[int]) -> list["Heads"]:
        """Each device must have all of its heads."""
        assert self.head_axis
        before, after = self.shape[: self.head_axis], self.shape[self.head_axis + 1 :]
        firsts = itertools.accumulate(counts[:-1], initial=0)
        views = (Heads(**vars(self), parent=self, first=first) for first in firsts)
        return [replace(x, shape=(*before, n, *after)) for x, n in zip(views, counts, strict=True)]


def address_or_null(buffer: Buffer | None) -> Value:
    return buffer.address if buffer else 0


@dataclass(frozen=True)
class Heads(Buffer):
    """A view of some of a buffer's heads."""

    parent: Buffer
    first: int

    @property
    def whole(self) -> Buffer:
        return self.parent

    @property
    def address(self) -> Expression:
        assert self.head_axis
        head_bytes = self.parent.size(*range(self.head_axis + 1, 0)) * self.dtype.itemsize
        return apply(Op.ADD, self.parent.address, head_bytes * self.first)

    def size(self, *axes: int) -> Expression:
        assert self.head_axis
        own = self.head_axis % len(self.shape)
        return product(
            self.shape[own] if axis % len(self.shape) == own else self.parent.size(axis)
            for axis in axes
        )


@dataclass(frozen=True)
class Int32:
    """Other numbers and addresses take 64 bits."""

    value: Value


def float32(value: float) -> Int32:
    return Int32(int(np.float32(value).view(np.int32)))


@dataclass(frozen=True)
class Unset:
    """A field that this kernel never reads."""

    size: int
    alignment: int = 8


@dataclass(frozen=True)
class TensorMap:
    """16-bit elements with the 128-byte swizzle. Axes are listed from the outermost."""

    address: Value
    extents: Sequence[Value]
    byte_strides: Sequence[Value]
    box: Sequence[int]


# cuda.h's CU_TENSOR_MAP_DATA_TYPE_UINT16, SWIZZLE_128B and L2_PROMOTION_L2_128B.
_TENSOR_MAP_FORMAT = (1, 3, 2)

Params: TypeAlias = Mapping[str, "Value | Int32 | Unset | TensorMap | Params"]


def _flatten(params: Params, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        if isinstance(value, Mapping):
            # Every nested struct holds a pointer, so it starts and ends on 8 bytes.
            yield "", Unset(0)
            yield from _flatten(value, f"{prefix}{name}.")
            yield "", Unset(0)
        else:
            yield prefix + name, value


def _set_param(value: Any, end: int) -> tuple[int, int, Expression]:
    """Places a field after `end` as C++ does. Gives its offset, its size and what writes it."""
    if isinstance(value, TensorMap):
        offset = end + -end % 64
        axes = zip(value.extents, value.byte_strides, value.box, strict=True)
        operands = [x for axis in axes for x in axis]
        operands += [len(value.box), value.address, *_TENSOR_MAP_FORMAT, offset]
        return offset, structs.size("TensorMap"), apply(Op.SET_TENSOR_MAP, *operands)
    size, value = (4, value.value) if isinstance(value, Int32) else (8, value)
    offset = end + -end % size
    return offset, size, apply(Op.SET_PARAM, value, size, offset)


class LaunchList:
    """One custom call. `arguments` has the structure of `types`, a pytree."""

    def __init__(self, types: Any, starts_early: bool) -> None:
        self.starts_early = starts_early
        self.buffers: list[Buffer] = []
        self.statements: list[Expression] = []
        self.kernels: list[tuple[Instance, dict[str, int]]] = []
        self._branch: Params | None = None
        self._kernels_before_branches = 0
        self.arguments = jax.tree.map(self._add, types)

    def _add(self, type_: BufferType) -> Buffer:
        self.buffers.append(Buffer(**vars(type_), number=len(self.buffers)))
        return self.buffers[-1]

    def result(self, shape: tuple[int, ...], dtype: Any, head_axis: int | None) -> Buffer:
        return self._add(BufferType(shape, np.dtype(dtype), head_axis, self.buffers[0].groups))

    def zero(self, buffer: Buffer, condition: Value = 1) -> None:
        """Before any kernel runs, so all of a view's buffer may as well be zeroed."""
        statement = apply(Op.FILL, buffer.whole.address, 0, buffer.whole.bytes * condition)
        if statement not in self.statements:
            self.statements.insert(0, statement)

    def begin_branch(self, objections: Value, count: Value) -> None:
        """The first, and then the second, which ends the list; see branch.cuh."""
        is_second = self._branch is not None
        self._branch = dict(
            objections=objections, count=Int32(count), is_second=Int32(int(is_second))
        )
        if not is_second:
            self._kernels_before_branches = len(self.kernels)

    def launch(self, kernel: Instance, blocks: Value, params: Params) -> None:
        if self._branch:
            follows_choice = len(self.kernels) == self._kernels_before_branches
            kernel = replace(kernel, is_in_branch=True, follows_choice=follows_choice)
            params = {**params, "padding": Unset(0, 64), "branch": self._branch}
        offsets, end = {}, 0
        for name, value in _flatten(params):
            if isinstance(value, Unset):
                end += -end % value.alignment + value.size
                continue
            offsets[name], size, statement = _set_param(value, end)
            self.statements.append(statement)
            end = offsets[name] + size
        self.kernels.append((kernel, offsets))
        self._start(len(self.kernels) - 1, blocks)

    def launch_alike(self, kernel: Instance, blocks: Value, changes: Params) -> None:
        """With the last launch's parameters, but for these. A kernel that recurs is stored once."""
        entry = kernel, self.kernels[-1][1]
        self.statements += [_set_param(x, entry[1][name])[2] for name, x in changes.items()]
        if entry not in self.kernels:
            self.kernels.append(entry)
        self._start(self.kernels.index(entry), blocks)

    def _start(self, number: int, blocks: Value) -> None:
        op = Op.LAUNCH_EARLY if self.starts_early else Op.LAUNCH
        self.statements.append(apply(op, number, blocks, self.kernels[number][0].threads))

    def _in_order(self) -> Iterator[Expression]:
        """In a CUDA graph, a kernel can start early only after another kernel."""
        follows_fill = False
        for statement in self.statements:
            *operands, op = statement.words
            is_held_back = follows_fill and op == Op.LAUNCH_EARLY
            yield Expression((*operands, Op.LAUNCH)) if is_held_back else statement
            follows_fill = op == Op.FILL or (follows_fill and not is_held_back)

    def attributes(self, architecture: str) -> dict[str, Any]:
        """Compiles the kernels, and returns the custom call's attributes."""
        records = []
        *others, (last, last_offsets) = self.kernels
        for kernel, offsets in [*others, (replace(last, ends_call=True), last_offsets)]:
            cubin = build.cubin(kernel, offsets, architecture)
            digest = hashlib.sha256(b"%d " % kernel.shared_bytes + cubin).hexdigest()
            lines = (digest, kernel.name, architecture, kernel.shared_bytes, len(cubin))
            records.append("".join(f"{line}\n" for line in lines).encode() + cubin)
        words = [word for statement in self._in_order() for word in statement.words]
        return dict(
            version=np.int64(VERSION), kernels=b"".join(records), program=np.array(words, np.int64)
        )
