// First kernel of the backward pass: computes each query tile's RowTerms and zeroes its sums.
#pragma once

#include "backward_scratch.cuh"

namespace jaxflash {

template <class Element>
JF_INLINE float dot(uint4 left, uint4 right) {
  const u32 a[] = {left.x, left.y, left.z, left.w}, b[] = {right.x, right.y, right.z, right.w};
  float total = 0.f;
  JF_UNROLL for (int i = 0; i < 4; ++i) {
    const Pair x = Element::unpack(a[i]), y = Element::unpack(b[i]);
    total = fmaf(x.high, y.high, fmaf(x.low, y.low, total));
  }
  return total;
}

// Four lanes share a row, and read 16 bytes at a time.
template <class Config>
JF_INLINE float row_dot(const PrepareParams& params, QueryTile place, int query) {
  using Element = typename Config::Element;
  const int length = params.problem.query_length;
  const auto out = params.out.rows<const Element>(place.batch, place.head, length);
  const auto d_out = params.d_out.rows<const Element>(place.batch, place.head, length);
  float total = 0.f;
  if (out.has(query)) {
    JF_UNROLL for (int first = 0; first < Config::kValueDim; first += 32) {
      const int channel = first + lane_index() % 4 * 8;
      if (channel >= Config::kValueDim) break;
      total += dot<Element>(__ldg(reinterpret_cast<const uint4*>(out.at(query, channel))),
                            __ldg(reinterpret_cast<const uint4*>(d_out.at(query, channel))));
    }
  }
  return sum_over_row(total);
}

template <class Config>
JF_INLINE void backward_prepare(const PrepareParams& params) {
  static_assert(Config::kThreads == 4 * Config::kTileQ);
  const Problem& problem = params.problem;
  const QueryTile place = QueryTile::of_block<Config>(problem);
  const auto scratch = place.in<Config>(params.scratch, problem);
  const int row = threadIdx.x / 4, query = place.tile * Config::kTileQ + row;

  RowStats stats = {0.f, -infinity()};
  float d_lse = 0.f;
  if (query < problem.query_length) {
    const i64 at = problem.head_index(place.batch, place.head) * problem.query_length + query;
    stats = params.stats[at];
    if (params.d_lse) d_lse = params.d_lse[at];
  }
  const float delta = row_dot<Config>(params, place, query) - d_lse;

  float4* const sums = scratch.sums();
  for (int i = threadIdx.x; i < scratch.kSumFloats / 4; i += Config::kThreads) sums[i] = {};
  if (threadIdx.x == 0) *scratch.turn() = 0;
  if (threadIdx.x == 0 && blockIdx.x == 0) *params.scratch.work_counter = 0;

  const bool is_empty = stats.log_sum == -infinity();
  const bool has_large_scores = __syncthreads_or(!is_empty && fabsf(stats.max) > kLargeScore);
  auto& terms = *scratch.terms();
  if (threadIdx.x % 4 == 0) {
    const float log_denominator = has_large_scores ? stats.log_sum : stats.max + stats.log_sum;
    terms.offset[row] = is_empty ? infinity() : log_denominator * kLog2E;
    terms.delta[row] = is_empty ? 0.f : delta;
    terms.max[row] = stats.max;
  }
  if (threadIdx.x == 0) terms.has_large_scores = has_large_scores;
}

}  // namespace jaxflash
