// Zeroes a work counter, and finds the query slots of the empty sequences at the end of a table.
// Claiming each of them for each head would take a microsecond. It runs as one block.
#pragma once

#include "work/schedule.cuh"
#include "work/slots.cuh"

namespace jaxflash {

struct SpareSlotsParams {
  SkippingCounter* counter;
  Problem problem;
};

template <class Config>
JF_INLINE void spare_slots(const SpareSlotsParams& params) {
  const Problem& problem = params.problem;
  const Slots<kQueries, Config::kTileQueries> slots = {problem};
  const u32 each = problem.sequences_per_batch;
  const Span all = {0, int(slots.count())};
  __shared__ Span spare;
  if (threadIdx.x == 0) spare = all;
  __syncthreads();
  Span own = all;
#pragma unroll 4
  for (u32 example = threadIdx.x; example < problem.batch * each; example += Config::kThreads) {
    const Sequence& sequence = problem.sequence(example);
    const int first = slots.first_of(example / each, example, sequence.query_start);
    const int tiles = ceil_div(sequence.query_rows, Config::kTileQueries);
    // The last sequence holds the rows that follow the empty ones.
    const Span left = example % each == each - 1 ? Span{0, first} : Span{first + tiles, all.end};
    if (tiles > 0) own = own.overlap(left);
  }
  own = {__reduce_max_sync(kAllLanes, own.begin), __reduce_min_sync(kAllLanes, own.end)};
  if (lane_index() == 0) atomicMax(&spare.begin, own.begin), atomicMin(&spare.end, own.end);
  __syncthreads();
  if (threadIdx.x == 0) *params.counter = {0, spare};
}

}  // namespace jaxflash
