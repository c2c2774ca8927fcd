// From a tile of scores to probabilities. A score is a product times a positive factor, which is
// folded into the instruction that subtracts the maximum.
#pragma once

#include "core/tile.cuh"

namespace jaxflash {

// Normally one fused multiply-add scales a product and subtracts the row's maximum. That rounds
// the maximum but not the product, an error that grows with the scores until the exponential
// overflows. Beyond this size, and for exact elements, kernels round the score first and subtract
// exactly.
constexpr float kLargeScore = 256.f;

JF_INLINE float exact_difference(float product, float factor, float max) {
  return __fmul_rn(product, factor) - max;
}

struct Normalisers {
  PerRow factors;  // of the output
  PerRow unseen;   // the weight of the sink and of what was dropped, relative to the maximum
};

template <bool kTracksPeak>
struct TrackedPeak {};
template <>
struct TrackedPeak<true> {
  PerRow highest = 0.f;  // the largest score in this thread's columns, or zero if that is more
};

// The running softmax of a thread's two rows. With kIsShared, the caller adds to `sum`, and
// takes some of the powers of two itself. kTracksPeak is for a maximum that lags, where the true
// one is wanted too.
template <class Element, bool kIsShared = false, bool kTracksPeak = false>
struct OnlineSoftmax : TrackedPeak<kTracksPeak> {
  // FP8 has few small numbers, so its probabilities are made 2^7 times as large. The slack keeps
  // them within FP8's range, or else within float16's.
  static constexpr int kLift = sizeof(Element) == 1 ? 7 : 0;
  static constexpr float kSlack = sizeof(Element) == 1 ? 1.25f : 5.f;
  // For is_within_slack(), where failing costs more. bfloat16 has the range for any, but the
  // largest weight is exact only if the maximum is its own.
  static constexpr bool kIsHalf = kIsSame<Element, Float16>;
  static constexpr float kSlackOfSums = kIsHalf ? 10.5f : 20.f,
                         kMostSum = kIsHalf ? 0x1p15f : 0x1p28f;

  PerRow max = kLowest;  // a finite start keeps max - max at zero for a row that has seen no key
  PerRow sum = 0.f;      // of this thread's columns only, until finish()
  PerRow settled = 0.f;  // its older part, for exact elements
  PerRow kept = 0.f;     // the part of `sum` that count_kept() was shown
  PerRow shrink;         // what the last update asks of the output so far

  static JF_INLINE constexpr bool is_left_to_caller(int i) { return kIsShared && i / 8 % 4 == 2; }

  // exp(product * factor - top) = exp2(product * slope - offset), but for the lift.
  struct Exponent {
    PerRow slope, offset;

    Exponent() = default;
    JF_INLINE Exponent(PerRow factor, PerRow top) {
      JF_UNROLL for (int r = 0; r < 2; ++r)
        slope[r] = factor[r] * kLog2E, offset[r] = top[r] * kLog2E - kLift;
    }
  };

  // Replaces products with exp(score - max), and calls raised() if the output must shrink.
  //
  // With kMayLag, `max` may fall behind by up to kSlack, which spares most steps the shuffles and
  // the shrinking. It never does if a score may be large.
  template <bool kMayLag, int kCols, class Raised>
  JF_INLINE void update(Fragment<kCols>& products, PerRow factor, Raised raised) {
    const bool stays = max_may_stay(products, factor);
    Exponent exponent(factor, max);
    shrink = 1.f;
    if (!kMayLag || !__all_sync(kAllLanes, stays)) {
      exponent = raise_max(products, factor);
      raised();
    }
    exponentiate(products, exponent);
  }

  // The parts of update(), for a warp that has several softmaxes and lets them branch as one.
  // With kHopes, the maximum must also have room for the slack of is_within_slack().
  template <bool kHopes = false, int kCols>
  JF_INLINE bool max_may_stay(const Fragment<kCols>& products, PerRow factor) {
    track_peaks(products, factor);
    bool stays = knows_peaks();
    JF_UNROLL for (int r = 0; r < 2; ++r)
      stays &= fmaf(upper_bound(products, r), factor[r], -max[r]) <= kSlack &
               may_lag(r, kHopes ? kSlackOfSums : kSlack);
    return stays;
  }

