// Memory would idle for some microseconds while split_keys.cuh shares out the keys. So a warp of
// each block brings into L2 those with which its share starts if the sequences are equally long.
#pragma once

#include "async/load.cuh"

namespace jaxflash::sm80 {

// What this reads is older than the last kernel, so it need not wait for that.
template <class Config>
JF_INLINE void prefetch_early_keys(const ForwardParams& params) {
#if __CUDA_ARCH__ >= 900
  // All at once, they would hold up the loads that finding the share takes.
  constexpr int kRows = 128, kAtOnce = 16;
  using Cached = const typename Config::Cached;
  const Problem& problem = params.problem;
  const int examples = problem.batch * problem.sequences_per_batch;
  const int example = blockIdx.x * ceil_div(examples, int(gridDim.x));
  if (example >= examples || problem.heads > Config::kPackedHeads || lane_index() >= kAtOnce)
    return;
  const Band band = problem.sequence(example).band;
  const Span keys = band.keys_for(band.queries());
  const PageTable table = {problem.page_table.matrix<int>(example, 0), Config::kPageSize,
                           problem.key_rows / Config::kPageSize};
  const int entry = problem.key_sharing.entry(u32(example) / problem.sequences_per_batch);
  const auto cache = params.k.rows<Cached>(entry, 0, 0, problem.key_rows);
  const int least = greater(keys.begin, keys.end - kRows);
#pragma unroll 1
  for (int key = keys.end - 1 - lane_index(); key >= least; key -= kAtOnce)
    prefetch(cache.at(table.row(key), 0), Config::kHeadDim * sizeof(Cached));
#endif
}

}  // namespace jaxflash::sm80
