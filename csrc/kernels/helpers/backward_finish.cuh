// Turns a backward's sums into dq, unless its key tiles took turns. Each warp takes 16 channels of
// a tile, or else 16 queries.
#pragma once

#include "core/store.cuh"
#include "work/query_sums.cuh"

namespace jaxflash {

template <class Config>
JF_INLINE void backward_finish(const FinishParams& params) {
  constexpr bool kByChannel = Config::kSumsByChannel;
  constexpr int kCols = kByChannel ? Config::kSlotRows : Config::kHeadDim;
  constexpr int kRows = kByChannel ? Config::kHeadDim : Config::kSlotRows;
  static_assert(Config::kThreads == 32 * ceil_div(kRows, 16));
  const Problem& problem = params.problem;
  const BlockSlot<Config> place(problem);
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

}  // namespace jaxflash
