// The backward step for head sizes up to 128. Each group owns 64 keys and all their channels.
//
// Scores are computed transposed, so that probs and d_scores are left operands in registers:
//   scores^T = k q^T          d_probs^T = v d_out^T
//   dv += probs^T d_out       dk += d_scores^T q
//   dq^T = k^T d_scores^T     over both groups' keys, so d_scores goes through shared memory
// The groups divide dq by channels, or by queries if one panel holds every channel. Without
// Config::kFindsDq, they leave it to query_gradient.cuh and never meet.
#pragma once

#include "sm90/backward_step.cuh"

namespace jaxflash::sm90 {

template <class Config, bool kIsNeeded = Config::kFindsDq>
struct NarrowExchange : MatrixTile<typename Config::Element, Config::kTileKv, Config::kTileQ> {};
template <class Config>
struct NarrowExchange<Config, false> {};

template <class Config>
using NarrowShared = BackwardShared<Config, NarrowExchange<Config>>;

template <class Config>
struct NarrowGroup {
  using Element = typename Config::Element;
  static constexpr int kTileQ = Config::kTileQ;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  static constexpr bool kDividesQueries = kHeadDim <= kPanelCols;
  static constexpr int kDqQueries = kDividesQueries ? kTileQ / 2 : kTileQ;
  // Reading delta then hides under the scores' product, if that is long enough.
  static constexpr bool kStartsAtDelta =
      kHeadDim > kPanelCols&& Element::kTerms == 1 && !Config::kHasDropout && !Config::kHasFunction;
  static_assert(Config::kTileKv == 64 * kBackwardGroups && kHeadDim <= 2 * kPanelCols);

  const BackwardParams& params;
  NarrowShared<Config>& shared;
  const int warp;
  const int group = warp / kGroupWarps;
  Fragment<kHeadDim> dk;
  Fragment<kValueDim> dv;

  JF_INLINE void clear() { dk.clear(), dv.clear(); }

  // Returns whether this was the keys' last step.
  JF_INLINE bool run(const BackwardWork<Config>& work, u32 count) {
    const auto& q = shared.q[shared.q_ring.stage(count)];
    const auto& d_out = shared.d_out[shared.d_out_ring.stage(count)];
    auto& exchange = shared.exchange[count % 2];
    Fragment<kTileQ> scores, d_scores;
    PackedFragment<Element, kTileQ> probs, packed_d_scores;

    shared.q_ring.wait(count);
    BackwardStep<Config, NarrowShared<Config>, true, kTileQ> step = {
        params, shared, work, count, warp, {0, 16 * warp}};
    const TermsOfColumns<kTileQ> terms = {shared.terms[shared.q_ring.stage(count)]};
    start_product<kHeadDim, kOverwrite>(scores, shared.k[0].summed_along_columns(64 * group),
                                        q.summed_along_columns());
    shared.d_out_ring.wait(count);
    JF_UNROLL for (int i = 0; kStartsAtDelta && i < d_scores.kSize; ++i)
      d_scores[i] = terms.minus_delta(i);
    start_product<kValueDim, kStartsAtDelta ? kAdd : kOverwrite>(
        d_scores, shared.v[0].summed_along_columns(64 * group), d_out.summed_along_columns());
    step.prepare();

    await_products<1>(scores);
    if (!Config::kFindsDq) shared.k_ring.release(0, step.tile.is_last());
    step.find_probabilities(scores, terms);
    pin(scores);

    await_products<0>(d_scores);
    shared.v_ring.release(0, step.tile.is_last());
    if constexpr (kStartsAtDelta) {
      step.find_gradients(d_scores, scores, DeltaIncluded{});
    } else {
      step.find_gradients(d_scores, scores, terms);
    }
    step.scorer.drop(scores);
    probs.pack(scores);
    packed_d_scores.pack(d_scores);
    if constexpr (Config::kFindsDq) {
      exchange.store(packed_d_scores, 16 * warp, 0);
      shared.send_exchange(count);
    }
    start_product<kTileQ, kAdd>(dv, probs, d_out.summed_along_rows());

    // dq goes between the other two, so that dv hides the exchange and dk hides the additions.
    const int panel = kDividesQueries ? 0 : group;
    const int first_query = kDividesQueries ? group * kDqQueries : 0;
    Fragment<kDqQueries> dq;
    if constexpr (Config::kFindsDq) {
      shared.await_exchange(count);
      start_product<Config::kTileKv, kOverwrite>(dq, shared.k[0].summed_along_rows(panel),
                                                 exchange.summed_along_rows(first_query));
      await_products<1>(dv, probs);
      shared.d_out_ring.release(count);
    }
    start_product<kTileQ, kAdd>(dk, packed_d_scores, q.summed_along_rows());

    if constexpr (Config::kFindsDq) {
      step.begin_turn();
      await_products<1>(dq);
      shared.k_ring.release(0, step.tile.is_last());
      step.add_dq(dq, kPanelCols * panel + warp % kGroupWarps * 16, first_query);
      step.end_turn();
    } else {
      await_products<1>(dv, probs);
      shared.d_out_ring.release(count);
    }
    await_products<0>(dk, packed_d_scores);
    shared.q_ring.release(count);
    return step.tile.is_last();
  }

  template <class T>
  JF_INLINE void write(Rows<T> dk_rows, Rows<T> dv_rows, int first_key, float scale, float gain) {
    if (Config::kHasDropout) dv.scale(gain);
    store_tokens(dv, dv_rows, first_key + 16 * warp);
    dk.scale(scale);
    store_tokens(dk, dk_rows, first_key + 16 * warp);
  }
};

}  // namespace jaxflash::sm90
