// First kernel of the backward pass: computes each query tile's RowTerms and zeroes its sums.
#pragma once

#include "backward_scratch.cuh"

namespace jaxflash {

template <class T>
JF_INLINE float dot(uint4 left, uint4 right) {
  const u32 a[] = {left.x, left.y, left.z, left.w}, b[] = {right.x, right.y, right.z, right.w};
  float total = 0.f;
  JF_UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      total = fmaf(__uint_as_float(a[i]), __uint_as_float(b[i]), total);
    } else {
      const Pair x = T::unpack(a[i]), y = T::unpack(b[i]);
      total = fmaf(x.high, y.high, fmaf(x.low, y.low, total));
    }
  }
  return total;
}

// Four lanes share a row, and read 16 bytes at a time.
template <class Config>
JF_INLINE float row_dot(const PrepareParams& params, const BlockSlot<Config>& place, int query) {
  using T = typename Config::Element::Stored;
  constexpr int kAtOnce = sizeof(uint4) / sizeof(T);
  const auto out = place.template rows<const T>(params.out);
  const auto d_out = place.template rows<const T>(params.d_out);
  float total = 0.f;
  if (out.has(query)) {
    JF_UNROLL for (int first = 0; first < Config::kValueDim; first += 4 * kAtOnce) {
      const int channel = first + lane_index() % 4 * kAtOnce;
      if (channel >= Config::kValueDim) break;
      total += dot<T>(__ldg(reinterpret_cast<const uint4*>(out.at(query, channel))),
                      __ldg(reinterpret_cast<const uint4*>(d_out.at(query, channel))));
    }
  }
  return sum_over_row(total);
}

template <class Config>
JF_INLINE void backward_prepare(const PrepareParams& params) {
  static_assert(Config::kThreads == 4 * Config::kSlotRows);
  const Problem& problem = params.problem;
  const BlockSlot<Config> place(problem);
  const auto scratch = place.in(params.scratch, problem);
  if (threadIdx.x == 0 && blockIdx.x == 0) *params.scratch.work_counter = 0;
  if (Config::kFindsSlopes && threadIdx.x < scratch.kSlopeSums)
    scratch.slope_sums()[threadIdx.x] = 0.f;
  if (!place.is_used()) return;
  const int row = threadIdx.x / 4, query = place.first_query() + row;

  RowStats stats = {0.f, -infinity()};
  float d_lse = 0.f;
  if (query < place.owner.rows) {
    const i64 at = problem.head_index(place.batch, place.head) * problem.query_rows +
                   place.owner.start + query;
    stats = params.stats[at];
    if (params.d_lse) d_lse = params.d_lse[at];
  }
  const bool is_padding = place.is_padding(problem);
  const float delta = is_padding ? 0.f : row_dot<Config>(params, place, query) - d_lse;

  if (Config::kSumsDq && !is_padding) {
    float4* const sums = reinterpret_cast<float4*>(scratch.sums());
    for (int i = threadIdx.x; i < scratch.kSumFloats / 4; i += Config::kThreads) sums[i] = {};
    if (threadIdx.x == 0) *scratch.turn() = 0;
  }

  const bool is_empty = stats.log_sum == -infinity();
  const bool is_large = Config::Element::kIsExact || (!is_empty && fabsf(stats.max) > kLargeScore);
  const bool has_large_scores = __syncthreads_or(is_large);
  auto& terms = *scratch.terms();
  if (threadIdx.x % 4 == 0) {
    // Only a large maximum is sure to be the largest score; see OnlineSoftmax.
    const float log_sum_exp = stats.max + stats.log_sum;
    const float rest = is_large ? stats.log_sum : has_large_scores ? 0.f : log_sum_exp;
    terms.offset[row] = is_empty ? infinity() : rest * kLog2E;
    terms.minus_delta[row] = is_empty ? 0.f : -delta;
    terms.max[row] = is_large || is_empty ? stats.max : log_sum_exp;
  }
  if (threadIdx.x == 0) terms.has_large_scores = has_large_scores;
}

}  // namespace jaxflash
