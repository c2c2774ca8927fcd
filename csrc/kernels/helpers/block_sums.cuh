// A running sum over the threads of a block.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

// Sums over the threads before this one, and over all.
template <int kCount, int kThreads>
struct BlockSums {
  u64 before[kCount], total[kCount];

  JF_INLINE explicit BlockSums(const u64 (&own)[kCount]) {
    __shared__ u64 of_warp[kThreads / 32][kCount];
    JF_UNROLL for (int i = 0; i < kCount; ++i) {
      const u64 running = running_sum(own[i]);
      if (lane_index() == 31) of_warp[warp_index()][i] = running;
      before[i] = running - own[i], total[i] = 0;
    }
    __syncthreads();
    JF_UNROLL for (int warp = 0; warp < kThreads / 32; ++warp) {
      JF_UNROLL for (int i = 0; i < kCount; ++i) {
        if (warp < warp_index()) before[i] += of_warp[warp][i];
        total[i] += of_warp[warp][i];
      }
    }
  }
};

}  // namespace jaxflash
