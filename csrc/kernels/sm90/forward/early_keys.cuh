// In decoding, memory would idle for some microseconds while split_keys.cuh lists the pieces. So a
// spare thread of each block brings into L2 the last keys and values of one head of one sequence,
// with which some piece is likely to start.
//
// What this reads is older than the last kernel, so it need not wait for that.
#pragma once

#include "async/load.cuh"
#include "core/lengths.cuh"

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
  const Sequence& sequence = sequence_of<Config>(problem, example);
  const Span runs = sequence.band.keys_for(sequence.band.queries()).tiles(kRun);
  const int least = greater(runs.begin, runs.end - kRows / kRun);
#pragma unroll 1
  for (int run = runs.end - 1; run >= least; --run) {
    int row = sequence.key_start + run * kRun;
    if constexpr (Config::kPageSize > 0)
      row = problem.pages_of(example, Config::kPageSize).row(row);
    prefetch_for(shared.k.landing(), params.k, {problem.key_sharing.entry(batch), head, row});
    if constexpr (Shared::kLoadsValues)
      prefetch_for(shared.v.landing(), params.v, {problem.value_sharing.entry(batch), head, row});
    __nanosleep(kRun * kNanosecondsEach);
  }
}

}  // namespace jaxflash::sm90
