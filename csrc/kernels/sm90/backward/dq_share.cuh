// What one warp of the backward computes of a step's dq = d_scores k, and where that goes.
//
// A product has 64 rows. With more queries than that, each group takes 64 of them, and any past the
// tile are thrown away. With fewer, the product is transposed, and the groups divide its channels,
// or its queries if one panel holds every channel. They divide a third panel by queries too.
#pragma once

#include "core/store.cuh"
#include "sm90/backward/sum_turns.cuh"
#include "sm90/wgmma.cuh"

namespace jaxflash::sm90 {

// Where a warp's share goes in any turn but the last.
struct Additions {
  float4* sums;
  bool stores, adds;
};

template <class Config, bool kIsThirdPanel>
struct DqPart {
  static constexpr int kTileQ = Config::kTileQ, kHeadDim = Config::kHeadDim;
  static constexpr bool kTransposed = kTileQ <= 64;
  static constexpr bool kDividesChannels = kHeadDim > kPanelCols && !kIsThirdPanel;
  static constexpr int kCols = !kTransposed ? kHeadDim : kDividesChannels ? kTileQ : kTileQ / 2;
  static_assert(kHeadDim <= (kTransposed ? 3 : 2) * kPanelCols);

  const BackwardScratch& scratch;
  const int warp;
  Fragment<kCols> dq;

  // d_scores(n) is the operand from query n on.
  template <class FromQuery, class Keys>
  JF_INLINE void issue(FromQuery d_scores, const Keys& k) {
    const int group = warp / kGroupWarps;
    if constexpr (kTransposed) {
      issue_product<Config::kTileKv, kOverwrite>(
          dq, k.summed_along_rows(kDividesChannels ? group : 2 * kIsThirdPanel),
          d_scores(first_col()));
    } else {
      issue_product<Config::kTileKv, kOverwrite>(dq, d_scores(64 * group), k.summed_along_rows());
    }
  }

  JF_INLINE float4* sums(Turn turn) const {
    return reinterpret_cast<float4*>(QueryTileScratch<Config>{scratch, turn.scratch_index}.sums()) +
           offset();
  }

  // Makes one of `parts` nearly equal parts of the additions.
  JF_INLINE void add(Additions to, int part = 0, int parts = 1) const {
    constexpr int kCount = decltype(dq)::kSize / 4;
    JF_UNROLL for (int n = 0; n < kCount; ++n) {
      if (n * parts / kCount == part)
        store_or_add(to.sums + 32 * n, dq.four(4 * n), to.stores && has_rows(),
                     to.adds && has_rows());
    }
  }

  JF_INLINE void write(Turn turn, SumTurns<Config>& turns, u32 step) const {
    Fragment<kCols> total = dq;
    if (Config::kFetchesSums && !turn.is_first) {
      turns.fetched.wait(turn.fetches);
      if (has_rows()) {
        JF_UNROLL for (int i = 0; i < dq.kSize; i += 4)
          total.add_four(i, turns.sums[offset() + 8 * i]);
      }
      turns.fetched.release(0);
    }
    if (!has_rows()) return;
    if (Config::kSumsDq && !Config::kFetchesSums && !turn.is_first) {
      JF_UNROLL for (int i = 0; i < dq.kSize; i += 4)
        total.add_four(i, __ldcg(sums(turn) + 8 * i));
    }
    const DqTarget<Config>& target = turns.target(step);
    if (Config::kAppliesScale) total.scale(target.scale);
    if constexpr (kTransposed) {
      store_channels<kHeadDim>(total, target.rows, target.first_query + first_col(), first_row());
    } else {
      store_tokens(total, target.rows, target.first_query + first_row());
    }
  }

  // Of the warp's sums. They lie in register order, so every access is contiguous.
  JF_INLINE int start() const {
    return first_row() * (kTransposed ? kTileQ : kHeadDim) / 4 + 4 * first_col();
  }

 private:
  JF_INLINE int first_row() const {
    return 16 * (kTransposed && !kDividesChannels ? warp % kGroupWarps : warp) +
           2 * kPanelCols * kIsThirdPanel;
  }
  JF_INLINE int first_col() const {
    return kTransposed && !kDividesChannels ? warp / kGroupWarps * kCols : 0;
  }

  JF_INLINE bool has_rows() const {
    constexpr int kRows = kTransposed ? kHeadDim : kTileQ;
    return kRows % 64 == 0 || first_row() < kRows;
  }

  JF_INLINE int offset() const { return start() + fresh_lane_index(); }
};

template <class Config>
struct DqShare {
  static constexpr bool kHasThird = Config::kHeadDim > 2 * kPanelCols;
  static_assert(!(kHasThird && Config::kFetchesSums));
  DqPart<Config, false> first;
  DqPart<Config, true> third;

  JF_INLINE DqShare(const BackwardScratch& scratch, int warp)
      : first{scratch, warp}, third{scratch, warp} {}

  template <class FromQuery, class Keys>
  JF_INLINE void start(FromQuery d_scores, const Keys& k) {
    begin_products();
    first.issue(d_scores, k);
    if constexpr (kHasThird) third.issue(d_scores, k);
    commit_products();
  }

  JF_INLINE Additions additions(Turn turn, bool is_owed = true) const {
    const bool has_any = is_owed && !writes(turn);
    return {first.sums(turn), has_any && turn.is_first, has_any && !turn.is_first};
  }
  JF_INLINE Additions of_third(Additions to) const {
    return {to.sums + (third.start() - first.start()), to.stores, to.adds};
  }
  JF_INLINE void add(Additions to, int part = 0, int parts = 1) const {
    first.add(to, part, parts);
    if constexpr (kHasThird) third.add(of_third(to), part, parts);
  }

  static JF_INLINE bool writes(Turn turn) { return !Config::kSumsDq || turn.is_last; }
  JF_INLINE void write(Turn turn, SumTurns<Config>& turns, u32 step) const {
    first.write(turn, turns, step);
    if constexpr (kHasThird) third.write(turn, turns, step);
  }
};

template <class Config>
JF_INLINE void pin(DqShare<Config>& share) {
  pin(share.first.dq);
  if constexpr (DqShare<Config>::kHasThird) pin(share.third.dq);
}

}  // namespace jaxflash::sm90
