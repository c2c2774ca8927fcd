"""The scratch and the two small launches around a split-KV forward; see pieces.cuh."""

from dataclasses import dataclass

from jaxflash._backends.cuda.jit import structs
from jaxflash._backends.cuda.launch import configs
from jaxflash._backends.cuda.launch.call import GpuCall
from jaxflash._backends.cuda.launch.configs import Elements, Lengths
from jaxflash._backends.cuda.launch.launch_list import (
    Int32,
    Op,
    Params,
    Unset,
    Value,
    apply,
    multiprocessors,
    runs_of,
)
from jaxflash._backends.cuda.plan.plans import KeySplits, Tiling
from jaxflash._backends.cuda.work import counters
from jaxflash._values import ceil_div

NO_SPLIT = Unset(structs.size("SplitScratch"))
_LISTING_WARPS, _COLUMNS_FOR_WARP = 8, 1024
_MERGING_WARPS, _MERGING_BLOCKS = 4, 4  # in a block, and on a multiprocessor


@dataclass(frozen=True, kw_only=True)
class SplitConfig:
    lengths: Lengths | None
    kHasLongRows: bool  # of the page table
    kThreads: int
    kTileQ: int
    kTileKv: int
    kPackedHeads: int


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    lengths: Lengths | None
    Element: str
    kValueDim: int
    kThreads: int
    kKeepsRemainder: bool
    kFindsPeaks: bool
    kHasEqualParts: bool
    kTakesShare: bool
    kTileQ: int
    kTileKv: int
    kPackedHeads: int


def _shares(splits: KeySplits, packs: Value, spare: int) -> Value:
    """Each takes a block for every run of packed heads. There is at least one."""
    blocks = apply(Op.MINIMUM, multiprocessors(spare), splits.equal_shares)
    return apply(Op.ADD, blocks // packs, apply(Op.LESS, blocks, packs))


def _launch_listing(call: GpuCall, tiling: Tiling, splits: KeySplits, results: Params) -> None:
    lengths, page_table = Lengths.of(call), call.operands.sides.page_table
    config = SplitConfig(
        lengths=lengths,
        kHasLongRows=lengths is not None and page_table.shape[-1] > _COLUMNS_FOR_WARP,
        kThreads=32 * _LISTING_WARPS,
        kTileQ=tiling.tile_q,
        kTileKv=tiling.tile_kv,
        kPackedHeads=tiling.packed_heads,
    )
    rule: Params = dict(
        first_share=Int32(splits.first_share),
        least_share=Int32(splits.least_share),
        most_queries=Int32(splits.most_queries),
    )
    kernel = configs.helper_kernel("split_keys", "SplitKeysParams", config)
    checking = runs_of(1 if config.kHasLongRows else _LISTING_WARPS, call.batch)
    blocks = apply(Op.ADD, checking, 1) if lengths else 1
    call.launches.launch(kernel, blocks, {**results, **rule, "problem": call.problem()})


@dataclass(frozen=True)
class Pieces:
    call: GpuCall
    tiling: Tiling
    splits: KeySplits
    params: Params  # a SplitScratch
    blocks: Value  # of the forward
    work_counter: Value
    split_queries: int  # at most

    @classmethod
    def listed(cls, call: GpuCall, tiling: Tiling, splits: KeySplits) -> "Pieces":
        """Launches the kernel that lists them, if they need a list."""
        sizes, sequences = call.sizes, call.spec.sequences
        slots = call.request.slots(sizes.query_length, tiling.tile_queries)
        most_queries = min(splits.most_queries, sizes.query_length)
        queries = min(most_queries, tiling.tile_queries)
        split_slots = min(slots, sequences * ceil_div(most_queries, tiling.tile_queries))

        # Results count for each batch element and head, but a device pools all of its own.
        # Those of shares leave gaps.
        results = split_slots * splits.most_parts * queries * (2 if splits.equal_shares else 1)
        more_parts = split_slots * (splits.most_parts - 1)
        more_pieces, more_items = (
            sizes.batch * more_parts,
            call.batch * call.packs(tiling) * more_parts,
        )
        if splits.first_share or splits.equal_shares:
            pool = splits.most_partials * tiling.packed_heads * queries
            share = ceil_div(pool * call.request.partition.devices, sizes.batch * sizes.heads)
            results, more_pieces = min(results, share), min(more_pieces, splits.most_partials)
            more_items = apply(Op.MINIMUM, more_items, splits.most_partials)
        split_queries = sizes.batch * sizes.query_length
        is_mixed = sequences > 1 or sizes.query_length > tiling.tile_queries
        shares = _shares(splits, call.packs(tiling), call.request.spare_for(tiling))
        pieces = sizes.batch * slots + more_pieces

        def list_of(struct: str, count: int) -> Value:
            words = structs.words(struct) * count
            return call.words(words).address if splits.has_list else 0

        scratch: Params = dict(
            counts=list_of("PieceCounts", 1),
            pieces=list_of("Piece", pieces),
            split_queries=list_of("SplitQuery", split_queries),
            outputs=call.per_head(results, sizes.value_dim).address,
            stats=call.per_head(results, structs.stats_words(call.spec.returns_max_logit)).address,
            refinements=call.per_head(results).address if call.spec.keeps_remainder else 0,
            queries=Int32(queries),
            shares=Int32(shares),
            # Tiles of queries share their keys in L2. Otherwise heads are what lies side by side.
            head_section=Int32(1 if is_mixed and not call.spec.value_dim else call.packs(tiling)),
            most_parts=Int32(splits.most_parts),
            least_tiles=Int32(splits.least_tiles),
        )
        most_items = apply(Op.ADD, call.batch * call.packs(tiling) * slots, more_items)
        blocks = call.grid(tiling, most_items)
        counter: Value = 0
        if splits.equal_shares:
            blocks = call.packs(tiling) * shares
            counter = call.words(4).address  # see pace.cuh
        elif splits.has_equal_parts:
            counter = counters.zeroed_if_read(call, tiling, blocks, most_items)
        else:
            counter = call.words().address if tiling.template.is_persistent else 0
            _launch_listing(call, tiling, splits, dict(split=scratch, work_counter=counter))
        return cls(call, tiling, splits, scratch, blocks, counter, split_queries)

    def merge(self, results: Params) -> None:
        """`results` are out, remainder and stats."""
        call = self.call
        warps = self.split_queries * call.sizes.heads * ceil_div(call.sizes.value_dim, 128)
        most_blocks = apply(Op.MULTIPROCESSORS) * _MERGING_BLOCKS
        blocks = apply(Op.MINIMUM, ceil_div(warps, _MERGING_WARPS), most_blocks)
        if self.splits.equal_shares:
            blocks = apply(Op.MULTIPLY, self.blocks, _MERGING_BLOCKS)
        config = MergeConfig(
            lengths=Lengths.of(call) if self.splits.equal_shares else None,
            Element=Elements.of(call).Element,
            kValueDim=call.sizes.value_dim,
            kThreads=32 * _MERGING_WARPS,
            kKeepsRemainder=call.spec.keeps_remainder,
            kFindsPeaks=call.spec.returns_max_logit,
            kHasEqualParts=self.splits.has_equal_parts,
            kTakesShare=self.splits.equal_shares > 0,
            kTileQ=self.tiling.tile_q,
            kTileKv=self.tiling.tile_kv,
            kPackedHeads=self.tiling.packed_heads,
        )
        call.launches.launch(
            configs.helper_kernel(
                "merge_parts",
                "MergePartsParams",
                config,
                waits_itself=True,
            ),
            blocks,
            dict(**results, split=self.params, problem=call.problem()),
        )
