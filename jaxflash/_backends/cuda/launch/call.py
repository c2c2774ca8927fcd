"""One call's buffers as the kernels' parameters. Field names follow params.h.

Batch and head counts come from the buffers at run time, as a sharded call has smaller ones.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.launch import launch_list
from jaxflash._backends.cuda.launch.launch_list import (
    Buffer,
    Expression,
    Int32,
    LaunchList,
    Params,
    TensorMap,
    Unset,
    Value,
    float32,
    product,
)
from jaxflash._backends.cuda.plan.plans import Tiling
from jaxflash._backends.cuda.plan.request import Request
from jaxflash._backends.cuda.plan.scoring import Bias, Features
from jaxflash._functions.program import MAX_ARRAYS
from jaxflash._masks.nodes import MAX_PATTERNS
from jaxflash._spec.dtypes import output_dtype
from jaxflash._spec.layout import Sizes
from jaxflash._spec.operands import Operands, Outcome, Wanted
from jaxflash._spec.spec import Spec

Made = TypeVar("Made")

UNSET_SIDE, UNSET_TENSOR = Unset(structs.size("Side")), Unset(structs.size("Tensor"))
_UNSET_MAP = Unset(structs.size("TensorMap"), 64)

# For a side that kernels test at run time. A kernel's source names each field that is set, so with
# fewer fields the same kernel would be compiled twice.
_SHARING = "sharing.outer_examples", "sharing.inner_entries", "sharing.inner_examples"
_NULL_SIDE: Params = dict(data=0, **dict.fromkeys((*_SHARING, "heads", "rows", "cols"), Int32(0)))


def _in_columns(buffer: Buffer, elements: Expression) -> Expression:
    """The Hopper kernels and their tensor maps count in 16 bits, whatever the dtype."""
    itemsize = buffer.dtype.itemsize
    return elements if itemsize == 2 else elements * itemsize // 2


def _tile_map(buffer: Buffer, *axes: tuple[Value, Expression, int]) -> TensorMap:
    """`axes` are those before the channels: their extent, their stride in elements, and the box."""
    extents, strides, box = zip(*axes, strict=True)
    return TensorMap(
        buffer.address,
        extents=(*extents, _in_columns(buffer, buffer.size(-1))),
        byte_strides=(*(stride * buffer.dtype.itemsize for stride in strides), 2),
        box=(*box, 64),
    )


@dataclass(frozen=True)
class GpuCall:
    launches: LaunchList
    operands: Operands  # of buffers, with float32 split into terms. A fused one gives three views.
    request: Request
    outcome: Outcome | None = None  # of buffers, in a backward
    d_out: Buffer | None = None  # the outcome's again, split into terms
    tangents: Any = None  # of buffers, as in a Call
    token_scales: tuple[Buffer | None, ...] = None, None  # of the key and of the value
    tile_tables: dict[Any, Buffer] = field(default_factory=dict)  # those already filled
    made: dict[Hashable, Any] = field(default_factory=dict)  # see once

    @property
    def sizes(self) -> Sizes:
        return self.request.sizes

    @property
    def spec(self) -> Spec:
        return self.request.spec

    @property
    def features(self) -> Features:
        return self.request.features

    @property
    def wanted(self) -> Wanted:
        return self.request.call.wanted

    @property
    def batch(self) -> Expression:
        return self.entries(self.operands.query)

    def runs_of_examples(self, tiling: Tiling) -> Expression:
        count = tiling.examples_in_turn
        return self.batch if count == 1 else launch_list.runs_of(count, self.batch)

    def entries(self, buffer: Buffer) -> Expression:
        return buffer.size(*range(len(self.sizes.batch_shape)))

    def heads(self, buffer: Buffer) -> Expression:
        return buffer.size(self.spec.layout.head_axis)

    def packs(self, tiling: Tiling) -> Expression:
        """Runs of query heads that share a tile."""
        return self.heads(self.operands.query) // tiling.packed_heads

    def rows(self, buffer: Buffer) -> Expression:
        return buffer.size(self.spec.layout.length_axis)

    def changed(self, spec: Spec, **buffers: Any) -> "GpuCall":
        """With other operands or sides, which earlier launches have made."""

        def with_(operands: Operands, changes: dict[str, Any]) -> Operands:
            arrays = {name: x for name, x in changes.items() if name in Operands._fields}
            sides = {name: x for name, x in changes.items() if name not in arrays}
            return operands._replace(**arrays, sides=operands.sides._replace(**sides))

        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), buffers)
        call = self.request.call
        call = replace(call, spec=spec, operands=with_(call.operands, types))
        request = replace(self.request, call=call, features=Features.of(call))
        return replace(
            self, operands=with_(self.operands, buffers), request=request, tile_tables={}
        )

    def once(self, name: Hashable, make: Callable[[], Made]) -> Made:
        """Results and large scratch, which this call shares with those that `changed` gives."""
        if name not in self.made:
            self.made[name] = make()
        return self.made[name]

    def tokens_like(self, buffer: Buffer, channels: int, dtype: Any = None) -> Buffer:
        """A result with the full batch."""
        shape = *self.sizes.batch_shape, *buffer.shape[-3:-1], channels
        dtype = dtype or output_dtype(self.request.call.operands.query.dtype)
        return self.launches.result(shape, dtype, self.spec.layout.head_axis)

    def per_head(self, *shape: int, dtype: Any = np.float32) -> Buffer:
        """A result of 32-bit words."""
        leading = *self.sizes.batch_shape, self.sizes.heads
        return self.launches.result((*leading, *shape), dtype, -1 - len(shape))

    def for_each_sequence(self, sequences: int, words: int) -> Buffer:
        """Scratch that is shaped like a side."""
        return self.launches.result((*self.sizes.batch_shape, sequences, 1, 1, words), np.int32, -3)

    def words(self, count: int = 1) -> Buffer:
        """Scratch of which each device has all."""
        shape = *[1] * len(self.sizes.batch_shape), count
        return self.launches.result(shape, np.uint32, None)

    def grid(self, tiling: Tiling, items: Value) -> Value:
        if not tiling.template.is_persistent:
            return items
        return launch_list.persistent_grid(items, self.spec.spare_multiprocessors, tiling.resident)

    def strides(self, buffer: Buffer) -> tuple[Expression, Expression, Expression]:
        """Of batch, heads and length, in elements."""
        whole = buffer.whole
        inner, outer = whole.size(-1), whole.size(-2, -1)
        head, row = (outer, inner) if self.spec.layout.heads_first else (inner, outer)
        return whole.size(-3, -2, -1), head, row

    def tensor(self, buffer: Buffer | None, in_columns: bool = False) -> Params | Unset:
        if buffer is None:
            return UNSET_TENSOR
        batch, head, row = (
            _in_columns(buffer, x) if in_columns else x for x in self.strides(buffer)
        )
        return dict(data=buffer.address, batch_stride=batch, head_stride=head, row_stride=row)

    def _token_map(self, buffer: Buffer, rows: int, heads: int = 1) -> TensorMap:
        """A box of several heads has them within each token."""
        extents = self.entries(buffer), self.heads(buffer), self.rows(buffer)
        batch, head, row = zip(extents, self.strides(buffer), (1, heads, rows), strict=True)
        return _tile_map(buffer, batch, *((head, row) if heads == 1 else (row, head)))

    def inputs(self, tiling: Tiling) -> Params:
        (query, key, value, _), d_out = self.operands, self.d_out
        queries = tiling.query_box_rows or tiling.tile_queries, tiling.packed_heads
        keys = tiling.key_box_rows or tiling.tile_kv, 1
        tiled = dict(q=(query, queries), k=(key, keys), v=(value, keys), d_out=(d_out, queries))
        if not tiling.template.uses_tma:
            tensors = {name: self.tensor(x) for name, (x, _) in tiled.items() if x}
            return {**tensors, "bias": UNSET_TENSOR}
        maps = {name: self._token_map(x, *box) for name, (x, box) in tiled.items() if x}
        bias = self._bias_map(self.operands.sides.bias, tiling.tile_q)
        if not self.tangents:
            return {**maps, "bias": bias}
        # Each map is followed by its tangent's; see tangents/pairs.cuh.
        moved, outcome = self.tangents
        tangents = dict(zip(tiled, (*moved[:3], outcome and outcome.d_out), strict=True))
        pairs: dict[str, Any] = {}
        for name, primal in maps.items():
            tangent = tangents[name] and self._token_map(tangents[name], *tiled[name][1])
            pairs |= {name: primal, f"{name}.tangent": tangent or _UNSET_MAP}
        return {
            **pairs,
            "bias": bias,
            "bias.tangent": self._bias_map(moved.sides.bias, tiling.tile_q),
        }

    def _bias_map(self, bias: Buffer | None, tile_q: int) -> TensorMap | Unset:
        if bias is None or self.features.bias is not Bias.MATRIX:
            return _UNSET_MAP
        return _tile_map(
            bias,
            (self.entries(bias), bias.size(-3, -2, -1), 1),
            (bias.size(-3), bias.size(-2, -1), 1),
            (bias.size(-2), bias.size(-1), tile_q),
        )

    @property
    def has_one_run(self) -> bool:
        """Whether every operand has an entry for each example, or else one for all."""
        return sum(size > 1 for size in (*self.sizes.batch_shape, self.spec.sequences)) <= 1

    def _sharing(self, name: str, buffer: Buffer) -> Params:
        """See side.h. A side's sequences count as one more batch axis."""
        query, batch_shape = self.operands.query, self.sizes.batch_shape
        axes: list[tuple[int, Value]] = [(n, query.size(i)) for i, n in enumerate(batch_shape)]
        axes.append((self.spec.sequences,) * 2)
        pairs = zip(buffer.shape[:-3], axes, strict=False)
        sizes = [(own == full, x) for own, (full, x) in pairs if full > 1]
        runs = [product(x for _, x in run) for _, run in itertools.groupby(sizes, lambda x: x[0])]
        after_first = runs[1:] if sizes and sizes[0][0] else runs
        _, inner_entries, inner_examples = after_first + [product([])] * (3 - len(after_first))
        return {
            f"{name}.outer_examples": Int32(product(after_first)),
            f"{name}.inner_entries": Int32(inner_entries),
            f"{name}.inner_examples": Int32(inner_examples),
        }

    def side(self, buffer: Buffer | None) -> Params | Unset:
        if buffer is None:
            return UNSET_SIDE
        return dict(
            data=buffer.address,
            **self._sharing("sharing", buffer),
            heads=Int32(buffer.size(-3)),
            rows=Int32(buffer.size(-2)),
            cols=Int32(buffer.size(-1)),
        )

    def side_or_null(self, buffer: Buffer | None) -> Params | Unset:
        return _NULL_SIDE if buffer is None else self.side(buffer)

    def problem(self) -> Params:
        query, key, value, sides = self.operands
        return dict(
            batch=Int32(self.batch),
            heads=Int32(self.heads(query)),
            kv_heads=Int32(self.heads(key)),
            query_rows=Int32(self.rows(query)),
            key_rows=Int32(self.rows(key)),
            sequences_per_batch=Int32(self.spec.sequences),
            has_lengths=Int32(int(self.spec.is_ragged)),
            **{
                f"numbers.{name}": float32(x) if x.dtype.kind == "f" else Int32(int(x))
                for name, x in self.spec.numbers.items()
            },
            **self._sharing("key_sharing", key),
            **self._sharing("value_sharing", value),
            scale=self.side(sides.scale),
            sequences=self.side(sides.kv_lengths or sides.sequences),
            bias=self.side(sides.bias),
            slopes=self.side(sides.slopes),
            sinks=self.side_or_null(sides.sinks),
            seeds=self.side(sides.seeds),
            page_table=self.side(sides.page_table),
            value_scale=self.side_or_null(sides.value_scale),
            live_queries=self.side(sides.live_queries),
            live_keys=self.side(sides.live_keys),
            example_numbers=self.side(sides.example_numbers),
            head_numbers=self.side(sides.head_numbers),
            **{f"patterns[{i}]": self.side(x) for i, x in enumerate(sides.patterns)},
            other_patterns=Unset(UNSET_SIDE.size * (MAX_PATTERNS - len(sides.patterns))),
            **{f"arrays[{i}]": self.side(x) for i, x in enumerate(sides.arrays)},
            other_arrays=Unset(UNSET_SIDE.size * (MAX_ARRAYS - len(sides.arrays))),
        )
