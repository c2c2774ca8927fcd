// The backward step for head sizes up to 128. Each group owns 64 keys and all their channels.
//
// Scores are computed transposed, so that probs and d_scores are left operands in registers:
//   scores^T = k q^T          d_probs^T = v d_out^T
//   dv += probs^T d_out       dk += d_scores^T q
//   dq^T = k^T d_scores^T     over both groups' keys, so d_scores goes through shared memory
// The groups divide dq by channels, or by queries if one panel holds every channel.
#pragma once

#include "sm90/dq_writer.cuh"

namespace jaxflash::sm90 {

template <class Config>
using NarrowShared = BackwardShared<Config, MatrixTile<Config::kTileKv, Config::kTileQ>>;

template <class Config>
struct NarrowGroup {
  using Element = typename Config::Element;
  static constexpr int kTileQ = Config::kTileQ;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  static constexpr bool kDividesQueries = kHeadDim <= kPanelCols;
  static constexpr int kDqQueries = kDividesQueries ? kTileQ / 2 : kTileQ;
  static_assert(Config::kTileKv == 64 * kBackwardGroups && kHeadDim <= 2 * kPanelCols);

  NarrowShared<Config>& shared;
  const int warp;
  const int group = warp / kGroupWarps;
  Fragment<kHeadDim> dk;
  Fragment<kValueDim> dv;
  PackedFragment<Element, ceil_div(kHeadDim, 16) * 16> keys;
  PackedFragment<Element, ceil_div(kValueDim, 16) * 16> values;

  JF_INLINE void clear() { dk.clear(), dv.clear(); }

  JF_INLINE void begin() {
    if constexpr (Config::kHeld & 1) shared.v[0].load(values, 16 * warp);
    if constexpr (Config::kHeld & 2) shared.k[0].load(keys, 16 * warp);
  }

  JF_INLINE void run(const BackwardStep<Config>& step, DqWriter<Config>& dq_writer) {
    const u32 count = step.count;
    const auto& q = shared.q[shared.q_ring.stage(count)];
    const auto& terms = shared.terms[shared.q_ring.stage(count)];
    const auto& d_out = shared.d_out[shared.d_out_ring.stage(count)];
    auto& exchange = shared.exchange[count % 2];
    Fragment<kTileQ> scores, d_scores;
    PackedFragment<Element, kTileQ> probs, packed_d_scores;

    shared.q_ring.wait(count);
    if constexpr (Config::kHeld & 2)
      start_product<kHeadDim, kOverwrite>(scores, keys, q.summed_along_columns());
    else
    start_product<kHeadDim, kOverwrite>(scores, shared.k[0].summed_along_columns(64 * group),
                                        q.summed_along_columns());
    shared.d_out_ring.wait(count);
    if constexpr (Config::kHeld & 1)
      start_product<kValueDim, kOverwrite>(d_scores, values, d_out.summed_along_columns());
    else
    start_product<kValueDim, kOverwrite>(d_scores, shared.v[0].summed_along_columns(64 * group),
                                         d_out.summed_along_columns());
    if (Config::kPassAt == 0) dq_writer.pass_turn();

    await_products<1>(scores);
    apply_rewrite(scores, step.score);
    if (!Config::kLateWait) apply_mask<true>(scores, step.mask, step.first_query, step.first_key + 16 * warp, -infinity());
    terms.template to_probabilities<true>(scores, step.score.factor(), 0);
    if (Config::kLateWait) apply_mask<true>(scores, step.mask, step.first_query, step.first_key + 16 * warp, 0.f);
    if constexpr (Config::kEarlyDv) {
      probs.pack(scores);
      start_product<kTileQ, kAdd>(dv, probs, d_out.summed_along_rows());
      await_products<1>(d_scores);
    } else {
      pin(scores);
      await_products<0>(d_scores);
    }
    shared.v_ring.release(step.key_use, step.is_last);
    if constexpr (Config::kEarlyDv == 2) probs.unpack(scores);
    terms.template to_score_gradients<true>(d_scores, scores, 0);
    if constexpr (!Config::kEarlyDv) probs.pack(scores);
    packed_d_scores.pack(d_scores);
    exchange.store(packed_d_scores, 16 * warp, 0);
    shared.send_exchange(count);
    if constexpr (!Config::kEarlyDv) start_product<kTileQ, kAdd>(dv, probs, d_out.summed_along_rows());

    const int panel = kDividesQueries ? 0 : group;
    const int first_query = kDividesQueries ? group * kDqQueries : 0;
    Fragment<kDqQueries> dq;
    if constexpr (Config::kDqLast) start_product<kTileQ, kAdd>(dk, packed_d_scores, q.summed_along_rows());
    shared.await_exchange(count);
    start_product<Config::kTileKv, kOverwrite>(dq, shared.k[0].summed_along_rows(panel),
                                               exchange.summed_along_rows(first_query));
    if constexpr (Config::kDqLast) {
      await_products<1>(dv, dk, probs, packed_d_scores);
      shared.d_out_ring.release(count);
      shared.q_ring.release(count);
      if (Config::kPassAt == 1) dq_writer.pass_turn();
      dq_writer.await_turn(step);
      await_products<0>(dq);
    } else {
      await_products<1>(dv, probs);
      shared.d_out_ring.release(count);
      start_product<kTileQ, kAdd>(dk, packed_d_scores, q.summed_along_rows());
      if (Config::kPassAt == 1) dq_writer.pass_turn();
      dq_writer.await_turn(step);
      await_products<1>(dq);
    }
    shared.k_ring.release(step.key_use, step.is_last);
    dq_writer.add(dq, step, kPanelCols * panel + warp % kGroupWarps * 16, first_query);
    if constexpr (!Config::kDqLast) {
      await_products<0>(dk, packed_d_scores);
      shared.q_ring.release(count);
    }
  }

  template <class T>
  JF_INLINE void write(Rows<T> dk_rows, Rows<T> dv_rows, int first_key, float scale) {
    store_tokens(dv, dv_rows, first_key + 16 * warp);
    dk.scale(scale);
    store_tokens(dk, dk_rows, first_key + 16 * warp);
  }
};

}  // namespace jaxflash::sm90
