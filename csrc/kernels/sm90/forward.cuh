// Hopper forward pass: out = softmax(q k^T) v, one tile of queries at a time, in persistent blocks.
//
// Warpgroup 0 loads, and for an 8-bit cache the next one widens; see query_pipeline.cuh. In each
// step, every other group starts the next tile's scores together with the last tile's probs * v,
// and computes the softmax while the second product runs. With Config::kRunsOn, the steps run on
// from one work item into the next, so the tensor cores never drain. With Config::kHopes, an item's
// steps after the first are those of hopeful_steps.cuh.
//
//   barriers   filled by                    freed by
//   work       query warp                   every other warp, after the item's last use
//   q          query warp                   each consumer warp, after the item's last scores
//   arrived    key or value warp            each converting warp
//   scales     bias warp                    each converting warp
//   k, note    key or converting warps,     each consumer warp, after the tile's last product
//              and any that finds masks
//   v          value or converting warps    each consumer warp, after the tile's probs * v
//   bias       bias warp                    each consumer warp, after adding it
//   turns      each consumer group lets the next one start its products
//
// Where pages are too small for TMA, the four loading warps fill `arrived`, k and v together.
#pragma once

#include "sm90/forward/hopeful_steps.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct ForwardConsumer {
  using Group = ForwardGroup<Config>;
  static constexpr bool kLoadsValues = Group::Shared::kLoadsValues;
  static constexpr bool kDivides = Config::kThreads > 384 && Group::kChannels > 192;
  static constexpr bool kHopes = Config::kHopes && Config::kMaxMayLag && !Group::kSkipsCleared;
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

  // All of an item after its first scores, but for the last product with values.
  JF_INLINE void take_steps() {
    group.probs.pack(group.scores);
    group.out.clear(), group.fine.clear();
    // Again, or what the first scores derived from it would spill.
    if (!Config::kRunsOn) group.read_scale();
    HopefulSteps<Config, ForwardConsumer> hopeful = {*this};
    if (kHopes) hopeful.begin_item();
#pragma unroll 1
    for (++group.step; !group.note.is_last(); ++group.step) {
      if constexpr (kHopes) {
        hopeful.take_some();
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
      group.await_first_keys();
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
