// Turns a backward's float32 sums into gradients. The first blocks each take a tile of dq, unless
// the key tiles took turns. The others take dk and dv, if several items had a part in those.
#pragma once

#include "core/store.cuh"
#include "work/query_sums.cuh"

namespace jaxflash {

// Each warp takes 16 channels, or else 16 queries.
template <class Config>
JF_INLINE void finish_queries(const FinishParams& params) {
  constexpr bool kByChannel = Config::kSumsByChannel;
  constexpr int kCols = kByChannel ? Config::kSlotRows : Config::kHeadDim;
  constexpr int kRows = kByChannel ? Config::kHeadDim : Config::kSlotRows;
  static_assert(Config::kThreads == 32 * ceil_div(kRows, 16));
  const Problem& problem = params.problem;
  const BlockSlot<Config> place(problem, params.query_blocks);
  if (!place.is_used()) return;
  const int first_row = 16 * warp_index();

  Fragment<kCols> dq = {};
  if (!place.is_padding(problem)) {
    dq = QuerySums<Config>{place.in(params.scratch, problem)}.template read<kCols>(first_row);
    if (Config::kAppliesScale) dq.scale(problem.scale.scalar<float>(place.owner.example, 0));
  }
  const auto rows = place.template rows<typename Config::QueryGradient>(params.dq);
  if constexpr (kByChannel) {
    store_channels<Config::kHeadDim>(dq, rows, place.first_query(), first_row);
  } else {
    store_tokens(dq, rows, place.first_query() + first_row);
  }
}

// Two neighbouring lanes take eight channels of dk or dv. Where parts are many, kPartLanes such
// pairs divide them. The order of the additions is fixed.
template <class Config>
JF_INLINE void finish_keys(const FinishParams& params) {
  constexpr int kLanes = Config::kPartLanes, kAtOnce = Config::kPartsAtOnce;
  constexpr u32 kRuns = (Config::kHeadDim + Config::kValueDim) / 8;
  static_assert(kLanes == 1 || kLanes == 16, "so that a warp's lanes shuffle together");
  const Problem& problem = params.problem;
  const u64 thread = u64(blockIdx.x - params.query_blocks) * Config::kThreads + threadIdx.x;
  const u64 run = thread / (2 * kLanes);
  if (run / kRuns >= problem.batch * u64(problem.key_rows) * problem.kv_heads) return;
  const u32 row = run / kRuns, head = row % problem.kv_heads, token = row / problem.kv_heads;
  const int batch = token / problem.key_rows, key = token % problem.key_rows;
  const int place = run % kRuns * 8 + thread % 2 * 4, first_part = thread / 2 % kLanes;
  const bool is_value = place >= Config::kHeadDim;
  const int channel = place - is_value * Config::kHeadDim;

  const Tensor& sums = is_value ? params.dv_sums : params.dk_sums;
  const Rows<const float> parts = {sums.rows<const float>(batch, head * params.parts, key, 1).data,
                                   sums.head_stride, params.parts};
  Fragment<8> total = {};
#pragma unroll 1
  for (int part = first_part; parts.has(part); part += kAtOnce * kLanes) {
    float4 loaded[kAtOnce] = {};
    JF_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      if (parts.has(part + i * kLanes))
        loaded[i] = __ldcs(reinterpret_cast<const float4*>(parts.at(part + i * kLanes, channel)));
    }
    JF_UNROLL for (int i = 0; i < kAtOnce; ++i)
      total.add_four(0, loaded[i]);
  }
  JF_UNROLL for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    JF_UNROLL for (int i = 0; i < total.kSize; ++i)
      total[i] += __shfl_xor_sync(kAllLanes, total[i], lanes);
  }
  const Tensor& gradient = is_value ? params.dv : params.dk;
  const auto rows = gradient.rows<typename Config::KeyGradient>(batch, head, key, 1);
  if (first_part == 0) store_four(rows.at(0, channel), total.four(0));
}

template <class Config>
JF_INLINE void backward_finish(const FinishParams& params) {
  if constexpr (Config::kSumsDq && !Config::kTakesTurns) {
    if (blockIdx.x < params.query_blocks) return finish_queries<Config>(params);
  }
  if constexpr (Config::kPartsAtOnce > 0) finish_keys<Config>(params);
}

}  // namespace jaxflash
