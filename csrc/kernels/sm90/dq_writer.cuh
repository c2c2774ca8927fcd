// Adds a warp's share of dq to the sums in global memory.
//
// With kReproducible, the key tiles that meet a query tile take turns in ascending order, which is
// also the order in which they were claimed. A warp adds to the same floats in every block, so each
// of the eight warps has its own counter and none waits for its neighbours.
#pragma once

#include "sm90/backward_pipeline.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct DqWriter {
  using Scratch = QueryTileScratch<Config>;
  static_assert(Scratch::kTurns == kBackwardWarps);

  const BackwardScratch& scratch;
  float4* const staging;
  const int warp;
  u32* held_turn = nullptr;

  // Both of these belong where the warp would otherwise wait for the tensor cores.
  JF_INLINE void await_turn(const BackwardStep<Config>& step) {
    if (!Config::kReproducible) return;
    held_turn = Scratch{scratch, step.scratch_index}.turns() + warp;
    while (load_acquire(held_turn) != step.turn()) {
    }
  }

  JF_INLINE void pass_turn() {
    if (!Config::kReproducible || !held_turn) return;
    if (Config::kStagesDq) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    if (lane_index() == 0) increment_release(held_turn);
    held_turn = nullptr;
  }

  // The fragment's rows are channels and its columns are queries.
  template <int kQueries>
  JF_INLINE void add(const Fragment<kQueries>& dq, const BackwardStep<Config>& step,
                     int first_channel, int first_query) {
    if (Config::kHeadDim % kPanelCols != 0 && first_channel >= Config::kHeadDim) return;
    float4* const sums = Scratch{scratch, step.scratch_index}.sums(first_channel, first_query);
    if constexpr (Config::kStagesDq) {
      float4* const own = staging + first_channel * Config::kTileQ / 4 + 4 * first_query;
      drain();
      __syncwarp();
      JF_UNROLL for (int i = 0; i < dq.kSize; i += 4) {
        own[8 * i + lane_index()] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
      }
      fence_for_async_reads();
      __syncwarp();
      if (lane_index() == 0) {
        asm volatile(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
            "cp.async.bulk.commit_group;" ::"l"(sums),
            "r"(shared_address(own)), "n"(32 * sizeof dq)
            : "memory");
      }
    } else {
      JF_UNROLL for (int i = 0; i < dq.kSize; i += 4) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + lane_index() + 8 * i),
                     "f"(dq[i]), "f"(dq[i + 1]), "f"(dq[i + 2]), "f"(dq[i + 3])
                     : "memory");
      }
    }
  }

  // Waits until the copy engine has read the staging buffer.
  JF_INLINE void drain() const {
    if (Config::kStagesDq) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
};

}  // namespace jaxflash::sm90
