"""The launch lists of the forward and the backward pass. Field names follow params.h."""

from dataclasses import dataclass

from jaxflash._cuda.launch_list import (
    MULTIPROCESSORS,
    Buffer,
    Expression,
    Int32,
    LaunchList,
    Op,
    Params,
    TensorMap,
    Value,
    apply,
)
from jaxflash._jit.source import Kernel
from jaxflash._plan import SHARED_LIMIT, BackwardPlan, ForwardPlan, ceil_div
from jaxflash._variant import Sizes, Variant

_Q, _K, _V, _SCALE, _QUERY_OFFSET = map(Buffer, range(5))


@dataclass(frozen=True)
class Call:
    """Batch and head counts come from the buffers, as a sharded call has smaller ones."""

    variant: Variant
    sizes: Sizes
    dtype: str

    def heads(self, buffer: Buffer) -> Expression:
        return buffer.size(4 + self.variant.head_axis)

    def length(self, buffer: Buffer) -> Expression:
        return buffer.size(4 + self.variant.length_axis)

    def all_heads(self, buffer: Buffer) -> Expression:
        return buffer.size(0) * self.heads(buffer)

    def strides(self, buffer: Buffer) -> tuple[Expression, Expression, Expression]:
        """Of batch, heads and length, in elements."""
        inner = buffer.size(3)
        outer = inner * buffer.size(2)
        head, row = (outer, inner) if self.variant.heads_first else (inner, outer)
        return outer * buffer.size(1), head, row

    def tensor(self, buffer: Buffer) -> Params:
        batch, head, row = self.strides(buffer)
        return dict(data=buffer.address, batch_stride=batch, head_stride=head, row_stride=row)

    def tensor_map(self, buffer: Buffer, tile_rows: int) -> TensorMap:
        extents = buffer.size(0), self.heads(buffer), self.length(buffer), buffer.size(3)
        byte_strides: list[Value] = [stride * 2 for stride in self.strides(buffer)]
        return TensorMap(buffer.address, extents, [*byte_strides, 2], (1, 1, tile_rows, 64))

    def problem(self) -> Params:
        def per_example(buffer: Buffer) -> Params:
            return dict(values=buffer.address, stride=apply(Op.LESS, 1, buffer.size(0)))

        return dict(
            scale=per_example(_SCALE),
            query_offset=per_example(_QUERY_OFFSET),
            batch=Int32(_Q.size(0)),
            heads=Int32(self.heads(_Q)),
            kv_heads=Int32(self.heads(_K)),
            query_length=Int32(self.length(_Q)),
            key_length=Int32(self.length(_K)),
        )

    def dims(self) -> dict[str, int]:
        return dict(kHeadDim=self.sizes.head_dim, kValueDim=self.sizes.value_dim)

    def options(self) -> dict[str, str]:
        mask = "Both<InBounds, Causal>" if self.variant.is_causal else "InBounds"
        return dict(Mask=mask, Score="Scaled")


def _persistent_grid(items: Expression) -> Expression:
    return apply(Op.MINIMUM, items, MULTIPROCESSORS)


def forward(call: Call, plan: ForwardPlan) -> LaunchList:
    """Results: out, stats and the work counter."""
    out, stats, work_counter = map(Buffer, range(5, 8))
    config = dict(
        kTileQ=plan.tile_q,
        kTileKv=plan.tile_kv,
        kStages=plan.stages,
        kQueryStages=plan.query_stages,
    )
    kernel = Kernel(
        header="sm90/forward.cuh",
        function="sm90::forward",
        params_type="ForwardParams",
        dtype=call.dtype,
        threads=128 + 2 * plan.tile_q,
        shared_bytes=SHARED_LIMIT,
        config={**call.dims(), **call.options(), **config},
    )
    items = call.all_heads(_Q) * ceil_div(call.sizes.query_length, plan.tile_q)
    blocks = _persistent_grid(items)
    launches = LaunchList()
    launches.zero(work_counter, apply(Op.LESS, blocks, items) * 4)
    params: Params = dict(
        q=call.tensor_map(_Q, plan.tile_q),
        k=call.tensor_map(_K, plan.tile_kv),
        v=call.tensor_map(_V, plan.tile_kv),
        out=call.tensor(out),
        stats=stats.address,
        work_counter=work_counter.address,
        problem=call.problem(),
    )
    launches.launch(kernel, blocks, params)
    return launches


