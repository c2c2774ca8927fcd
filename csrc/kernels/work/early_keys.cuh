// In decoding, memory would idle for some microseconds while split_keys.cuh lists the pieces. So
// each block brings into L2 the last keys of one sequence, with which some piece is likely to
// start.
#pragma once

#include "core/lengths.cuh"
#include "semantics/pages.h"

namespace jaxflash {

// Calls fetch(first row in the key's array) for runs of kRun keys. It counts back through about
// kRows keys from the sequence's end.
//
// What this reads is older than the last kernel, so it need not wait for that.
template <class Config, int kRows, int kRun, class Fetch>
JF_INLINE void for_each_early_run(const Problem& problem, int example, Fetch fetch) {
  constexpr int kPageSize = Config::kPageSize;
  const Sequence& sequence = sequence_of<Config>(problem, example);
  const Span runs = sequence.band.keys_for(sequence.band.queries()).tiles(kRun);
  const int least = greater(runs.begin, runs.end - kRows / kRun);
#pragma unroll 1
  for (int run = runs.end - 1; run >= least; --run) {
    int row = sequence.key_start + run * kRun;
    if constexpr (kPageSize > 0) row = problem.pages_of(example, kPageSize).row(row);
    fetch(row);
  }
}

}  // namespace jaxflash
