// The backward step for head sizes above 128, where one group cannot hold 64 keys' dk and dv.
//
// Each group computes the scores of half the keys, and shares them through shared memory:
//   scores = q k^T            d_probs = d_out v^T
// Then each takes every other panel of 64 channels, over all the keys:
//   dv^T += d_out^T probs     dk^T += q^T d_scores
// dq is left to query_gradient.cuh, since so few keys would add to it too often.
#pragma once

#include "sm90/backward_step.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct WideExchange {
  MatrixTile<typename Config::Element, Config::kTileQ, Config::kTileKv> probs, d_scores;
};

template <class Config>
using WideShared = BackwardShared<Config, WideExchange<Config>>;

// Panels kFirst, kFirst + 2 and so on of a gradient with kChannels channels: two, one or none.
template <int kChannels, int kFirst, int kKeys>
struct OwnPanels {
  static constexpr int kCount = (ceil_div(kChannels, kPanelCols) - kFirst + 1) / 2;
  Fragment<kKeys> panels[greater(kCount, 1)];

  JF_INLINE void clear() {
    JF_UNROLL for (int i = 0; i < kCount; ++i)
      panels[i].clear();
  }

  template <int kQueries, class Tile, class Weights>
  JF_INLINE void start_adding(const Tile& tile, const Weights& weights) {
    JF_UNROLL for (int i = 0; i < kCount; ++i) {
      start_product<kQueries, kAdd>(panels[i], tile.summed_along_rows(kFirst + 2 * i),
                                    weights.summed_along_rows());
    }
  }

  template <class T>
  JF_INLINE void write(Rows<T> rows, int first_key, int warp_channel, float scale) {
    JF_UNROLL for (int i = 0; i < kCount; ++i) {
      panels[i].scale(scale);
      store_channels<kChannels>(panels[i], rows, first_key,
                                (kFirst + 2 * i) * kPanelCols + warp_channel);
    }
  }
};

template <int kChannels, int kFirst, int kKeys>
JF_INLINE void pin(OwnPanels<kChannels, kFirst, kKeys>& own) {
  JF_UNROLL for (int i = 0; i < own.kCount; ++i)
    pin(own.panels[i]);
}

template <class Config, int kGroup>
struct WideGroup {
  using Element = typename Config::Element;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv, kOwnKeys = kTileKv / 2;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  static_assert(!Config::kFindsDq && kTileQ == 64 && kHeadDim <= 4 * kPanelCols);

  using Step = BackwardStep<Config, WideShared<Config>, false, kOwnKeys>;

  const BackwardParams& params;
  WideShared<Config>& shared;
  const int warp;
  const int warp_row = warp % kGroupWarps * 16;
  // With an odd number of panels, each group has the larger share of one gradient.
  OwnPanels<kHeadDim, 1 - kGroup, kTileKv> dk;
  OwnPanels<kValueDim, kGroup, kTileKv> dv;

  JF_INLINE void clear() { dk.clear(), dv.clear(); }

  JF_INLINE void share_scores(Step& step) {
    const u32 count = step.count;
    const auto& q = shared.q[shared.q_ring.stage(count)];
    const TermsOfRows terms(shared.terms[shared.q_ring.stage(count)], warp_row);
    const auto& d_out = shared.d_out[shared.d_out_ring.stage(count)];
    auto& exchange = shared.exchange[count % 2];
    constexpr int kFirstKey = kGroup * kOwnKeys;
    Fragment<kOwnKeys> scores, d_scores;
    PackedFragment<Element, kOwnKeys> packed;

    start_product<kHeadDim, kOverwrite>(scores, q.summed_along_columns(),
                                        shared.k[0].summed_along_columns(kFirstKey));
    shared.d_out_ring.wait(count);
    start_product<kValueDim, kOverwrite>(d_scores, d_out.summed_along_columns(),
                                         shared.v[0].summed_along_columns(kFirstKey));
    step.prepare();

    await_products<1>(scores);
    shared.k_ring.release(0, step.tile.is_last());
    step.find_probabilities(scores, terms);
    Fragment<kOwnKeys> kept = scores;
    step.scorer.drop(kept);
    packed.pack(kept);
    exchange.probs.store(packed, warp_row, kFirstKey);

    await_products<0>(d_scores);
    shared.v_ring.release(0, step.tile.is_last());
    step.find_gradients(d_scores, scores, terms);
    packed.pack(d_scores);
    exchange.d_scores.store(packed, warp_row, kFirstKey);
    shared.send_exchange(count);
  }

  // Returns whether this was the keys' last step.
  JF_INLINE bool run(const BackwardWork<Config>& work, u32 count) {
    shared.q_ring.wait(count);
    Step step = {params, shared, work, count, warp, {warp_row, kGroup * kOwnKeys}};
    share_scores(step);
    const auto& exchange = shared.exchange[count % 2];
    const auto& q = shared.q[shared.q_ring.stage(count)];
    const auto& d_out = shared.d_out[shared.d_out_ring.stage(count)];
    shared.await_exchange(count);
    dv.template start_adding<kTileQ>(d_out, exchange.probs);
    dk.template start_adding<kTileQ>(q, exchange.d_scores);
    await_products<decltype(dk)::kCount>(dv);
    shared.d_out_ring.release(count);
    await_products<0>(dk);
    shared.q_ring.release(count);
    return step.tile.is_last();
  }

  template <class T>
  JF_INLINE void write(Rows<T> dk_rows, Rows<T> dv_rows, int first_key, float scale, float gain) {
    dv.write(dv_rows, first_key, warp_row, Config::kHasDropout ? gain : 1.f);
    dk.write(dk_rows, first_key, warp_row, scale);
  }
};

}  // namespace jaxflash::sm90
