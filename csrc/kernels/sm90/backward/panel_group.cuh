// What the steps of wide.cuh and few_keys.cuh do alike. The groups share their weights through
// shared memory. Then each takes every other panel of 64 channels, over all the keys:
//
//   dv^T += d_out^T probs     dk^T += q^T d_scores
#pragma once

#include "core/store.cuh"
#include "sm90/backward/step.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct PanelExchange : AmongAllWarps<Config> {
  MatrixTile<typename Config::Element, Config::kTileQ, Config::kTileKv> probs, d_scores;
};

template <class Config>
using PanelShared = BackwardShared<Config, PanelExchange<Config>>;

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

  // Within a group of products that the caller begins and commits.
  template <int kQueries, class Tile, class Weights, class Before>
  JF_INLINE void issue(const Tile& tile, const Weights& weights, Before before) {
    JF_UNROLL for (int i = 0; i < kCount; ++i) {
      issue_product<kQueries, kAdd>(panels[i], tile.summed_along_rows(kFirst + 2 * i),
                                    weights.summed_along_rows(), before);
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

// A group that takes panels of dk and dv, however the scores are divided.
template <class Config, int kGroup>
struct PanelGroup {
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  static_assert(Config::kKeyStages == 1 && kHeadDim <= 4 * kPanelCols);
  template <int kCols>
  using Packed = PackedFragment<typename Config::Element, kCols>;

  const BackwardParams& params;
  PanelShared<Config>& shared;
  const int warp;
  const int warp_row = warp % kGroupWarps * 16;
  u32 count = 0, key_use = 0;  // steps and key tiles before the present ones
  // With an odd number of panels, each group has the larger share of one gradient.
  OwnPanels<kHeadDim, 1 - kGroup, kTileKv> dk;
  OwnPanels<kValueDim, kGroup, kTileKv> dv;

  JF_INLINE void start() {}
  JF_INLINE void end_item() {}
  JF_INLINE void finish() {}
  JF_INLINE void clear() { dk.clear(), dv.clear(); }

  template <class Step, int kCols>
  JF_INLINE void share_probabilities(Step& step, const TermsOfRows& terms, Fragment<kCols>& probs,
                                     Fragment<kCols>& d_probs) {
    const int first_query = kTileQ > 64 ? 64 * kGroup : 0, first_key = step.within.key;
    start_product<kHeadDim, kOverwrite>(probs,
                                        shared.queries(count).summed_along_columns(first_query),
                                        shared.k[0].summed_along_columns(first_key));
    shared.d_out_ring.wait(count);
    start_product<kValueDim, kOverwrite>(d_probs,
                                         shared.gradients(count).summed_along_columns(first_query),
                                         shared.v[0].summed_along_columns(first_key));
    step.prepare();

    await_products<1>(probs);
    if (!Config::kFindsDq) shared.k_ring.release(0, step.tile.is_last());
    step.find_probabilities(probs, terms);
    Fragment<kCols> kept = probs;
    step.gradient.drop(kept);
    Packed<kCols> packed;
    packed.pack(kept);
    shared.exchange_of(count).probs.store(packed, step.within.query, first_key);

    await_products<0>(d_probs);
    shared.v_ring.release(0, step.tile.is_last());
  }

  template <class Step, int kCols>
  JF_INLINE Packed<kCols> share_gradients(const Step& step, const Fragment<kCols>& d_scores) {
    Packed<kCols> packed;
    packed.pack(d_scores);
    shared.exchange_of(count).d_scores.store(packed, step.within.query, step.within.key);
    fence_for_async_reads();
    shared.announce_exchange(count);
    return packed;
  }

  // Ends the step. meanwhile() runs under dv's products.
  template <class Meanwhile>
  JF_INLINE void add_shared(Meanwhile meanwhile) {
    const auto& exchange = shared.exchange_of(count);
    shared.exchange_ring.wait(count);
    dv.template start_adding<kTileQ>(shared.gradients(count), exchange.probs);
    meanwhile();
    dk.template start_adding<kTileQ>(shared.queries(count), exchange.d_scores);
    await_products<decltype(dk)::kCount>(dv);
    shared.d_out_ring.release(count);
    await_products<0>(dk);
    shared.q_ring.release(count++);
  }

  template <class T>
  JF_INLINE void write(Rows<T> dk_rows, Rows<T> dv_rows, int first_key, float scale, float gain) {
    dv.write(dv_rows, first_key, warp_row, Config::kHasDropout ? gain : 1.f);
    // Always true, but without it ptxas would mix the two, and spill.
    if (gridDim.y > 0) dk.write(dk_rows, first_key, warp_row, scale);
  }
};

struct PanelStep {
  static constexpr bool kGroupsDiffer = true, kLeavesFence = false;
  template <class Config>
  using Shared = PanelShared<Config>;
};

}  // namespace jaxflash::sm90
