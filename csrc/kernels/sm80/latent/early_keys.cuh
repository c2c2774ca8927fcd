// Memory would idle for five microseconds while the blocks find their shares and describe their
// first items. So a warp of each brings into L2 the keys with which its share starts, if the
// sequences are equally long. If not, some other block reads them.
//
// Every instruction here adds to that wait. So it has no integer division, and serves only calls
// whose sequences each have their own length and row of the table, and all have the same cache.
#pragma once

#include "async/load.cuh"
#include "core/lengths.cuh"

namespace jaxflash::sm80 {

template <class Config>
JF_INLINE Span guess_keys(const Problem& problem, int example) {
  if constexpr (kReadsLengths<Config>) {
    const int length = load_global(static_cast<const int*>(problem.sequences.data) + example);
    return {0, lesser(length, problem.page_table.cols * Config::kPageSize)};
  } else {
    const Band band = static_cast<const Sequence*>(problem.sequences.data)[example].band;
    return band.keys_for(band.queries());
  }
}

template <class Config>
JF_INLINE void prefetch_early_keys(const ForwardParams& params) {
#if __CUDA_ARCH__ >= 900
  using Element = const typename Config::Element;
  constexpr int kPageSize = Config::kPageSize, kRows = 224, kRun = kPageSize % 16 == 0 ? 16 : 1;
  constexpr int kRowBytes = Config::kHeadDim * sizeof(Element);
  const Problem& problem = params.problem;
  const int examples = problem.batch * problem.sequences_per_batch;
  const auto is_own = [](Sharing x) { return x.outer_examples == 1 & x.inner_entries == 1; };
  const bool is_simple = is_own(problem.sequences.sharing) & is_own(problem.page_table.sharing) &
                         problem.key_sharing.outer_examples >= problem.batch &
                         problem.key_sharing.inner_entries == 1;
  // Where the share ends, counted in sequences. If it nearly has a whole one, none is cut.
  const float each = examples * fast_reciprocal(gridDim.x);
  const float end = (blockIdx.x + 1) * (each > 0.94f ? fmaxf(each, 1.f) : each);
  const int example = end - 0x1p-10f, columns = problem.page_table.cols;
  if (!(is_simple & example < examples & problem.heads == Config::kPackedHeads)) return;

  const Span keys = guess_keys<Config>(problem, example);
  const int* const numbers =
      static_cast<const int*>(problem.page_table.data) + i64(example) * columns;
  asm volatile("prefetch.global.L1 [%0];" ::"l"(numbers + lesser(8 * lane_index(), columns - 1)));
  if (lane_index() == 0 && problem.sequences_per_batch == 1) {
    prefetch(params.q.rows<Element>(example, 0, 0, 0).data,
             problem.query_rows * Config::kPackedHeads * kRowBytes);
  }
  const PageTable table = {{numbers, 1, columns}, kPageSize, problem.key_rows / kPageSize};
  const int taken = lesser(int(keys.size() * (end - example)), keys.size());
  const Span runs = Span{keys.begin, keys.begin + taken}.tiles(kRun);
  const int least = greater(runs.begin, runs.end - kRows / kRun);
#pragma unroll 1
  for (int run = runs.end - 1 - lane_index(); run >= least; run -= 32) {
    prefetch_for_one_read(
        static_cast<const char*>(params.k.data) + i64(table.row(run * kRun)) * kRowBytes,
        kRun * kRowBytes);
  }
#endif
}

}  // namespace jaxflash::sm80
