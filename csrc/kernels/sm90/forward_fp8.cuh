// Hopper forward pass with FP8 products. Its loads and barriers are those of forward.cuh, but the
// values must be transposed on their way.
//
// FP8 products keep only about 14 bits of a sum, so after some thousands of keys they would drop
// whole terms. Each tile's probs * v therefore starts from zero, and the instruction that rescales
// the output adds it. Its registers are those of the scores, so a group's own steps do not overlap.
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
  JF_UNROLL for (int run = 0; run < lesser(kRuns, 2); ++run)
    start_product<kDepth, kOverwrite>(sums[run], group.probs, values(run));
  JF_UNROLL for (int run = 0; run < kRuns; ++run) {
    if (run + 1 < kRuns) {
      await_products<1>(sums[run % 2]);
    } else {
      await_products<0>(sums[run % 2], group.probs);
      group.shared.v_ring.release(group.step);
    }
    group.out.scale_and_add(group.softmax.shrink, sums[run % 2], run * kWidth);
    if (run + 2 < kRuns) start_product<kDepth, kReuse>(sums[run % 2], group.probs, values(run + 2));
  }
}

// Three groups leave no registers for a converting one. They transpose in turn instead, a step
// ahead, while they wait for their scores.
template <class Group>
JF_INLINE void transpose_in_turn(Group& group, bool is_first) {
  const u32 end = group.step + 1 + !group.note.is_last();
#pragma unroll 1
  for (u32 step = group.step + !is_first; step != end; ++step) {
    if (step % Group::Shared::kGroups == group.turns.group)
      group.shared.v_ring.convert(group.shared.v, step, group.warp % kGroupWarps);
  }
}

template <class Config>
JF_INLINE void consume_fp8(ForwardGroup<Config> group) {
  while (group.begin_work()) {
    group.out.clear();
    const u32 first_step = group.step;
#pragma unroll 1
    do {
      group.await_keys();
      group.start_scores();
      if (!Config::kHasConvertingGroup) transpose_in_turn(group, group.step == first_step);
      group.template absorb_scores<0>();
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
