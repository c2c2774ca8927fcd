// A warp fetches the keys with which its block's share starts if the sequences are equally long;
// see work/early_keys.cuh. Where they are few, several blocks divide each.
#pragma once

#include "async/load.cuh"
#include "work/early_keys.cuh"

namespace jaxflash::sm80 {

template <class Config>
JF_INLINE void prefetch_early_keys(const ForwardParams& params) {
#if __CUDA_ARCH__ >= 900
  // All at once, they would hold up the loads that finding the share takes.
  constexpr int kRows = 128, kAtOnce = 16;
  using Cached = const typename Config::Cached;
  const Problem& problem = params.problem;
  const int examples = problem.batch * problem.sequences_per_batch;
  const u32 parts = greater(gridDim.x / examples, 1u);
  const int example = blockIdx.x / parts * ceil_div(examples, int(gridDim.x));
  if (example >= examples || problem.heads > Config::kPackedHeads || lane_index() >= kAtOnce)
    return;
  const int entry = problem.key_sharing.entry(u32(example) / problem.sequences_per_batch);
  const auto cache = params.k.rows<Cached>(entry, 0, 0, problem.key_rows);
  for_each_early_run<Config::kPageSize, kRows, 1>(
      problem, example, lane_index(), kAtOnce,
      [&](int row) { prefetch(cache.at(row, 0), Config::kHeadDim * sizeof(Cached)); },
      blockIdx.x % parts, parts);
#endif
}

}  // namespace jaxflash::sm80
