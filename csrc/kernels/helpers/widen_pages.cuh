// Copies the keys and values that a call reads from an 8-bit cache into 16-bit arrays, times their
// tokens' scales. A block takes Config::kTokens of one sequence, with all their heads.
#pragma once

#include "core/elements.cuh"

namespace jaxflash {

struct WidenPagesParams {
  Tensor key_cache, value_cache, key_scales, value_scales;
  Tensor keys, values;
  int blocks_each;  // for each sequence
  Problem problem;
};

// `rows` are where the tokens lie in the cache, and `targets` where they go.
template <class Config, int kChannels>
JF_INLINE void widen_tokens(const Tensor& to, const Tensor& cache, const Tensor& scales,
                            int to_batch, int entry, u32 heads, Span targets, const int* rows) {
  using Cached = typename Config::Cached;
  constexpr u32 kRuns = kChannels / 8, kAtOnce = 4;
  const u32 count = targets.size() * heads * kRuns;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < count; first += kAtOnce * Config::kThreads) {
    uint2 narrow[kAtOnce];
    float scale[kAtOnce];
    void* places[kAtOnce];
    JF_UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const u32 index = min(first + n * Config::kThreads, count - 1), channel = index % kRuns * 8;
      const int token = index / kRuns / heads, head = index / kRuns % heads;
      narrow[n] = load_global(reinterpret_cast<const uint2*>(
          cache.rows<const Cached>(entry, head, rows[token], 1).at(0, channel)));
      scale[n] = load_global(scales.rows<const float>(entry, head, rows[token], 1).data);
      places[n] = to.rows<typename Config::Element>(to_batch, head, targets.begin + token, 1)
                      .at(0, channel);
    }
    JF_UNROLL for (int n = 0; n < kAtOnce; ++n) {
      store_to_global(places[n], widen<typename Config::Element, Cached>(narrow[n], scale[n]),
                      first + n * Config::kThreads < count);
    }
  }
}

// The forward loads those before the band as zeros; see live.h.
JF_INLINE Span keys_to_widen(Band band) {
  return {band.keys_for(band.queries()).begin, band.key_length};
}

// Takes an example's tokens from `first` on to the copy's batch element `to_batch`, from `to_row`
// on.
template <class Config>
JF_INLINE void widen_block(const WidenPagesParams& params, int example, int first, int to_batch,
                           int to_row) {
  const Problem& problem = params.problem;
  const Span tokens =
      keys_to_widen(problem.sequence(example).band).overlap({first, first + Config::kTokens});
  if (tokens.empty()) return;

  __shared__ int rows[Config::kTokens];
  const PageTable table = problem.pages_of(example, Config::kPageSize);
  if (threadIdx.x < tokens.size()) rows[threadIdx.x] = table.row(tokens.begin + threadIdx.x);
  __syncthreads();
  const int batch = u32(example) / problem.sequences_per_batch;
  const Span targets = {to_row + (tokens.begin - first), to_row + (tokens.end - first)};
  widen_tokens<Config, Config::kHeadDim>(params.keys, params.key_cache, params.key_scales, to_batch,
                                         problem.key_sharing.entry(batch), problem.kv_heads,
                                         targets, rows);
  widen_tokens<Config, Config::kValueDim>(params.values, params.value_cache, params.value_scales,
                                          to_batch, problem.value_sharing.entry(batch),
                                          problem.kv_heads, targets, rows);
}

template <class Config>
JF_INLINE void widen_pages(const WidenPagesParams& params) {
  const int example = blockIdx.x / params.blocks_each;
  const int first = blockIdx.x % params.blocks_each * Config::kTokens;
  widen_block<Config>(params, example, first, example, first);
}

}  // namespace jaxflash
