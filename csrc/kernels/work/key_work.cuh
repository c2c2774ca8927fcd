// A work item of the kernels that keep a tile of keys while queries go by: those of all the heads
// that share the keys, or one part of them.
#pragma once

#include "core/config.cuh"
#include "math/score.cuh"
#include "work/backward_scratch.cuh"
#include "work/live_words.cuh"
#include "work/schedule.cuh"
#include "work/tile_table.cuh"

namespace jaxflash {

template <class Config>
struct KeyWork : LiveWords<Config> {
  // Besides what Scorer and QueryTileScratch need.
  static_assert(needs<typename Config::KeyGradient>(Config::kTileQ, Config::kTileKv,
                                                    Config::kKeepsPartsApart,
                                                    Config::kHasDeadQueries, Config::kHasDeadKeys));

  using KeySlots = Slots<kKeys, Config::kTileKv>;
  static constexpr int kTileQ = Config::kTileQ;

  ExampleValues example;
  int batch, kv_head, part, first_head, key_tile;
  int first_query_slot;
  TileWalk<Config::kHasPattern> query_tiles;

  template <class Params>
  static JF_INLINE WorkOrder order(const Params& params, u32 resident_blocks) {
    const Problem& problem = params.problem;
    const u32 parts = problem.kv_heads * params.group_splits * params.query_splits;
    return {problem.batch * parts, KeySlots{problem}.count(), params.last_waves * resident_blocks,
            u32(params.section)};
  }

  // Returns false for an unused slot.
  template <class Params>
  JF_INLINE bool describe(const Params& params, WorkItem item) {
    const Problem& problem = params.problem;
    const u32 head_parts = problem.kv_heads * params.group_splits;
    const u32 parts = head_parts * params.query_splits, part_heads = problem.heads / head_parts;
    const KeySlots slots = {problem};
    const int slot = item.rank;
    batch = item.head / parts;
    part = item.head % parts;
    const u32 head_part = u32(part) / params.query_splits;
    kv_head = head_part / params.group_splits;
    first_head = head_part * part_heads;
    const SlotOwner owner = slots.owner(batch, slot);
    if (!slots.is_used(owner)) return false;
    key_tile = owner.tile;
    asm volatile("" ::: "memory");  // stores these now, as a loading warp has few registers
    example.template load<Config>(problem, owner.example);
    this->find_words(problem, owner.example);
    first_query_slot = Slots<kQueries, kTileQ>{problem}.first_of(batch, owner.example);
    const Span keys = {first_key(), first_key() + Config::kTileKv};
    const int each = u32(problem.query_rows - 1) / kTileQ / params.query_splits + 1;
    const int first = u32(part) % params.query_splits * each;
    const Span tiles = example.sequence.band.queries_for(keys).tiles(kTileQ);
    query_tiles.start(tiles.overlap({first, first + each}), params.by_keys, owner.example,
                      first_head, part_heads, slot);
    return true;
  }

  JF_INLINE int first_key() const { return key_tile * Config::kTileKv; }

  // Rows that the sequence does not own have an infinite offset, so they need no mask,
  // unless a function may give them NaN.
  JF_INLINE Span queries(int tile) const {
    const int end = (tile + 1) * kTileQ;
    return {tile * kTileQ, Config::kHasFunction ? end : lesser(end, example.sequence.query_rows)};
  }

  JF_INLINE u32 scratch_index(const Problem& problem, int head, int tile) const {
    return QueryTileScratch<Config>::index_of(problem, batch, head, first_query_slot + tile);
  }

  JF_INLINE auto rows(const Tensor& gradient) const {
    return gradient.rows<typename Config::KeyGradient>(
        batch, Config::kKeepsPartsApart ? part : kv_head, example.sequence.key_start,
        example.sequence.key_rows);
  }
};

}  // namespace jaxflash
