// Memory would idle for some microseconds while the blocks find their shares. So a warp of each
// brings into L2 the keys with which its share starts, if the sequences are equally long. If not,
// some other block reads them. Where sequences are few, several blocks divide each.
#pragma once

#include "async/load.cuh"
#include "core/lengths.cuh"

namespace jaxflash::sm80 {

template <class Config>
JF_INLINE void prefetch_early_keys(const ForwardParams& params) {
#if __CUDA_ARCH__ >= 900
  constexpr int kRows = 128, kRun = Config::kPageSize % 16 == 0 ? 16 : 1;
  using Cached = const typename Config::Cached;
  const Problem& problem = params.problem;
  const int examples = problem.batch * problem.sequences_per_batch;
  const u32 parts = greater(gridDim.x / examples, 1u);
  const int example = blockIdx.x / parts * ceil_div(examples, int(gridDim.x));
  if (example >= examples || problem.heads > Config::kPackedHeads) return;
  const int entry = problem.key_sharing.entry(u32(example) / problem.sequences_per_batch);
  const auto cache = params.k.rows<Cached>(entry, 0, 0, problem.key_rows);
  const PageTable table = problem.pages_of(example, Config::kPageSize);
  const Band band = sequence_of<Config>(problem, example).band;
  const Span runs = band.keys_for(band.queries()).tiles(kRun).part(blockIdx.x % parts, parts);
  const int end = runs.end;
#pragma unroll 1
  for (int run = end - 1 - lane_index(); run >= greater(runs.begin, end - kRows / kRun); run -= 32)
    prefetch(cache.at(table.row(run * kRun), 0), kRun * Config::kHeadDim * sizeof(Cached));
#endif
}

}  // namespace jaxflash::sm80
