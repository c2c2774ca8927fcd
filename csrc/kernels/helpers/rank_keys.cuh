// Lists the backward kernel's items, those that meet the most queries first. With documents of many
// lengths, one long item that is claimed late keeps the whole card waiting.
//
// Items of one weight go head by head, in the order of their slots. So a document's tiles run side
// by side, and share its queries and dq's sums in L2. Several heads at once would not fit there.
//
// It runs as one block, with a thread for each slot.
#pragma once

#include "work/slots.cuh"
#include "work/tile_table.cuh"

namespace jaxflash {

// The same within a power of two of query tiles. The first head stands for all.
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
  constexpr int kWeights = 32;
  __shared__ u32 counts[kMostRanked / 32][kWeights], totals[kWeights];  // of each weight's slots
  const Slots<kKeys, Config::kTileKv> slots = {params.problem};
  const u32 own = threadIdx.x, all = params.problem.batch * slots.count();
  const u32 batch = own / slots.count(), slot = own % slots.count();
  const bool has_slot = all <= kMostRanked && own < all;
  const int weight = has_slot ? weight_of<Config>(params, slots, batch, slot) : 0;
  const u32 with_slots = __ballot_sync(kAllLanes, has_slot);
  const u32 alike = __match_any_sync(kAllLanes, weight) & with_slots;
  counts[warp_index()][lane_index()] = 0;
  if (own < kWeights) totals[own] = 0;
  __syncthreads();
  if (lane_index() + 1 == __ffs(alike))
    counts[warp_index()][weight] = __popc(alike), atomicAdd(&totals[weight], __popc(alike));
  __syncthreads();
  const u32 equal = totals[weight];
  u32 heavier = 0, earlier = __popc(alike & (1u << lane_index()) - 1);
  JF_UNROLL for (int other = 0; other < kWeights; ++other)
    heavier += other > weight ? totals[other] : 0;
  for (int warp = 0; warp < warp_index(); ++warp) earlier += counts[warp][weight];
  follow_last_kernel();  // only now, as the table is older than that one
  const u32 parts = params.parts;
  for (u32 part = 0; has_slot && part < parts; ++part)
    params.ranked[heavier * parts + part * equal + earlier] = {int(batch * parts + part),
                                                               int(slot)};
}

}  // namespace jaxflash
