// A spare thread fetches keys and values of one head of an early sequence; see work/early_keys.cuh.
#pragma once

#include "async/load.cuh"
#include "work/early_keys.cuh"

namespace jaxflash::sm90 {

template <class Tile, int kStages>
JF_INLINE void prefetch_for(const Tile (&)[kStages], const TensorMap& map, Corner from) {
  prefetch<Tile>(map, from);
}

template <class Config, class Shared>
JF_INLINE void prefetch_early_keys(const ForwardParams& params, Shared& shared) {
  // All at once, they would hold up the loads that finding the first piece takes.
  constexpr int kRows = 384, kNanosecondsEach = 16;
  constexpr int kRun = Config::kPageSize > 0 ? Config::kRunRows : Config::kTileKv;
  const Problem& problem = params.problem;
  const int example = blockIdx.x / problem.kv_heads, head = blockIdx.x % problem.kv_heads;
  const int batch = u32(example) / problem.sequences_per_batch;
  if (batch >= problem.batch) return;
  for_each_early_run<Config, kRows, kRun>(problem, example, [&](int row) {
    prefetch_for(shared.k.landing(), params.k, {problem.key_sharing.entry(batch), head, row});
    if constexpr (Shared::kLoadsValues)
      prefetch_for(shared.v.landing(), params.v, {problem.value_sharing.entry(batch), head, row});
    __nanosleep(kRun * kNanosecondsEach);
  });
}

}  // namespace jaxflash::sm90
