// Hopper forward pass: out = softmax(q k^T) v, one tile of queries at a time, in persistent blocks.
//
// Warpgroup 0 loads, and for an 8-bit cache the next one widens; see query_pipeline.cuh. In each
// step, every other group starts the next tile's scores together with the last tile's probs * v,
// and computes the softmax while the second product runs. With Config::kRunsOn, the steps run on
// from one work item into the next, so the tensor cores never drain.
//
//   barriers   filled by                    freed by
//   work       query warp                   every other warp, after the item's last use
//   q          query warp                   each consumer warp, after the item's last scores
//   arrived    key or value warp            each converting warp
//   scales     bias warp                    each converting warp
//   k, note    key or converting warps      each consumer warp, after the tile's last product
//   v          value or converting warps    each consumer warp, after the tile's probs * v
//   bias       bias warp                    each consumer warp, after adding it
//   turns      each consumer group lets the next one start its products
//
// Where pages are too small for TMA, the four loading warps fill `arrived`, k and v together.
#pragma once

#include "sm90/forward/group.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct ForwardConsumer {
  using Group = ForwardGroup<Config>;
  using Exponent = typename decltype(Group::softmax)::Exponent;
  static constexpr bool kLoadsValues = Group::Shared::kLoadsValues;
  static constexpr bool kDivides = Config::kThreads > 384 && Group::kChannels > 192;
  static constexpr bool kHopes = Config::kHopes && Config::kMaxMayLag && !Group::kSkipsCleared;
  // Of each thread's, found while the product with the values still runs.
  static constexpr int kEarlyWeights = Group::kChannels > 96 ? Config::kTileKv / 4 : 0;
  // An item's output comes before the next one's softmax, which would otherwise spill.
  static constexpr bool kWritesFirst = kHopes && Config::kTileQ > 128;
  Group group;

  // Values trail the scores by one step.
  JF_INLINE void start_values() {
    auto& shared = group.shared;
    const u32 step = group.step - 1;
    if constexpr (Config::kKeepsRemainder) {
      shared.await_values(step);
      start_values_and_weights(group.out, group.fine.weights, group.probs, shared.values(step),
                               shared.units);
    } else if constexpr (kLoadsValues) {
      shared.await_values(step);
      start_product<Config::kTileKv, kAdd, kDivides>(group.out, group.probs,
                                                     shared.values(step).summed_along_rows());
    } else {
      start_product<Config::kTileKv, kAdd, kDivides>(group.out, group.probs,
                                                     shared.keys(step).summed_along_rows());
    }
  }

  JF_INLINE void await_values() {
    await_products<0>(group.out, group.probs);
    if (Config::kKeepsRemainder) pin(group.fine.weights);
    kLoadsValues ? group.shared.v_ring.release(group.step - 1)
                 : group.shared.k_ring.release(group.step - 1);
  }

  JF_INLINE void start_both() {
    group.await_keys();
    group.turns.wait();
    group.start_scores();
    start_values();
    group.turns.pass();
  }

  JF_INLINE void take_step() {
    start_both();
    group.template absorb_scores<1>();
    await_values();
    group.probs.pack(group.scores);
    // With a second branch, the compiler would put the packing off until after the first.
    const bool settles = group.fine.count_step();
    if (group.shrinks | settles) {
      group.shrink_output();
      if (settles) group.fine.settle(group.out, group.settled);
    }
  }

  // The same without looking for a larger maximum first, for as long as that goes well. The sums of
  // the weights show whether there was one, and the softmax then starts again from the scores. That
  // costs more than looking. So a warp does look unless its maximum `stayed` in the last step. It
  // also looks for a sink among a sequence's first keys, which start or cut the last tile.
  //
  // Warps may differ in this, but all of a group's must meet the same products and waits.
  JF_INLINE void take_hopeful_steps(bool& stayed) {
    auto& softmax = group.softmax;
#pragma unroll 1
    for (;; ++group.step) {
      start_both();
      const Scorer<Config, false, Config::kTileKv> plain(group.params.problem, group.scale,
                                                         group.note);
      const PerRow factor = plain.factor();
      Exponent exponent(factor, softmax.max);
      const bool is_last = group.note.is_last();
      bool hopes = stayed && !(is_last && group.note.is_partial());
      const bool has_more_to_do = !hopes | is_last | !plain.has_scores_already();
      group.template await_scores<1>();
      if (kEarlyWeights == 0) await_values();
      if (has_more_to_do) {
        auto scorer = group.template prepared_scorer<Config::kTileKv>();
        group.to_scores(scorer, group.scores);
        if (hopes && is_last) hopes = max_may_stay(group.scores.template part<16>(0), factor);
        if (!hopes) {
          stayed = max_may_stay(group.scores, factor);
          if (!stayed) exponent = raise_max(factor);
        }
      }
      const PerRow sums = weigh(exponent);
      softmax.track_peaks(group.scores, factor);
      const bool fits = __all_sync(kAllLanes, softmax.is_within_slack(sums));
      const bool settles = group.fine.count_step();
      if (hopes & fits & !settles & !is_last) {
        softmax.add(sums);
        continue;
      }
      if (hopes & !fits) {
        softmax.exponentiate(group.scores, raise_max(factor));
        group.probs.pack(group.scores);
        stayed = false;
      } else {
        softmax.add(sums);
      }
      if (!stayed) group.shrink_output();
      if (settles) group.fine.settle(group.out, group.settled);
      return;
    }
  }

  template <int kCols>
  JF_INLINE bool max_may_stay(const Fragment<kCols>& scores, PerRow factor) {
    return __all_sync(kAllLanes, group.softmax.max_may_stay(scores, factor));
  }

  JF_INLINE Exponent raise_max(PerRow factor) {
    constexpr bool kKeepsSlope = !Config::kHasCap;
    return group.softmax.template raise_max<kKeepsSlope>(group.scores, factor);
  }

  // Fills probs, once the last product with values is done, and leaves the scores as they are.
  JF_INLINE PerRow weigh(Exponent exponent) {
    auto weights = group.scores;
    const PerRow sums = group.softmax.powers(weights, exponent, [&](int i, PerRow so_far) {
      if (i == 0 || i != kEarlyWeights) return;
      // Never true, but without it ptxas would wait before all the exponentials.
      const bool is_denormal = (__float_as_uint(so_far[0]) | __float_as_uint(so_far[1])) == 1;
      group.shared.v_ring.release(0, is_denormal);
      await_values();
    });
    group.probs.pack(weights);
    return sums;
  }

  // All of an item after its first scores, but for the last product with values.
  JF_INLINE void take_steps() {
    group.probs.pack(group.scores);
    group.out.clear(), group.fine.clear();
    // Again, or what the first scores derived from it would spill.
    if (!Config::kRunsOn) group.read_scale();
    bool stayed =
        kHopes && __all_sync(kAllLanes, group.softmax.may_lag(0) & group.softmax.may_lag(1));
#pragma unroll 1
    for (++group.step; !group.note.is_last(); ++group.step) {
      if constexpr (kHopes) {
        take_hopeful_steps(stayed);
      } else {
        take_step();
      }
    }
    group.fine.gather(group.out, group.settled);  // while the scores leave registers free
    ++group.round;
  }

  JF_INLINE void run() {
    if (!group.begin_work()) return;
    group.turns.start();
    do {
      group.await_keys();
      group.start_scores();
      group.template absorb_scores<0>();
      while (true) {
        take_steps();
        if (!Config::kRunsOn || !group.begin_work()) break;
        start_both();
        const Normalisers normalisers = group.write_stats();
        if (!kWritesFirst) group.absorb_first_scores();
        await_values();
        group.write_output(normalisers);
        if (kWritesFirst) group.absorb_first_scores();
      }
      start_values();
      const Normalisers normalisers = group.write_stats();
      await_values();
      group.write_output(normalisers);
    } while (!Config::kRunsOn && group.begin_work());
  }
};

template <class Config>
JF_INLINE void forward(const ForwardParams& params) {
  auto& storage = shared_storage<Config, QueryShared<Config>>();
  storage.units.fill();
  if constexpr (kUnitsInStages<Config>) {
    for (auto& stage : storage.v.ready) stage.units.fill();
  }
  keep_queries<Config, QueryShared<Config>>(params, [&](auto& shared, int warp) {
    typename ForwardGroup<Config>::Fine::Room settled;
    ForwardConsumer<Config>{{params, shared, settled, warp}}.run();
  });
}

}  // namespace jaxflash::sm90
