// Lists a batch's key slots for the backward pass, those that meet the most queries first. With
// documents of many lengths, one long item that is claimed late keeps the whole card waiting.
//
// It runs as one block, with a thread for each slot.
#pragma once

#include "slots.cuh"
#include "tile_table.cuh"

namespace jaxflash {

// Within a power of two, slots keep their order. So a document's tiles stay side by side, and share
// its queries in L2. The first head stands for all.
template <class Config, class KeySlots>
JF_INLINE int weight_of(const RankKeysParams& params, const KeySlots& slots, int batch, int slot) {
  const SlotOwner owner = slots.owner(batch, slot);
  if (!slots.is_used(owner)) return 0;
  const Span keys = {owner.tile * Config::kTileKv, (owner.tile + 1) * Config::kTileKv};
  const Span queries = params.problem.sequence(owner.example).band.queries_for(keys);
  TileWalk<Config::kHasPattern> walk;
  walk.start(queries.tiles(Config::kTileQ), params.by_keys, owner.example, 0, 1, slot);
  return 32 - __clz(walk.count());
}

template <class Config>
JF_INLINE void rank_keys(const RankKeysParams& params) {
  static_assert(Config::kThreads == kMostRanked);
  __shared__ int weights[kMostRanked];
  const Slots<kKeys, Config::kTileKv> slots = {params.problem};
  const u32 own = threadIdx.x, all = params.problem.batch * slots.count();
  const bool has_slot = all <= kMostRanked && own < all;
  if (has_slot)
    weights[own] = weight_of<Config>(params, slots, own / slots.count(), own % slots.count());
  __syncthreads();
  u32 rank = 0;
  for (u32 other = 0; has_slot && other < all; ++other)
    rank += weights[other] + (other < own) > weights[own];
  follow_last_kernel();  // only now, as the table is older than that one
  if (has_slot) params.ranked[rank] = own;
}

}  // namespace jaxflash
