// The float32 sums of one query tile's dq, which backward_prepare.cuh zeroes.
//
// They are in register order, 16 rows by 8 columns at a time. There the four floats of a lane lie
// side by side if one instruction can add them, and 32 apart if not. Every access is then
// contiguous. The rows are channels, except in Hopper's tiles of more than 64 queries.
#pragma once

#include "work/backward_scratch.cuh"

namespace jaxflash {

template <class Config>
struct QuerySums {
  QueryTileScratch<Config> tile;

  template <int kCols>
  JF_INLINE void add(const Fragment<kCols>& dq, int first_channel, int first_query) const {
    float* const start = tile.sums() + (first_channel * Config::kSlotRows + 16 * first_query);
    JF_UNROLL for (int i = 0; i < dq.kSize; i += Config::kAddsVectors ? 4 : 1) {
      if constexpr (Config::kAddsVectors) {
        add_to_global(reinterpret_cast<float4*>(start) + 8 * i + lane_index(), dq.four(i));
      } else {
        atomicAdd(start + 32 * i + lane_index(), dq[i]);
      }
    }
  }

  template <int kCols>
  JF_INLINE Fragment<kCols> read(int first_row) const {
    const float* const start = tile.sums() + first_row * kCols;
    Fragment<kCols> dq = {};
    JF_UNROLL for (int i = 0; i < dq.kSize; i += Config::kAddsVectors ? 4 : 1) {
      if constexpr (Config::kAddsVectors) {
        dq.add_four(i, load_global(reinterpret_cast<const float4*>(start) + 8 * i + lane_index()));
      } else {
        dq[i] = load_global(start + 32 * i + lane_index());
      }
    }
    return dq;
  }
};

}  // namespace jaxflash
