// The backward step for wide heads whose dq is left to query_gradient.cuh. Both groups take the
// same 64 keys, and each holds one whole gradient:
//
//   group 0   scores^T = k q^T          dv += probs^T d_out
//   group 1   d_probs^T = v d_out^T     dk += d_scores^T q
//
// Group 0 hands its weights to group 1 through shared memory, in float32. So each one's arithmetic
// runs under a product of the other, and the second products have their left operands in registers.
#pragma once

#include "core/store.cuh"
#include "sm90/backward/step.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct RelayedWeights {
  static constexpr int kWriters = kGroupThreads, kReadingWarps = kGroupWarps;
  float4 fours[Config::kTileQ / 8][kGroupThreads];
};

template <class Config>
using RelayShared = BackwardShared<Config, RelayedWeights<Config>>;

template <class Config, int kGroup>
struct RelayGroup {
  static constexpr int kTileQ = Config::kTileQ;
  static_assert(Config::kTileKv == 64 && Config::kExchanges == 1);
  static_assert(!(Config::kFindsDq || Config::kHasDropout || Config::kHasFunction));
  using Step = BackwardStep<Config, RelayShared<Config>, true, kTileQ>;
  using Packed = PackedFragment<typename Config::Element, kTileQ>;

  const BackwardParams& params;
  RelayShared<Config>& shared;
  const int warp;
  const int warp_key = warp % kGroupWarps * 16;
  u32 count = 0, key_use = 0;  // steps and key tiles before the present ones
  Fragment<kGroup == 0 ? Config::kValueDim : Config::kHeadDim> sums;

  JF_INLINE void start() {}
  JF_INLINE void clear() { sums.clear(); }
  JF_INLINE void end_item() {}
  JF_INLINE void finish() {}

  // Returns whether this was the keys' last step.
  JF_INLINE bool run(const BackwardWork<Config>& work) {
    shared.q_ring.wait(count);
    Step step = {params, shared, work, count, warp, {0, warp_key}};
    const TermsOfColumns<kTileQ> terms = {shared.terms[shared.q_ring.stage(count)]};
    if constexpr (kGroup == 0) {
      add_to_dv(step, {terms});
    } else {
      add_to_dk(step, terms);
    }
    ++count;
    return step.tile.is_last();
  }

  template <class T>
  JF_INLINE void write(Rows<T> dk_rows, Rows<T> dv_rows, int first_key, float scale, float) {
    if (kGroup == 1) sums.scale(scale);
    store_tokens_by_fours(sums, kGroup == 0 ? dv_rows : dk_rows, first_key + warp_key);
  }

 private:
  JF_INLINE float4& relayed(int i) const {
    return shared.exchange[0].fours[i / 4][threadIdx.x % kGroupThreads];
  }

  JF_INLINE void release_keys(const Step& step) {
    shared.k_ring.release(key_use, step.tile.is_last());
    shared.v_ring.release(0, step.tile.is_last());
  }

  JF_INLINE void add_to_dv(Step& step, HeldTerms<kTileQ> terms) {
    Fragment<kTileQ> scores;
    terms.hold_offsets();
    Barrier& relayed_all = shared.exchange_ring.acquire(count);
    start_product<Config::kHeadDim, kOverwrite>(scores, shared.keys(key_use).summed_along_columns(),
                                                shared.queries(count).summed_along_columns());
    step.prepare();
    shared.d_out_ring.wait(count);
    await_products<0>(scores);
    release_keys(step);
    step.find_probabilities(scores, terms);
    Packed probs;
    probs.pack(scores);
    step.gradient.pull_back_to_products(scores);
    JF_UNROLL for (int i = 0; i < scores.kSize; i += 4)
      relayed(i) = scores.four(i);
    relayed_all.arrive();
    start_product<kTileQ, kAdd>(sums, probs, shared.gradients(count).summed_along_rows());
    shared.q_ring.release(count);
    await_products<0>(sums, probs);
    shared.d_out_ring.release(count);
  }

  JF_INLINE void add_to_dk(Step& step, const TermsOfColumns<kTileQ>& terms) {
    Fragment<kTileQ> d_scores, weights;
    shared.d_out_ring.wait(count);
    start_product<Config::kValueDim, kOverwrite>(d_scores, shared.v[0].summed_along_columns(),
                                                 shared.gradients(count).summed_along_columns());
    shared.bias.skip(shared.bias_ring, count);
    await_products<0>(d_scores);
    release_keys(step);
    shared.d_out_ring.release(count);
    shared.exchange_ring.wait(count);
    JF_UNROLL for (int i = 0; i < weights.kSize; i += 4)
      weights.set_four(i, relayed(i));
    step.gradient.to_score_gradients(d_scores, weights, terms);
    Packed packed;
    packed.pack(d_scores);
    start_product<kTileQ, kAdd>(sums, packed, shared.queries(count).summed_along_rows());
    shared.exchange_ring.release(count);  // only now, so that the next scores follow this product
    await_products<0>(sums, packed);
    shared.q_ring.release(count);
  }
};

struct RelayStep {
  static constexpr bool kGroupsDiffer = true, kLeavesFence = false;
  template <class Config>
  using Shared = RelayShared<Config>;
  template <class Config, int kGroup>
  using Group = RelayGroup<Config, kGroup>;
};

}  // namespace jaxflash::sm90
