// Hopper forward pass with FP8 products. Its loads and barriers are those of forward.cuh, and the
// converting group transposes the values.
//
// FP8 products keep only about 14 bits of a sum, so after some thousands of keys they would drop
// whole terms. Each tile's probs * v therefore starts from zero, and the instruction that rescales
// the output adds it. Its registers are those of the scores, so a group's own steps do not overlap.
// The groups take turns instead.
#pragma once

#include "sm90/forward_group.cuh"

namespace jaxflash::sm90 {

// Goes through the channels in runs. Each is added while the next one's product runs.
template <int kWidth, class Group>
JF_INLINE void add_values(Group& group) {
  constexpr int kRuns = Group::kChannels / kWidth, kDepth = columns<Float8>(Group::kTileKv);
  static_assert(Group::kChannels % kWidth == 0);
  const auto values = [&](int run) {
    return group.shared.values(group.step).summed_along_columns(run * kWidth);
  };
  Fragment<kWidth> sums[2];
  group.shared.v_ring.wait(group.step);
  if (Group::kTurns == 2) group.turns.wait();
  JF_UNROLL for (int run = 0; run < lesser(kRuns, 2); ++run)
    start_product<kDepth, kOverwrite>(sums[run], group.probs, values(run));
  if (Group::kTurns == 2 && kRuns <= 2) group.turns.pass();
  JF_UNROLL for (int run = 0; run < kRuns; ++run) {
    if (run + 1 < kRuns) {
      await_products<1>(sums[run % 2]);
    } else {
      await_products<0>(sums[run % 2], group.probs);
      group.shared.v_ring.release(group.step);
    }
    group.out.scale_and_add(group.softmax.shrink, sums[run % 2], run * kWidth);
    if (run + 2 < kRuns) start_product<kDepth, kReuse>(sums[run % 2], group.probs, values(run + 2));
    if (Group::kTurns == 2 && run + 3 == kRuns) group.turns.pass();
  }
}

template <class Config>
JF_INLINE void consume_fp8(ForwardGroup<Config> group) {
  constexpr int kTurns = Config::kTurns;
  if (kTurns) group.turns.start();
  while (group.begin_work()) {
    group.out.clear();
#pragma unroll 1
    do {
      group.await_keys();
      group.start_scores();
      group.template absorb_scores<0>([&] {
        if (kTurns == 1) group.turns.wait();
      });
      if (kTurns == 1) group.turns.pass();
      group.probs.pack(group.scores);
      add_values<Config::kRunChannels>(group);
      ++group.step;
    } while (!group.note.is_last());
    ++group.round;
    group.write_output(group.write_stats());
  }
}

template <class Config>
JF_INLINE void forward_fp8(const ForwardParams& params) {
  keep_queries<Config, QueryShared<Config>>(
      params, [&](auto& shared, int warp) { consume_fp8<Config>({params, shared, warp}); });
}

}  // namespace jaxflash::sm90
