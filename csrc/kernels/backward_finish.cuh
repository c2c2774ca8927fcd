// Last kernel of the backward pass: turns the sums into dq. Each warp takes 16 channels of a tile.
#pragma once

#include "backward_scratch.cuh"

namespace jaxflash {

template <class Config>
JF_INLINE void backward_finish(const FinishParams& params) {
  static_assert(Config::kThreads == 32 * QueryTileScratch<Config>::kChannelBlocks);
  const Problem& problem = params.problem;
  const QueryTile place = QueryTile::of_block<Config>(problem);
  const int first_channel = threadIdx.x / 32 * 16;
  const float4* const sums = place.in<Config>(params.scratch, problem).sums(first_channel);

  Fragment<Config::kTileQ> dq;
  JF_UNROLL for (int i = 0; i < dq.kSize; i += 4) {
    const float4 four = __ldg(sums + 8 * i + lane_index());
    dq[i] = four.x, dq[i + 1] = four.y, dq[i + 2] = four.z, dq[i + 3] = four.w;
  }
  if (Config::kAppliesScale) dq.scale(problem.scale[place.batch]);
  const auto rows =
      params.dq.rows<typename Config::QueryGradient>(place.batch, place.head, problem.query_length);
  store_channels<Config::kHeadDim>(dq, rows, place.tile * Config::kTileQ, first_channel);
}

}  // namespace jaxflash
