// Hopper forward pass for latent attention with more than 256 values: out = softmax(q k^T) v, where
// v is the first channels of k.
//
// The output of 64 rows fills two groups' registers, so each sums half its channels. A third finds
// the weights. It holds most of the queries in registers, which leaves shared memory room for three
// tiles of keys: while one is scored and one is summed, a fourth group loads the next.
//
// The summing groups widen 8-bit keys two tiles ahead, while their products run. A remainder lacks
// the corrections of fine_output.cuh, so it serves only the gradient of sinks.
//
//   scoring group    scores of B | softmax of B | scores of C | softmax of C
//   summing groups               | A * values   |             | B * values
//
//   barriers   filled by              freed by
//   work, q    the claiming warp      as in forward.cuh
//   ring       the gathering warps    the summing groups, or for queries the scoring one
//   widened    the summing groups     nobody; only 8-bit keys pass it
//   scored     the scoring group      nobody, as the ring guards the stage's weights too
//   ends       the scoring group      the summing groups, once they have the rows' normalisers
#pragma once

#include "sm90/latent/loader.cuh"
#include "sm90/latent/widening.cuh"

namespace jaxflash::sm90 {

template <class Config>
class LatentScoring {
  using Element = typename Config::Element;
  using Work = QueryItem<Config>;
  using Shared = LatentShared<Config>;
  static constexpr int kKeys = Config::kTileKv, kHeld = Config::kHeldChannels;
  static constexpr int kFirstHeld = Shared::kFirstHeld;

 public:
  JF_INLINE LatentScoring(const ForwardParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), first_row_(16 * warp) {}

  JF_INLINE void run() {
    for (u32 round = 0;; ++round) {
      const Work& work = shared_.work.wait(round);
      if (uniform(int(work.is_end))) return;
      scale_ = work.scales(params_.problem, work.first_row() + first_row_);
      softmax_ = {}, softmax_.sum = work.first_sum(params_.problem);
      take_queries();
      shared_.q_ring.wait(round);
      const int steps = uniform(greater(work.steps, 1));
#pragma unroll 1
      for (int left = steps; left > 0; --left, ++use_) score(work, left < steps, left == 1);
      fence_for_async_reads(), scored(use_ - 1).arrive();
      const PerRow factors = work.finish(params_, softmax_, work.first_row() + first_row_).factors;
      Barrier& ended = shared_.ends.acquire(round);
      shared_.normalisers.set(first_row_, factors);
      ended.arrive();
      shared_.work.done(round).arrive();
    }
  }

 private:
  JF_INLINE void take_queries() {
    const auto& tile = shared_.stages[shared_.ring.stage(use_)].queries;
    const int lane = fresh_lane_index();
    shared_.ring.wait(use_);
    JF_UNROLL for (int n = 0; n < kHeld / 16; ++n) {
      const char* const row = tile.at(first_row_ / 8 + lane / 8 % 2, lane % 8, 32 * n, lane & 16);
      load_matrices<false>(q_.x + 4 * n, shared_address(row));
    }
    // For both summing groups, which skip this use.
    scored(use_).arrive(), shared_.ring.release(use_), shared_.ring.release(use_);
    ++use_;
  }

  // Leaves the weights in the stage. The last tile's are announced only near the end of these
  // scores, so that their products run under this softmax.
  JF_INLINE void score(const Work& work, bool follows_tile, bool is_last) {
    const u32 slot = shared_.ring.stage(use_);
    auto& stage = shared_.stages[slot];
    Fragment<kKeys> scores;
    Shared::kIsNarrow ? shared_.widened[slot].wait(use_ / Shared::kStages % 2)
                      : shared_.ring.wait(use_);
    fence_for_async_reads();  // of these keys, and of the last weights
    begin_products(q_);
    issue_product<kHeld, kOverwrite>(scores, q_,
                                     stage.keys.summed_along_columns(0, kFirstHeld / kPanelCols));
    follow_with_product<kFirstHeld, kAdd>(scores, shared_.q[0].summed_along_columns(),
                                          stage.keys.summed_along_columns());
    scored(use_ - 1).arrive(follows_tile);
    const TileNote note = {uniform(shared_.notes[slot].bits)};
    Scorer<Config, false, kKeys> scorer(params_.problem, scale_, note);
    scorer.prepare(work.example, work.head, {work.first_row() + first_row_, note.tile() * kKeys});
    await_products<0>(scores);
    if (is_last) shared_.q_ring.release(0);

    scorer.to_scores(scores, BiasStage<NoBias, 0, 0>{});
    softmax_.template update<Config::kMaxMayLag>(scores, scorer.factor(), [] {});
    shared_.shrinks[slot].set(first_row_, softmax_.shrink);
    PackedFragment<Element, kKeys> probs;
    probs.pack(scores);
    stage.weights.store(probs, first_row_, 0);
  }

