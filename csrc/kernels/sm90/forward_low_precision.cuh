// Hopper forward pass for `low_precision`: forward_fp8.cuh with a softmax of half the instructions.
//
// The products are summed in float16, which is still finer than their operands. And an FP8 number's
// bits are nearly 8 times its logarithm, so each weight is its own score, rounded to an integer:
//
//   bits = max((product - the tile's largest) * steps + 126, 0)      steps = scale / (ln 2 / 8)
//
// That errs by 3.1%, where rounding an exact weight errs by 2.7%. Every tile so uses all of FP8's
// range, and the softmax takes only its largest score, which gives the factor for its sums.
#pragma once

#include "sm90/forward_fp8.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct LowPrecisionGroup : ForwardGroup<Config> {
  using Base = ForwardGroup<Config>;
  using Base::kTileKv, Base::shared, Base::step, Base::round, Base::note, Base::probs, Base::out;
  static_assert(Config::kSumsByProduct && Scorer<Config, false, kTileKv>::kHasNoOptions);
  static constexpr u32 kBoth = 0x10001, kTopBits = 126;
  static constexpr float kTopWeight = 448.f;

  using Products = PackedFragment<Float16, kTileKv>;  // even registers hold the first row

  JF_INLINE void find_products(Products& products) {
    const auto q =
        shared.q[shared.q_ring.stage(round)].summed_along_columns(64 * this->turns.group);
    const auto k = shared.keys(step).summed_along_columns();
    begin_products();
    JF_UNROLL for (int n = 0; n < ceil_div(Config::kHeadDim, 32); ++n)
      Wgmma<kTileKv>::run(products.x, q.descriptor(n, 0), k.descriptor(n, 0), n > 0);
    commit_products();
    const auto scorer = this->template prepared_scorer<kTileKv>();
    await_products<0>(products);
    shared.k_ring.release(step);
    shared.q_ring.release(round, note.is_last());
    if (!note.is_partial()) return;
    Fragment<kTileKv> wide;
    JF_UNROLL for (int i = 0; i < wide.kSize; ++i)
      wide[i] = products[i];
    scorer.hide(wide, -infinity());
    products.pack(wide);
  }

  static JF_INLINE u32 larger(u32 a, u32 b) {
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  // Of both rows, as a pair.
  static JF_INLINE u32 largest(const Products& products) {
    u32 own[4];
    JF_UNROLL for (int n = 0; n < products.kSize; ++n)
      own[n % 4] = n < 4 ? products.x[n] : larger(own[n % 4], products.x[n]);
    const u32 first = larger(own[0], own[2]), second = larger(own[1], own[3]);
    u32 both = larger(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
    JF_UNROLL for (int lanes = 1; lanes < 4; lanes *= 2)
      both = larger(both, __shfl_xor_sync(kAllLanes, both, lanes));
    return both;
  }

  // A subnormal float16's bits are an integer, so one instruction rounds and clamps two weights.
  JF_INLINE void find_weights(const Products& products, u32 tops) {
    constexpr u32 kLowestPair = 0xfbff * kBoth;  // keeps a hidden row from NaN
    tops = larger(tops, kLowestPair);
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const float steps = fminf(this->scale[r] * (8 * kLog2E * 0x1p-24f), 65504.f);
      const u32 slope = Float16::pack(steps, steps),
                top = __byte_perm(tops, 0, r ? 0x3232 : 0x1010);
      const auto bits = [&](u32 pair) {
        asm("sub.rn.f16x2 %0, %0, %1; fma.rn.relu.f16x2 %0, %0, %2, %3;"
            : "+r"(pair)
            : "r"(top), "r"(slope), "r"(kTopBits * kBoth));
        return pair;
      };
      JF_UNROLL for (int n = r; n < probs.kSize; n += 2) {
        const int first = probs.first_element(n) / 2;
        probs.x[n] = __byte_perm(bits(products.x[first]), bits(products.x[first + 2]), 0x6420);
      }
    }
  }

  // Returns what the tile's weights lack.
  JF_INLINE PerRow absorb(u32 tops) {
    const Pair top = Float16::unpack(tops);
    Fragment<8> scores = {top.low, top.low, top.high, top.high};
    auto& softmax = this->softmax;
    softmax.template update<Config::kMaxMayLag>(scores, this->scale,
                                                [&] { out.scale(softmax.shrink); });
    PerRow factors;
    JF_UNROLL for (int r = 0; r < 2; ++r)
      factors[r] = scores[2 * r] * (1.f / kTopWeight);
    return factors;
  }

  JF_INLINE void run() {
    while (this->begin_work()) {
      out.clear();
#pragma unroll 1
      do {
        this->await_keys();
        Products products;
        find_products(products);
        const u32 tops = largest(products);
        const PerRow factors = absorb(tops);
        find_weights(products, tops);
        add_values_and_sums(*this, factors);
        ++step;
      } while (!note.is_last());
      ++round;
      this->write_output(this->write_stats());
    }
  }
};

template <class Config>
JF_INLINE void forward_low_precision(const ForwardParams& params) {
  write_ones(shared_storage<Config, QueryShared<Config>>());
  keep_queries<Config, QueryShared<Config>>(params, [&](auto& shared, int warp) {
    typename ForwardGroup<Config>::Fine::Room unused;
    LowPrecisionGroup<Config>{{params, shared, unused, warp}}.run();
  });
}

}  // namespace jaxflash::sm90
