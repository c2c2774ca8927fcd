// Hopper forward pass with FP8 products. Its loads and barriers are those of forward.cuh, but the
// values must be transposed on their way.
//
// FP8 products keep only about 14 bits of a sum, so after some thousands of keys they would drop
// whole terms. Each tile's probs * v therefore starts from zero, and is then added to the output.
// Its registers are those of the scores, so a group's own steps do not overlap.
//
// Up to 128 channels, the softmax takes longer than the products. With Config::kSumsByProduct, the
// values get eight more channels of ones, so that the tensor cores add up each row. And a
// quarter of the exponentials come from a polynomial, since the unit that does them is the busiest.
#pragma once

#include "sm90/forward/group.cuh"

namespace jaxflash::sm90 {

// 2^x for x up to 15, in FP8. It is 2^n times a parabola in x - n, all in float16. That errs by
// under 0.6%, a tenth of what FP8 rounds off.
JF_INLINE u32 pack_powers_of_two(Pair x) {
  constexpr u32 kBoth = 0x10001, kLeast = 0xcb00 * kBoth;  // -14, which FP8 rounds to zero
  constexpr u32 kRounder = 0x660f * kBoth;     // 1536 + 15: leaves n + 15 in the low bits
  constexpr u32 kSpilled = 0x660f >> 6 << 16;  // by the lower half, as it is shifted
  constexpr u32 kSquare = 0x33a1 * kBoth, kLinear = 0x39a1 * kBoth, kOne = 0x3c00 * kBoth;
  unsigned short packed;
  asm("{.reg .b32 x, rounded, rest, y, scale;"
      "max.NaN.f16x2 x, %1, %2;"
      "add.rn.f16x2 rounded, x, %3; sub.rn.f16x2 rest, %3, rounded; add.rn.f16x2 rest, x, rest;"
      "fma.rn.f16x2 y, rest, %5, %6; fma.rn.f16x2 y, y, rest, %7;"
      "mad.lo.u32 scale, rounded, 1024, %4; mul.rn.f16x2 y, y, scale;"
      "cvt.rn.satfinite.e4m3x2.f16x2 %0, y;}"
      : "=h"(packed)
      : "r"(Float16::pack(x.low, x.high)), "r"(kLeast), "r"(kRounder), "r"(-kSpilled), "r"(kSquare),
        "r"(kLinear), "r"(kOne));
  return packed;
}

template <class Group>
JF_INLINE void pack_probabilities(Group& group) {
  const auto& scores = group.scores;
  group.probs.pack(scores);
  JF_UNROLL for (int n = 0; n < group.probs.kSize; ++n) {
    const int i = group.probs.first_element(n);
    if (!group.softmax.is_left_to_caller(i)) continue;
    group.probs.x[n] = pack_powers_of_two({scores[i], scores[i + 1]}) |
                       pack_powers_of_two({scores[i + 4], scores[i + 5]}) << 16;
  }
}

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
    group.out.add(sums[run % 2], run * kWidth);
    if (run + 2 < kRuns) start_product<kDepth, kReuse>(sums[run % 2], group.probs, values(run + 2));
  }
}

template <class Group>
JF_INLINE void add_values_and_sums(Group& group, PerRow factors = 1.f) {
  Fragment<Group::kChannels + 8> sums;
  group.shared.v_ring.wait(group.step);
  start_product<columns<Float8>(Group::kTileKv), kOverwrite>(
      sums, group.probs, group.shared.values(group.step).summed_along_columns(0));
  await_products<0>(sums, group.probs);
  group.shared.v_ring.release(group.step);
  JF_UNROLL for (int i = 0; i < group.out.kSize; ++i)
    group.out[i] += sums[i] * factors[sums.half(i)];
  // Each of a row's four lanes has the whole sum.
  JF_UNROLL for (int r = 0; r < 2; ++r)
    group.softmax.sum[r] += 0.25f * factors[r] * sums[group.out.kSize + 2 * r];
}

template <class Config>
JF_INLINE void write_ones(QueryShared<Config>& shared) {
  constexpr u32 kFourOnes = 0x38383838;
  for (auto& stage : shared.v.ready) {
    auto& band = stage.bands[0][Config::kValueDim / 8];
    if (threadIdx.x < sizeof band / 4) reinterpret_cast<u32*>(band)[threadIdx.x] = kFourOnes;
  }
  fence_for_async_reads();
}

template <class Config>
JF_INLINE void consume_fp8(ForwardGroup<Config> group) {
  while (group.begin_work()) {
    group.out.clear();
#pragma unroll 1
    do {
      group.await_keys();
      group.start_scores();
      group.template absorb_scores<0>();
      pack_probabilities(group);
      if constexpr (Config::kSumsByProduct) {
        add_values_and_sums(group);
      } else {
        add_values<Config::kRunChannels>(group);
      }
      ++group.step;
    } while (!group.note.is_last());
    ++group.round;
    group.write_output(group.write_stats());
  }
}

template <class Config>
JF_INLINE void forward_fp8(const ForwardParams& params) {
  if constexpr (Config::kSumsByProduct) write_ones(shared_storage<Config, QueryShared<Config>>());
  keep_queries<Config, QueryShared<Config>>(params, [&](auto& shared, int warp) {
    typename ForwardGroup<Config>::Fine::Room unused;
    consume_fp8<Config>({params, shared, unused, warp});
  });
}

}  // namespace jaxflash::sm90
