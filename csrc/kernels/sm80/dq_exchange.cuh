// dq from the kernel that keeps keys: dq^T += k^T d_scores^T, added to float32 sums in global
// memory.
//
// That product runs over every warp's keys, so d_scores go through shared memory. It follows the
// barrier that ends the step, and two stages let the next step begin meanwhile.
#pragma once

#include "backward_scratch.cuh"
#include "sm80/mma.cuh"

namespace jaxflash::sm80 {

template <class Config, bool kIsNeeded = Config::kFindsDq>
struct DqExchange {
  using Element = typename Config::Element;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;
  static constexpr int kWarps = Config::kThreads / 32, kBlocks = ceil_div(Config::kHeadDim, 16);

  // The warps divide dq by queries and by channels, into pieces as nearly square as they can be.
  static JF_INLINE constexpr int query_parts() {
    int parts = 1;
    while (parts < kWarps && kTileQ % (32 * parts) == 0 &&
           kTileQ / 16 / parts > 2 * ceil_div(kBlocks * parts, kWarps))
      parts *= 2;
    return parts;
  }
  static constexpr int kParts = query_parts(), kQueries = kTileQ / kParts;
  static constexpr int kBands = ceil_div(kBlocks * kParts, kWarps);

  // 8 x 8 matrices of keys by queries, each with one word for each lane.
  struct Stage {
    alignas(128) u32 matrices[Element::kTerms][kTileKv / 8][kTileQ / 8][32];

    template <Use kUse>
    JF_INLINE void load(u32* to, int term, int row, int col) const {
      const int m = lane_index() / 8;
      const u32 own = shared_address(matrices[0][rows_down<kUse>(m) / 8][cols_across<kUse>(m) / 8]);
      load_matrices<is_along_rows(kUse)>(
          to, own + lane_index() % 8 * 16 + ((term * kTileKv + row) * kTileQ + 8 * col) * 2);
    }
  };
  Stage stages[2];
  u32 scratch_indices[2];

  JF_INLINE void store(u32 stage, const PackedFragment<Element, kTileQ>& d_scores, int first_key) {
    JF_UNROLL for (int i = 0; i < d_scores.kSize; ++i) {
      const int term = i / d_scores.kTermSize, m = i % d_scores.kTermSize;
      stages[stage].matrices[term][first_key / 8 + m % 2][m / 2][lane_index()] = d_scores.x[i];
    }
  }

  template <class Keys>
  JF_INLINE void add_dq(u32 stage, const Keys& k, const BackwardScratch& scratch) const {
    const int first_channel = warp_index() / kParts * 16 * kBands;
    const int first_query = warp_index() % kParts * kQueries;
    if (first_channel >= Config::kHeadDim) return;
    Fragment<kQueries> dq[kBands] = {};
    JF_UNROLL for (int key = 0; key < kTileKv; key += 16) {
      Block<Element> own[kBands];
      JF_UNROLL for (int band = 0; band < kBands; ++band)
        own[band] = Block<Element>::template of<kLeftAlongRows>(k, key, first_channel + 16 * band);
      add_step<kRightAlongRows>(dq, own, stages[stage], key, first_query);
    }
    const QueryTileScratch<Config> sums = {scratch, scratch_indices[stage]};
    JF_UNROLL for (int band = 0; band < kBands; ++band)
      sums.add(dq[band], first_channel + 16 * band, first_query);
  }
};

template <class Config>
struct DqExchange<Config, false> {};

}  // namespace jaxflash::sm80