  JF_INLINE Barrier& scored(u32 use) const { return shared_.scored[shared_.ring.stage(use)]; }

  const ForwardParams& params_;
  Shared& shared_;
  const int first_row_;  // of the warp, in the tile
  u32 use_ = 0;          // of the ring
  PerRow scale_;
  OnlineSoftmax<Element> softmax_;
  PackedFragment<Element, kHeld> q_;
};

template <class Config>
JF_INLINE void sum_latent_values(const ForwardParams& params, LatentShared<Config>& shared,
                                 int warp) {
  constexpr int kHalf = Config::kValueDim / 2, kAhead = LatentShared<Config>::kStages - 1;
  constexpr bool kIsNarrow = LatentShared<Config>::kIsNarrow;
  const int first_row = warp % kGroupWarps * 16, first_channel = warp / kGroupWarps * kHalf;
  u32 use = 0;
  for (u32 round = 0;; ++round) {
    const auto& work = shared.work.wait(round);
    if (uniform(int(work.is_end))) return;
    const int steps = uniform(greater(work.steps, 1));
    if constexpr (kIsNarrow) {
      shared.widened[shared.ring.stage(use)].arrive_as_warp();  // which keeps the phases in step
#pragma unroll 1
      for (int n = 0; n < lesser(steps, kAhead); ++n) widen_keys(shared, use + 1 + n, warp, [] {});
    }
    Fragment<kHalf> out = {};
    ++use;  // the queries'
#pragma unroll 1
    for (int left = steps; left > 0; --left, ++use) {
      const u32 slot = shared.ring.stage(use);
      auto& stage = shared.stages[slot];
      shared.scored[slot].wait(use / shared.kStages % 2);
      const PerRow shrink = shared.shrinks[slot].get(first_row);
      if (__any_sync(kAllLanes, shrink[0] != 1.f || shrink[1] != 1.f)) out.scale(shrink);
      start_product<Config::kTileKv, kAdd, true>(
          out, stage.weights.summed_along_columns(0),
          stage.keys.summed_along_rows(first_channel / kPanelCols));
      const auto finish = [&] { await_products<0>(out), shared.ring.release(use); };
      if constexpr (kIsNarrow) {
        left > kAhead ? widen_keys(shared, use + kAhead, warp, finish) : finish();
      } else {
        finish();
      }
    }
    shared.ends.wait(round);
    const PerRow factors = shared.normalisers.get(first_row);
    shared.ends.release(round);
    constexpr int kAtOnce = Config::kKeepsRemainder ? kPanelCols : kHalf;  // or it would spill
    JF_UNROLL for (int done = 0; done < kHalf; done += kAtOnce) {
      auto some = out.template part<kAtOnce>(done / kAtOnce);
      work.write(params, some, factors, work.first_row() + first_row, first_channel + done);
    }
    shared.work.done(round).arrive();
  }
}

template <class Config>
JF_INLINE void latent_forward(const ForwardParams& params) {
  using Shared = LatentShared<Config>;
  static_assert(Config::kTileQ == 64 && Config::kThreads == 4 * kGroupThreads);
  static_assert(!Config::Bias::kIsPresent && !Config::kHasDropout);
  if constexpr (Config::kTakesShare) {
    if (threadIdx.x == Config::kThreads - 1) prefetch_map(params.q), prefetch_map(params.k);
    follow_last_kernel();
    shared_storage<Config, Shared>().share.find(params.problem, params.split,
                                                ShareItems<Config>::number(params.problem));
  }
  // The scoring group takes the first role, which gets all the registers that the others leave.
  constexpr int kForLoader = Config::kLoaderRegisters, kForSums = Config::kValueDim / 4 + 32;
  divide_roles<Config, Shared, 512 - 2 * kForSums - kForLoader, kForLoader, 1>(
      [&](Shared& shared, int warp) { LatentScoring<Config>(params, shared, warp).run(); },
      [&](Shared& shared, int warp) { sum_latent_values(params, shared, warp); },
      [&](Shared& shared, int warp) { LatentLoader<Config>{params, shared, warp}.run(); });
}

}  // namespace jaxflash::sm90
