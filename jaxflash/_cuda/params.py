"""One call's buffers as the kernels' parameters. Field names follow params.h.

Batch and head counts come from the buffers at run time, as a sharded call has smaller ones.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxflash._cuda import launch_list
from jaxflash._cuda.launch_list import (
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
from jaxflash._operands import Operands
from jaxflash._plan.plans import Tiling
from jaxflash._plan.request import Bias, Features, Request
from jaxflash._values import ceil_div
from jaxflash._variant import Sizes, Variant

UNSET_SIDE, _UNSET_TENSOR, _UNSET_MAP = Unset(32), Unset(32), Unset(128, 64)


def _tile_map(
    buffer: Buffer, extents: tuple[Any, ...], strides: tuple[Any, ...], rows: int
) -> TensorMap:
    """Of (batch, heads, rows, columns). Extents and strides are in 16-bit elements."""
    byte_strides = [stride * 2 for stride in (*strides, 1)]
    return TensorMap(buffer.address, extents, byte_strides, box=(1, 1, rows, 64))


def grid(tiling: Tiling, items: Expression) -> Value:
    return launch_list.persistent_grid(items) if tiling.is_persistent else items


@dataclass(frozen=True)
class Call:
    launches: LaunchList
    operands: Operands  # of buffers, with float32 split into terms
    request: Request
    dtype: np.dtype  # of the results
    tile_tables: dict[Any, Buffer] = field(default_factory=dict)  # those already filled

    @property
    def sizes(self) -> Sizes:
        return self.request.sizes

    @property
    def variant(self) -> Variant:
        return self.request.variant

    @property
    def features(self) -> Features:
        return self.request.features

    @property
    def batch(self) -> Expression:
        return self.entries(self.operands.query)

    def entries(self, buffer: Buffer) -> Expression:
        return buffer.size(*range(len(self.sizes.batch_shape)))

    def heads(self, buffer: Buffer) -> Expression:
        return buffer.size(self.variant.head_axis)

    def rows(self, buffer: Buffer) -> Expression:
        return buffer.size(self.variant.length_axis)

    def tokens_like(self, buffer: Buffer, channels: int, dtype: Any = None) -> Buffer:
        """A result with the full batch."""
        shape = *self.sizes.batch_shape, *buffer.shape[-3:-1], channels
        return self.launches.result(shape, dtype or self.dtype, self.variant.head_axis)

    def per_head(self, *shape: int) -> Buffer:
        """A result of 32-bit words."""
        leading = *self.sizes.batch_shape, self.sizes.heads
        return self.launches.result((*leading, *shape), np.float32, -1 - len(shape))

    def counter(self) -> Buffer:
        return self.launches.result((1,) * len(self.sizes.batch_shape), np.uint32, None)

    def zeroed_counter(self, tiling: Tiling, condition: Value = 1) -> Value:
        """The address from which persistent blocks claim work."""
        if not tiling.is_persistent:
            return 0
        counter = self.counter()
        self.launches.zero(counter, condition)
        return counter.address

    def slots(self, length: int, tile: int) -> int:
        """See slots.cuh."""
        return ceil_div(length, tile) + self.variant.sequences - 1

    def strides(self, buffer: Buffer) -> tuple[Expression, Expression, Expression]:
        """Of batch, heads and length, in elements."""
        inner, outer = buffer.size(-1), buffer.size(-2, -1)
        head, row = (outer, inner) if self.variant.heads_first else (inner, outer)
        return buffer.size(-3, -2, -1), head, row

    def tensor(self, buffer: Buffer) -> Params:
        batch, head, row = self.strides(buffer)
        return dict(data=buffer.address, batch_stride=batch, head_stride=head, row_stride=row)

    def _token_map(self, buffer: Buffer, tile_rows: int) -> TensorMap:
        extents = self.entries(buffer), self.heads(buffer), self.rows(buffer), buffer.size(-1)
        return _tile_map(buffer, extents, self.strides(buffer), tile_rows)

    def inputs(self, tiling: Tiling, d_out: Buffer | None = None) -> Params:
        query, key, value, _ = self.operands
        tile_q, tile_kv = tiling.tile_q, tiling.tile_kv
        tiled = dict(q=(query, tile_q), k=(key, tile_kv), v=(value, tile_kv), d_out=(d_out, tile_q))
        if tiling.family == "sm80":
            tensors = {name: self.tensor(x) for name, (x, _) in tiled.items() if x}
            return {**tensors, "bias": _UNSET_TENSOR}
        maps = {name: self._token_map(x, rows) for name, (x, rows) in tiled.items() if x}
        return {**maps, "bias": self._bias_map(tile_q)}

    def _bias_map(self, tile_q: int) -> TensorMap | Unset:
        if self.features.bias is not Bias.MATRIX:
            return _UNSET_MAP
        bias = self.operands.sides.bias
        row = bias.size(-1) * (bias.dtype.itemsize // 2)
        extents = self.entries(bias), bias.size(-3), bias.size(-2), row
        strides = row * bias.size(-3, -2), row * bias.size(-2), row
        return _tile_map(bias, extents, strides, tile_q)

    def _sharing(self, name: str, buffer: Buffer) -> Params:
        """See side.h. A side's sequences count as one more batch axis."""
        query, batch_shape = self.operands.query, self.sizes.batch_shape
        axes: list[tuple[int, Value]] = [(n, query.size(i)) for i, n in enumerate(batch_shape)]
        axes.append((self.variant.sequences,) * 2)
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

    def problem(self) -> Params:
        query, key, value, sides = self.operands
        no_sinks: dict[str, Value | Unset] = dict(data=0, rest=Unset(24))
        return dict(
            batch=Int32(self.batch),
            heads=Int32(self.heads(query)),
            kv_heads=Int32(self.heads(key)),
            query_rows=Int32(self.rows(query)),
            key_rows=Int32(self.rows(key)),
            sequences_per_batch=Int32(self.variant.sequences),
            has_lengths=Int32(int(self.variant.is_ragged)),
            soft_cap=float32(self.variant.soft_cap or 0),
            dropout_gain=float32(self.variant.dropout_gain),
            dropout_threshold=Int32(self.variant.dropout_threshold),
            **self._sharing("key_sharing", key),
            **self._sharing("value_sharing", value),
            scale=self.side(sides.scale),
            sequences=self.side(sides.sequences),
            bias=self.side(sides.bias),
            slopes=self.side(sides.slopes),
            sinks=no_sinks if sides.sinks is None else self.side(sides.sinks),
            seeds=self.side(sides.seeds),
            **{f"patterns[{i}]": self.side(x) for i, x in enumerate(sides.patterns)},
        )
