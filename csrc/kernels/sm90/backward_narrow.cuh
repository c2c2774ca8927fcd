// The backward step for heads so narrow that each group can own 64 keys and all their channels.
//
// Scores are computed transposed, so that probs and d_scores are left operands in registers:
//   scores^T = k q^T          d_probs^T = v d_out^T
//   dv += probs^T d_out       dk += d_scores^T q
// The groups take turns at the arithmetic between the two lines, so group 0 runs half a step ahead,
// and one's products keep the tensor cores busy meanwhile.
//
// dq sums over both groups' keys, so d_scores goes through shared memory. Group 0 would have to
// wait for that, and so computes its share a step late. Without Config::kFindsDq, dq is left to
// query_gradient.cuh.
#pragma once

#include "sm90/backward_step.cuh"
#include "sm90/dq_share.cuh"

namespace jaxflash::sm90 {

template <class Config, bool kIsNeeded = Config::kFindsDq>
struct NarrowExchange : MatrixTile<typename Config::Element, Config::kTileKv, Config::kTileQ> {};
template <class Config>
struct NarrowExchange<Config, false> {};

template <class Config>
using NarrowShared = BackwardShared<Config, NarrowExchange<Config>>;

template <class Config>
struct NarrowGroup {
  static constexpr int kTileQ = Config::kTileQ;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  static_assert(Config::kTileKv == 64 * kBackwardGroups);
  using Step = BackwardStep<Config, NarrowShared<Config>, true, kTileQ>;
  using Packed = PackedFragment<typename Config::Element, kTileQ>;

  const BackwardParams& params;
  NarrowShared<Config>& shared;
  const int warp;
  const Turns<kBackwardGroups> turns = {warp / kGroupWarps};
  u32 count = 0, key_use = 0;  // steps and key tiles before the present ones
  bool owes_dq = false;        // of the step before
  float owed_slope = 0.f;
  Fragment<kHeadDim> dk;
  Fragment<kValueDim> dv;

  JF_INLINE void start() { turns.start(); }
  JF_INLINE void clear() { dk.clear(), dv.clear(); }

  JF_INLINE void find_scores(Step& step, Packed& probs, Packed& packed_d_scores) {
    const TermsOfColumns<kTileQ> terms = {shared.terms[shared.q_ring.stage(count)]};
    Fragment<kTileQ> scores, d_scores;
    start_product<kHeadDim, kOverwrite>(scores,
                                        shared.keys(key_use).summed_along_columns(64 * turns.group),
                                        shared.queries(count).summed_along_columns());
    shared.d_out_ring.wait(count);
    start_product<kValueDim, kOverwrite>(d_scores,
                                         shared.v[0].summed_along_columns(64 * turns.group),
                                         shared.gradients(count).summed_along_columns());
    step.prepare();

    await_products<1>(scores);
    turns.wait();
    if (!Config::kFindsDq) shared.k_ring.release(key_use, step.tile.is_last());
    step.find_probabilities(scores, terms);
    pin(scores);

    await_products<0>(d_scores);
    shared.v_ring.release(0, step.tile.is_last());
    step.find_gradients(d_scores, scores, terms);
    step.scorer.drop(scores);
    probs.pack(scores);
    packed_d_scores.pack(d_scores);
  }

  // Returns whether this was the keys' last step.
  JF_INLINE bool run(const BackwardWork<Config>& work, bool is_first) {
    shared.q_ring.wait(count);
    Step step = {params, shared, work, count, warp, {0, 16 * warp}};
    Packed probs, d_scores;
    find_scores(step, probs, d_scores);
    const auto start_dv = [&] {
      start_product<kTileQ, kAdd>(dv, probs, shared.gradients(count).summed_along_rows());
    };
    const auto start_dk = [&] {
      start_product<kTileQ, kAdd>(dk, d_scores, shared.queries(count).summed_along_rows());
    };

    if constexpr (Config::kFindsDq) {
      shared.exchange[count % 2].store(d_scores, 16 * warp, 0);
      shared.send_exchange(count);
      turns.pass();
      // dq goes first, so that the other two hide its additions. A branch around a product would
      // serialise them all, so it runs even when nothing is owed.
      const bool is_late = turns.group == 0, has_dq = owes_dq || !is_late;
      const u32 dq_step = count - is_late, dq_keys = key_use - (is_late && is_first);
      DqShare<Config> share = {warp};
      if (has_dq) shared.await_exchange(dq_step);
      share.start(shared.exchange[dq_step % 2], shared.keys(dq_keys));
      start_dv();
      start_dk();
      Turn turn;
      if (has_dq) turn = shared.turns.begin(dq_step);
      await_products<2>(share.dq);
      shared.k_ring.release(dq_keys, is_late ? is_first && owes_dq : step.tile.is_last());
      if (has_dq) deliver(share, turn, dq_step, is_late ? owed_slope : step.d_slope);
      owes_dq = is_late, owed_slope = step.d_slope;
    } else {
      start_dv();
      turns.pass();
      start_dk();
    }
    await_products<0>(dv, dk, probs, d_scores);
    shared.d_out_ring.release(count);
    shared.q_ring.release(count++);
    return step.tile.is_last();
  }

  template <class T>
  JF_INLINE void write(Rows<T> dk_rows, Rows<T> dv_rows, int first_key, float scale, float gain) {
    if (Config::kHasDropout) dv.scale(gain);
    store_tokens(dv, dv_rows, first_key + 16 * warp);
    dk.scale(scale);
    store_tokens(dk, dk_rows, first_key + 16 * warp);
    if (Config::kKeyStages == 1) finish();  // or the next keys could not load
  }

  JF_INLINE void finish() {
    if constexpr (Config::kFindsDq) {
      if (!owes_dq) return;
      DqShare<Config> share = {warp};
      shared.await_exchange(count - 1);
      share.start(shared.exchange[(count - 1) % 2], shared.keys(key_use - 1));
      const Turn turn = shared.turns.begin(count - 1);
      await_products<0>(share.dq);
      shared.k_ring.release(key_use - 1);
      deliver(share, turn, count - 1, owed_slope);
      owes_dq = false;
    }
  }

  JF_INLINE void deliver(const DqShare<Config>& share, Turn turn, u32 step, float d_slope) {
    static_assert(Config::kSlopeSums == kBackwardWarps);
    share.deliver(params.scratch, turn, shared.turns.target(step));
    if (Config::kFindsSlopes)
      QueryTileScratch<Config>{params.scratch, turn.scratch_index}.add_slope_sum(d_slope, warp);
    shared.turns.end(step);
  }
};

}  // namespace jaxflash::sm90