  JF_INLINE bool may_lag(int r, float slack) const { return fabsf(max[r]) <= kLargeScore - slack; }

  // `highest` misses negative scores, so a row that has no others needs its true maximum.
  JF_INLINE bool knows_peaks() const {
    bool knows = true;
    if constexpr (kTracksPeak) {
      JF_UNROLL for (int r = 0; r < 2; ++r)
        knows &= max[r] >= 0.f | this->highest[r] > 0.f;
    }
    return knows;
  }

  template <int kCols>
  JF_INLINE void track_peaks(const Fragment<kCols>& products, PerRow factor) {
    if constexpr (kTracksPeak) {
      JF_UNROLL for (int r = 0; r < 2; ++r)
        this->highest[r] = fmaxf(this->highest[r], __fmul_rn(upper_bound(products, r), factor[r]));
    }
  }

  // Whether a maximum that may lag was near enough, by the sums that powers() gave for it.
  static JF_INLINE bool is_within_slack(PerRow sums) {
    static_assert(kLift == 0);
    return sums[0] <= kMostSum & sums[1] <= kMostSum;
  }

  // With kKeepsSlope, the result's slope is always that of `factor`, which then needs no register.
  // That must be a foldable scale.
  template <bool kKeepsSlope = false, int kCols>
  JF_INLINE Exponent raise_max(Fragment<kCols>& products, PerRow factor) {
    const float peaks[2] = {peak(products, 0), peak(products, 1)};
    PerRow top;
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const float row_peak = __fmul_rn(max_over_row(peaks[r]), factor[r]),
                  next = fmaxf(max[r], row_peak);
      shrink[r] = fast_exp2((max[r] - next) * kLog2E);
      sum[r] *= shrink[r], kept[r] *= shrink[r];
      if (Element::kIsExact) settled[r] *= shrink[r], settle(settled[r], sum[r]);
      max[r] = next;
      top[r] = row_peak == -infinity() ? 0.f : next;  // a hidden row needs no slow path
    }
    Exponent exponent(factor, top);
    if (Element::kIsExact ||
        __any_sync(kAllLanes, fmaxf(fabsf(top[0]), fabsf(top[1])) > kLargeScore)) {
      JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
        const int r = products.half(i);
        products[i] = exact_difference(products[i], factor[r], top[r]);
        if (kKeepsSlope) products[i] *= fast_reciprocal(factor[r]);
      }
      exponent = {kKeepsSlope ? factor : 1.f, 0.f};
    }
    return exponent;
  }

  template <int kCols>
  JF_INLINE void exponentiate(Fragment<kCols>& products, Exponent exponent) {
    const PerRow own = powers(products, exponent, DoNothing{});
    if (!kIsShared) add(own);
  }

  // Returns the sums of the thread's columns, as a long row's sum would drop single terms. Calls
  // before(i, the sums so far) for each element.
  template <int kCols, class Before>
  static JF_INLINE PerRow powers(Fragment<kCols>& products, Exponent exponent, Before before) {
    PerRow own = -0.f;
    JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
      before(i, own);
      const int r = products.half(i);
      const float power = fmaf(products[i], exponent.slope[r], -exponent.offset[r]);
      products[i] = is_left_to_caller(i) ? power : fast_exp2(power);
      own[r] += products[i];
    }
    return own;
  }

  JF_INLINE void add(PerRow sums) { sum[0] += sums[0], sum[1] += sums[1]; }

  // Takes in what another softmax found for other keys of row r, summed over the row's four lanes.
  JF_INLINE void join(int r, float other_max, float other_sum, float other_kept) {
    const float top = fmaxf(max[r], other_max);
    const float own = fast_exp2((max[r] - top) * kLog2E);
    const float other = fast_exp2((other_max - top) * kLog2E) / 4;
    max[r] = top, sum[r] = sum[r] * own + other_sum * other,
    kept[r] = kept[r] * own + other_kept * other;
  }

  // After dropout.
  template <int kCols>
  JF_INLINE void count_kept(const Fragment<kCols>& probs) {
    PerRow own = -0.f;
    JF_UNROLL for (int i = 0; i < probs.kSize; ++i)
      own[probs.half(i)] += probs[i];
    kept[0] += own[0], kept[1] += own[1];
  }

  // Adds the sink to the rows before `length`, and writes the rows' statistics. The others are
  // empty, or with kClears count as that.
  template <bool kDrops, bool kClears, class Stats, int kHeads>
  JF_INLINE Normalisers finish(Rows<Stats, kHeads> stats, int first_row, PerRow sink,
                               int length) const {
    Normalisers normalisers;
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = first_row + Fragment<8>::row_of_half(r);
      const float own_sink = row < length ? sink[r] : -infinity();
      const bool counts = !kClears || row < length;
      const float top = counts ? fmaxf(max[r], own_sink) : kLowest;
      const float weight = fast_exp2((max[r] - top) * kLog2E) * (1.f / (1 << kLift));
      const float sum_of_row = sum_over_row(sum[r] + settled[r]), of_keys = sum_of_row * weight;
      const float total = counts ? of_keys + fast_exp2((own_sink - top) * kLog2E) : 0.f;
      normalisers.factors[r] = total == 0.f ? 0.f : weight * fast_reciprocal(total);
      normalisers.unseen[r] = fast_exp2((own_sink - max[r]) * kLog2E);
      if (kDrops) normalisers.unseen[r] += sum_over_row(sum[r] - kept[r]);
      if constexpr (sizeof(Stats) == sizeof(RowStats)) {
        if (lane_index() % 4 == 0 && stats.has(row)) *stats.at(row, 0) = row_stats(top, total);
      } else {
        const float largest = largest_score(r, sum_of_row);
        if (lane_index() % 4 == 0 && stats.has(row))
          *stats.at(row, 0) = {top, row_stats(top, total).log_sum, counts ? largest : -infinity()};
      }
    }
    return normalisers;
  }

  // The factors that finish() gives without a sink, in far fewer instructions.
  template <bool kClears>
  JF_INLINE Normalisers normalise(int first_row, int length) const {
    Normalisers normalisers = {0.f, 0.f};
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const bool counts = !kClears || first_row + Fragment<8>::row_of_half(r) < length;
      const float total = sum_over_row(sum[r] + settled[r]);
      if (counts && total != 0.f) normalisers.factors[r] = fast_reciprocal(total);
    }
    return normalisers;
  }

 private:
  // Of a whole row, by the whole warp. Only the sum shows a NaN, or that no score was visible.
  JF_INLINE float largest_score(int r, float total) const {
    float positive = 0.f;
    if constexpr (kTracksPeak) positive = max_over_row(this->highest[r]);
    if (total > 0.f) return positive > 0.f ? positive : max[r];
    return total == 0.f ? -infinity() : total;
  }

  // Of this thread's columns in one of its rows.
  template <int kCols>
  static JF_INLINE float peak(const Fragment<kCols>& products, int r) {
    float largest = products[2 * r];
    JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
      if (products.half(i) == r) largest = fmaxf(largest, products[i]);
    }
    return largest;
  }

  // Positive floats are in the order of their bits, and from Hopper on, one instruction finds the
  // largest of three integers. This gives the peak, or zero if that is more.
  template <int kCols>
  static JF_INLINE float upper_bound(const Fragment<kCols>& products, int r) {
#if __CUDA_ARCH__ >= 900
    int largest[2] = {};
    JF_UNROLL for (int i = 2 * r; i < products.kSize; i += 4) {
      int& own = largest[i / 4 % 2];
      own = __vimax3_s32(own, __float_as_int(products[i]), __float_as_int(products[i + 1]));
    }
    return __int_as_float(greater(largest[0], largest[1]));
#else
    return peak(products, r);
#endif
  }
};

}  // namespace jaxflash
