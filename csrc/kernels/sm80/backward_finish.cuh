// Turns the portable backward's sums into dq. Each warp takes 16 channels of a tile.
#pragma once

#include "core/store.cuh"
#include "sm80/query_sums.cuh"

namespace jaxflash::sm80 {

template <class Config>
JF_INLINE void backward_finish(const FinishParams& params) {
  static_assert(Config::kThreads == 32 * QueryTileScratch<Config>::kChannelBlocks);
  const Problem& problem = params.problem;
  const BlockSlot<Config> place(problem);
  if (!place.is_used()) return;
  const int first_channel = threadIdx.x / 32 * 16;

  Fragment<Config::kSlotRows> dq = {};
  if (!place.is_padding(problem)) {
    dq = QuerySums<Config>{place.in(params.scratch, problem)}.read(first_channel);
    if (Config::kAppliesScale) dq.scale(problem.scale.scalar<float>(place.owner.example, 0));
  }
  const auto rows = place.template rows<typename Config::QueryGradient>(params.dq);
  store_channels<Config::kHeadDim>(dq, rows, place.first_query(), first_channel);
}

}  // namespace jaxflash::sm80