def words_per_query_tile(sizes: Sizes, plan: BackwardPlan) -> dict[str, int]:
    """The sizes of the backward's row terms, dq sums and dq turns; see backward_scratch.cuh."""
    padded_dim = 16 * ceil_div(sizes.head_dim, 16)
    return dict(kTermFloats=3 * plan.tile_q + 4, kSumFloats=plan.tile_q * padded_dim, kTurns=1)


def backward(call: Call, plan: BackwardPlan, *, has_d_lse: bool, raw_dq: bool) -> LaunchList:
    """Results: dq, dk, dv, the three arrays of `words_per_query_tile`, and the work counter."""
    out, stats, d_out, d_lse = map(Buffer, range(5, 9))
    dq, dk, dv, *scratch_buffers = (Buffer(8 + has_d_lse + i) for i in range(7))
    names = "row_terms", "dq_sums", "dq_turns", "work_counter"
    scratch = {name: x.address for name, x in zip(names, scratch_buffers, strict=True)}
    common: Params = dict(scratch=scratch, problem=call.problem())
    layout = {**call.dims(), "kTileQ": plan.tile_q, **words_per_query_tile(call.sizes, plan)}
    query_tiles = call.all_heads(_Q) * ceil_div(call.sizes.query_length, plan.tile_q)
    launches = LaunchList()

    prepare = Kernel(
        header="backward_prepare.cuh",
        function="backward_prepare",
        params_type="PrepareParams",
        dtype=call.dtype,
        threads=4 * plan.tile_q,
        shared_bytes=0,
        config=layout,
    )
    params: Params = dict(
        out=call.tensor(out),
        d_out=call.tensor(d_out),
        stats=stats.address,
        d_lse=d_lse.address if has_d_lse else 0,
        **common,
    )
    launches.launch(prepare, query_tiles, params)

    if plan.group_splits > 1:
        for sums in (dk, dv):
            launches.zero(sums, sums.size(0) * call.strides(sums)[0] * 4)
    config: dict[str, bool | int | str] = dict(
        KeyGradient="SharedSum" if plan.group_splits > 1 else "Element",
        kWide=plan.wide,
        kTileKv=plan.tile_kv,
        kStages=plan.stages,
        kOutStages=plan.out_stages,
        kReproducible=call.variant.reproducible,
    )
    main = Kernel(
        header="sm90/backward.cuh",
        function="sm90::backward",
        params_type="BackwardParams",
        dtype=call.dtype,
        threads=384,
        shared_bytes=SHARED_LIMIT,
        config={**layout, **call.options(), **config},
    )
    params = dict(
        q=call.tensor_map(_Q, plan.tile_q),
        k=call.tensor_map(_K, plan.tile_kv),
        v=call.tensor_map(_V, plan.tile_kv),
        d_out=call.tensor_map(d_out, plan.tile_q),
        dk=call.tensor(dk),
        dv=call.tensor(dv),
        **common,
        group_splits=Int32(plan.group_splits),
    )
    key_tiles = call.all_heads(_K) * ceil_div(call.sizes.key_length, plan.tile_kv)
    launches.launch(main, _persistent_grid(key_tiles * plan.group_splits), params)

    finish = Kernel(
        header="backward_finish.cuh",
        function="backward_finish",
        params_type="FinishParams",
        dtype=call.dtype,
        threads=32 * ceil_div(call.sizes.head_dim, 16),
        shared_bytes=0,
        config={
            **layout,
            "QueryGradient": "float" if raw_dq else "Element",
            "kAppliesScale": not raw_dq,
        },
    )
    launches.launch(finish, query_tiles, dict(dq=call.tensor(dq), **common))
    return launches
