// Shared memory of latent_forward.cuh.
#pragma once

#include "sm90/forward/query_storage.cuh"
#include "work/share.cuh"

namespace jaxflash::sm90 {

// A tile of keys, whose first channels are the values, and their weights. Before an item's keys, a
// stage brings the queries' last channels on their way to registers.
template <class Config>
struct LatentStage {
  static constexpr int kKeys = Config::kTileKv;
  static_assert(Config::kValueDim % (2 * kPanelCols) == 0 && Config::kHeadDim % kPanelCols == 0);

  union {
    KeyTile<Config, kKeys> keys;
    PanelTile<64, Config::kHeldChannels> queries;
  };
  MatrixTile<typename Config::Element, 64, kKeys> weights;

  // Where the cache's keys arrive. Panels of twice the rows put 8-bit ones on every other panel.
  using Landing = Choose<sizeof(typename Config::Cached) == 1,
                         PanelTile<2 * kKeys, Config::kHeadDim / 2>, KeyTile<Config, kKeys>>;
  JF_INLINE Landing& landing() { return reinterpret_cast<Landing&>(keys); }
};

// Goes from the scoring warps to those that sum the same rows.
struct RowFactors {
  float of_rows[64];

  JF_INLINE void set(int first_row, PerRow own) {
    if (lane_index() % 4 != 0) return;
    JF_UNROLL for (int r = 0; r < 2; ++r)
      of_rows[first_row + Fragment<8>::row_of_half(r)] = own[r];
  }
  JF_INLINE PerRow get(int first_row) const {
    PerRow own;
    JF_UNROLL for (int r = 0; r < 2; ++r)
      own[r] = of_rows[first_row + Fragment<8>::row_of_half(r)];
    return own;
  }
};

template <class Config>
struct LatentShared {
  static constexpr int kStages = 3, kSummingWarps = 2 * kGroupWarps, kGatheringWarps = 3;
  static constexpr int kFirstHeld = Config::kHeadDim - Config::kHeldChannels;
  static constexpr bool kIsNarrow = sizeof(typename Config::Cached) == 1;

  LatentStage<Config> stages[kStages];
  PanelTile<64, kFirstHeld> q[1];  // the channels that registers do not hold
  RowFactors shrinks[kStages], normalisers;
  float scales[kStages][Config::kTileKv];  // of 8-bit tokens
  TileNote notes[kStages];
  TokenRing<1> q_ring;
  TokenRing<kStages> ring;
  Barrier widened[kStages], scored[kStages];
  Ring<1> ends;
  WorkQueue<QueryItem<Config>> work;
  Share<Config> share;

  JF_INLINE void init() {
    q_ring.init(kGroupWarps);
    ring.init(kSummingWarps, kGatheringWarps);
    JF_UNROLL for (int slot = 0; slot < kStages; ++slot)
      widened[slot].init(kSummingWarps), scored[slot].init(kGroupThreads);
    ends.init(kSummingWarps, kGroupThreads);
    work.init(kSummingWarps + kGroupWarps + kGatheringWarps);
  }
};

}  // namespace jaxflash::sm90
