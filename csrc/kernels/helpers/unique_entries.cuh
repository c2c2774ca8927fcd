// Sorts each row of small integers, drops repeats and negative ones, and ends it with -1.
//
// A block marks its row's entries among bits in shared memory, and then reads those out.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

struct UniqueEntriesParams {
  const int* entries;
  int* clean;
  int columns;
};

template <class Config>
JF_INLINE void unique_entries(const UniqueEntriesParams& params) {
  constexpr int kThreads = Config::kThreads, kEach = Config::kWordsEach, kWords = kThreads * kEach;
  constexpr int kAtOnce = Config::kEntriesAtOnce;
  static_assert(kEach % 2 == 1, "or the threads' runs of words would start in the same banks");
  struct Shared {
    u32 words[kWords];
    int totals[kThreads / 32], found[kAtOnce];
  };
  Shared& shared = shared_storage<Config, Shared>();
  const i64 start = i64(blockIdx.x) * params.columns;
  for (int i = threadIdx.x; i < kWords; i += kThreads) shared.words[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < params.columns; i += kThreads) {
    const u32 entry = params.entries[start + i];
    if (entry / 32 < kWords) atomicOr(&shared.words[entry / 32], 1u << entry % 32);
  }
  __syncthreads();

  const int first = threadIdx.x * kEach;
  int own = 0;
  for (int n = 0; n < kEach; ++n) own += __popc(shared.words[first + n]);
  const int end = running_sum(own);
  if (lane_index() == 31) shared.totals[warp_index()] = end;
  __syncthreads();
  int place = end - own, total = 0;
  JF_UNROLL for (int warp = 0; warp < kThreads / 32; ++warp) {
    total += shared.totals[warp];
    if (warp < warp_index()) place += shared.totals[warp];
  }

  // Through shared memory, as a thread's own entries would each cost a transaction.
  int word = first;
  u32 bits = shared.words[word];
  for (int done = 0; done < params.columns; done += kAtOnce) {
    for (; own > 0 && place < done + kAtOnce; --own, bits &= bits - 1) {
      while (!bits) bits = shared.words[++word];
      shared.found[place++ - done] = 32 * word + __ffs(bits) - 1;
    }
    __syncthreads();
    for (int i = done + threadIdx.x; i < lesser(done + kAtOnce, params.columns); i += kThreads)
      params.clean[start + i] = i < total ? shared.found[i - done] : -1;
    __syncthreads();
  }
}

}  // namespace jaxflash
