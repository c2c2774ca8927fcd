// Joins the partial results of a split-KV forward, in a fixed order; see pieces.cuh.
//
//   weight_i = exp(max_i - max) * exp(log_sum_i)      out = sum(weight_i * out_i) / sum(weight_i)
//
// A warp takes one head of one query: 128 of its channels, or all of them.
#pragma once

#include "core/store.cuh"
#include "math/fine_output.cuh"
#include "work/share.cuh"

namespace jaxflash {

constexpr int kLoadsAtOnce = 16;  // of a thread, since they are all that takes time
template <class Config>
constexpr int kChannelRuns = ceil_div(Config::kValueDim, 128);

JF_INLINE float4 times(float4 x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

template <int kRuns>
JF_INLINE void add_times(float4 (&sums)[kRuns], const float4 (&more)[kRuns], float factor) {
  JF_UNROLL for (int run = 0; run < kRuns; ++run) {
    const float4 x = more[run], sum = sums[run];
    sums[run] = {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z),
                 fmaf(factor, x.w, sum.w)};
  }
}

// What a remainder can make of `out`, once that is stored as T.
template <class T>
JF_INLINE float reachable(float fine, float out) {
  if constexpr (sizeof(T) == 2) out = T::unpack(T::pack(out, out)).low;
  return __uint_as_float(within_reach(__float_as_uint(fine), __float_as_uint(out)));
}

// Unlike fmaxf, it keeps a NaN.
JF_INLINE float higher(float a, float b) { return a > b || a != a ? a : b; }

// By a whole warp.
JF_INLINE float peak_of_parts(Rows<const StatsAndPeak> parts) {
  float peak = -infinity();
#pragma unroll 1
  for (int part = lane_index(); part < parts.length; part += 32)
    peak = higher(peak, parts.at(part, 0)->peak);
  JF_UNROLL for (int lanes = 16; lanes > 0; lanes /= 2)
    peak = higher(peak, __shfl_xor_sync(kAllLanes, peak, lanes));
  return peak;
}

// A thread takes four channels in each of kRuns runs of 128, from `channel` on.
template <class Config, int kRuns>
JF_INLINE void merge_query(const MergePartsParams& params, SplitQuery query, int head,
                           int channel) {
  constexpr int kAtOnce = kLoadsAtOnce / kRuns;
  const Problem& problem = params.problem;
  const i64 first = i64(query.first_result) * problem.heads + head;
  const i64 stride = i64(params.split.queries) * problem.heads;
  using Stats = WrittenStats<Config>;
  const Rows<const Stats> stats = {reinterpret_cast<Stats*>(params.split.stats) + first, stride,
                                   query.parts};
  const Rows<const float> outputs = {params.split.outputs + first * Config::kValueDim,
                                     stride * Config::kValueDim,
                                     channel < Config::kValueDim ? query.parts : 0};
  follow_last_kernel();  // only now, as all that this has read is older than that one
  float top = kLowest, total = 0.f;
  float4 sums[kRuns] = {}, fine_sums[kRuns] = {};
#pragma unroll 1
  for (int done = 0; done < query.parts; done += kAtOnce) {
    const int part = done + lane_index();
    const bool is_own = lane_index() < kAtOnce && stats.has(part);
    const Stats own = is_own ? *stats.at(part, 0) : Stats{kLowest, -infinity()};
    const float refinement =
        Config::kKeepsRemainder && is_own ? params.split.refinements[first + part * stride] : 0.f;
    float4 loaded[kAtOnce][kRuns] = {};
    JF_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      JF_UNROLL for (int run = 0; run < kRuns && outputs.has(done + i); ++run)
        loaded[i][run] =
            *reinterpret_cast<const float4*>(outputs.at(done + i, channel + 128 * run));
    }
    const float next = fmaxf(top, max_over_warp(own.max));
    const float shrink = fast_exp2((top - next) * kLog2E);
    const float own_weight = fast_exp2((own.max - next + own.log_sum) * kLog2E);
    top = next;
    total = total * shrink + sum_over_warp(own_weight);
    JF_UNROLL for (int run = 0; run < kRuns; ++run)
      sums[run] = times(sums[run], shrink), fine_sums[run] = times(fine_sums[run], shrink);
    JF_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      add_times(sums, loaded[i], __shfl_sync(kAllLanes, own_weight, i));
      if (Config::kKeepsRemainder)
        add_times(fine_sums, loaded[i], __shfl_sync(kAllLanes, own_weight * refinement, i));
    }
  }

  float peak;
  if constexpr (Config::kFindsPeaks) peak = peak_of_parts(stats);
  if (channel == 0 && params.stats) {
    Stats merged = {top, row_stats(top, total).log_sum};
    if constexpr (Config::kFindsPeaks) merged.peak = peak;
    const i64 row = problem.head_index(query.batch, head) * problem.query_rows + query.row;
    reinterpret_cast<Stats*>(params.stats)[row] = merged;
  }
  if (channel >= Config::kValueDim) return;
  const float factor = total == 0.f ? 0.f : fast_reciprocal(total);
  using T = typename Config::Element::Stored;
  JF_UNROLL for (int run = 0; run < kRuns; ++run, channel += 128) {
    const float4 out = times(sums[run], factor), fine = times(fine_sums[run], factor);
    store_four(params.out.rows<T>(query.batch, head, query.row, 1).at(0, channel), out);
    if constexpr (Config::kKeepsRemainder) {
      store_four(params.remainder.rows<Remainder>(query.batch, head, query.row, 1).at(0, channel),
                 {reachable<T>(fine.x, out.x), reachable<T>(fine.y, out.y),
                  reachable<T>(fine.z, out.z), reachable<T>(fine.w, out.w)});
    }
  }
}

