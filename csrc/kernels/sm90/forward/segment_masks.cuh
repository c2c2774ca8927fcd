// With Config::kMasksAhead, a loading warp compares a tile's segment ids while its keys load. Left
// to the computing warps, the ids' loads would hold up the softmax.
#pragma once

#include "math/mask.cuh"

namespace jaxflash::sm90 {

template <class Config>
constexpr bool kMasksAhead = requires { requires Config::kMasksAhead; };

template <class Config, bool kIsPresent = kMasksAhead<Config>>
struct SegmentMasks {};

// Each belongs to a stage of the keys, and so needs no barriers.
template <class Config>
struct SegmentMasks<Config, true> {
  static constexpr int kTileQ = Config::kTileQ;
  uint4 rows[Config::kKeyStages][kTileQ];  // the bits of a row's four lanes

  // By a whole warp.
  JF_INLINE void fill(u32 stage, Segments segments, TilePlace first) {
    constexpr int kAtOnce = kTileQ == 128 ? 4 : 2;  // larger tiles leave it fewer registers
    const ColumnIds columns = ColumnIds::of<Config::kTileKv>(segments, Segments::kKeys, first.key);
#pragma unroll 1
    for (int row = lane_index(); row < kTileQ; row += 32 * kAtOnce) {
      int ids[kAtOnce];
      JF_UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const int query = Packing<Config::kPackedHeads>::query(first.query + row + 32 * n);
        ids[n] = load_global(&segments.id(Segments::kQueries, query));
      }
      for_each_id(
          ids, [&](int id) { return columns.equal_to(id); },
          [&](int n, uint4 bits) { rows[stage][row + 32 * n] = bits; });
    }
  }

  JF_INLINE FragmentBits read(u32 stage, int first_row) const {
    const u32* const own = reinterpret_cast<const u32*>(rows[stage] + first_row) + lane_index();
    return {own[0], own[32]};
  }
};

}  // namespace jaxflash::sm90
