// What one warp of backward_narrow.cuh computes of a step's dq = d_scores k, and where that goes.
//
// A product has 64 rows. With more queries than that, each group takes 64 of them, and any past the
// tile are thrown away. With fewer, the product is transposed, and the groups divide its channels,
// or its queries if one panel holds every channel.
#pragma once

#include "sm90/sum_turns.cuh"
#include "sm90/wgmma.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct DqShare {
  static constexpr int kTileQ = Config::kTileQ, kHeadDim = Config::kHeadDim;
  static constexpr bool kTransposed = kTileQ <= 64, kDividesChannels = kHeadDim > kPanelCols;
  static constexpr int kCols = !kTransposed ? kHeadDim : kDividesChannels ? kTileQ : kTileQ / 2;
  static_assert(kHeadDim <= 2 * kPanelCols);

  const int warp;
  Fragment<kCols> dq;

  template <class Exchange, class Keys>
  JF_INLINE void start(const Exchange& d_scores, const Keys& k) {
    const int group = warp / kGroupWarps;
    if constexpr (kTransposed) {
      start_product<Config::kTileKv, kOverwrite>(dq,
                                                 k.summed_along_rows(kDividesChannels ? group : 0),
                                                 d_scores.summed_along_rows(first_col()));
    } else {
      start_product<Config::kTileKv, kOverwrite>(dq, d_scores.summed_along_rows(64 * group),
                                                 k.summed_along_rows());
    }
  }

  // The sums lie in register order, so every access is contiguous.
  JF_INLINE void deliver(const BackwardScratch& scratch, Turn turn,
                         const DqTarget<Config>& target) const {
    constexpr int kRows = kTransposed ? kHeadDim : kTileQ;
    if (kRows % 64 != 0 && first_row() >= kRows) return;
    const int offset = first_row() * (kTransposed ? kTileQ : kHeadDim) + 16 * first_col();
    float* const start = QueryTileScratch<Config>{scratch, turn.scratch_index}.sums() + offset;
    float4* const sums = reinterpret_cast<float4*>(start) + lane_index();
    if (!Config::kSumsDq || turn.is_last) {
      finish(sums, Config::kSumsDq && !turn.is_first, target);
    } else if (turn.is_first) {
      JF_UNROLL for (int i = 0; i < dq.kSize; i += 4)
        __stcg(sums + 8 * i, dq.four(i));
    } else {
      JF_UNROLL for (int i = 0; i < dq.kSize; i += 4)
        add_to_global(sums + 8 * i, dq.four(i));
    }
  }

 private:
  JF_INLINE int first_row() const {
    return 16 * (kTransposed && !kDividesChannels ? warp % kGroupWarps : warp);
  }
  JF_INLINE int first_col() const {
    return kTransposed && !kDividesChannels ? warp / kGroupWarps * kCols : 0;
  }

  JF_INLINE void finish(const float4* sums, bool has_sums, const DqTarget<Config>& target) const {
    Fragment<kCols> total = dq;
    if (has_sums) {
      JF_UNROLL for (int i = 0; i < dq.kSize; i += 4)
        total.add_four(i, __ldcg(sums + 8 * i));
    }
    if (Config::kAppliesScale) total.scale(target.scale);
    if constexpr (kTransposed) {
      store_channels<kHeadDim>(total, target.rows, target.first_query + first_col(), first_row());
    } else {
      store_tokens(total, target.rows, target.first_query + first_row());
    }
  }
};

}  // namespace jaxflash::sm90