// Takes every `stride`th item of a range. query_of(n) gives the nth query.
template <class Config, int kRuns, class QueryOf>
JF_INLINE void merge_items(const MergePartsParams& params, u64 first, u64 end, u32 stride,
                           QueryOf query_of) {
  constexpr u32 kEach = kChannelRuns<Config> / kRuns;
  const u32 heads = params.problem.heads;
#pragma unroll 1
  for (u64 item = first; item < end; item += stride) {
    const u64 row = item / kEach;
    merge_query<Config, kRuns>(params, query_of(row / heads), row % heads,
                               item % kEach * 128 + 4 * lane_index());
  }
}

// The shares that start within a tile divide its merging, and each has `blocks` for that.
template <class Config, int kRuns>
JF_INLINE void merge_for_share(const MergePartsParams& params, const Share<Config>& share,
                               u32 blocks) {
  constexpr u32 kWarps = Config::kThreads / 32;
  const WholePiece whole = WholePieces<Config>{params.problem}[share.first];
  const Span all = {0, whole.queries.size() * params.problem.heads * kChannelRuns<Config> / kRuns};
  const Span own = all.part(share.earlier_parts - 1, share.parts - 1);
  const u32 first = own.begin + blockIdx.x % blocks * kWarps + warp_index();
  merge_items<Config, kRuns>(params, first, own.end, blocks * kWarps, [&](int n) {
    return whole.split(params.split, whole.queries.begin + n, share.first_partial(), share.parts);
  });
}

template <class Config>
JF_INLINE void merge_shares(const MergePartsParams& params) {
  static_assert(Config::kValueDim % 128 == 0);
  constexpr int kRuns = kChannelRuns<Config>;
  const u32 blocks = gridDim.x / params.split.shares;
  __shared__ Share<Config> share;
  share.find(params.problem, params.split, blockIdx.x / blocks);
  __syncthreads();
  if (share.earlier_tiles == 0) return;
  // With few parts, whole rows take fewer trips to memory.
  share.parts <= 2 * kLoadsAtOnce / kRuns ? merge_for_share<Config, kRuns>(params, share, blocks)
                                          : merge_for_share<Config, 1>(params, share, blocks);
}

template <class Config>
JF_INLINE void merge_parts(const MergePartsParams& params) {
  if constexpr (Config::kTakesShare) {
    merge_shares<Config>(params);
    // One block is enough to keep the call from ending. The others make room for those to come.
    if (blockIdx.x == 0) follow_last_kernel();
  } else {
    constexpr u32 kWarps = Config::kThreads / 32;
    const auto list = pieces_of<Config>(params);
    const u64 items =
        u64(list.counts().split_queries) * params.problem.heads * kChannelRuns<Config>;
    merge_items<Config, 1>(params, blockIdx.x * kWarps + warp_index(), items, gridDim.x * kWarps,
                           [&](int n) -> SplitQuery { return list.split_query(n); });
    follow_last_kernel();
  }
}

}  // namespace jaxflash
