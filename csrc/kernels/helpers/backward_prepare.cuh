// First kernel of the backward pass: computes each query tile's RowTerms, and readies the sums.
#pragma once

#include "math/row_dot.cuh"
#include "work/backward_scratch.cuh"
#include "work/tile_table.cuh"

namespace jaxflash {

template <class Config>
constexpr int kRowLanes = Config::kThreads / Config::kSlotRows;

// By a whole warp.
template <class Config>
JF_INLINE Visitors find_visitors(const PrepareParams& params, const BlockSlot<Config>& place,
                                 Band band) {
  const int example = place.owner.example, tile = place.owner.tile, first = place.first_query();
  const Span tiles = band.keys_for({first, first + Config::kSlotRows}).tiles(Config::kTileKv);
  if (!Config::kHasPattern) return {tiles.begin, tiles.size()};
  const auto table = params.by_keys.matrix<TileBits>(example, place.head);
  const Slots<kKeys, Config::kTileKv> key_slots = {params.problem};
  const int first_slot = key_slots.first_of(place.batch, example);
  int own = 0;
  for (int n = tiles.begin + lane_index(); n < tiles.end; n += 32)
    own += table.at(first_slot + n, tile >> 5).any >> (tile & 31) & 1;
  return {tiles.begin, __reduce_add_sync(kAllLanes, own)};
}

// The main kernel writes dq wherever a key tile comes by; see sm90/backward/sum_turns.cuh.
template <class Config>
JF_INLINE void prepare_turns(const PrepareParams& params, const BlockSlot<Config>& place,
                             Visitors visitors) {
  using T = typename Config::QueryGradient;
  constexpr int kAtOnce = sizeof(uint4) / sizeof(T), kLanes = kRowLanes<Config>;
  const auto scratch = place.in(params.scratch, params.problem);
  if (threadIdx.x == 0) scratch.terms()->visitors = visitors;
  if (threadIdx.x == 0 && Config::kSumsDq) *scratch.turn() = 0;
  const auto dq = place.template rows<T>(params.dq);
  const int query = place.first_query() + threadIdx.x / kLanes;
  if (visitors.count > 0 || !dq.has(query)) return;
  for (int at = lane_index() % kLanes * kAtOnce; at < Config::kHeadDim; at += kLanes * kAtOnce)
    store_to_global(dq.at(query, at), {});
}

// By the whole grid.
JF_INLINE void zero(Fours sums) {
  const u64 threads = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < sums.count; i += threads)
    sums.start[i] = {};
}

template <class Config>
JF_INLINE void backward_prepare(const PrepareParams& params) {
  static_assert(Config::kThreads % 32 == 0);
  const Problem& problem = params.problem;
  const BlockSlot<Config> place(problem);
  const auto scratch = place.in(params.scratch, problem);
  if (threadIdx.x == 0 && blockIdx.x == 0) *params.scratch.work_counter = 0;
  if (Config::kItemRuns > 1 && blockIdx.x == 0) {
    const DividedItems& divided = params.scratch.divided;
    for (int i = threadIdx.x; i < divided.kWarps * divided.items; i += Config::kThreads)
      divided.arrivals[i] = 0;
  }
  if (Config::kFindsSlopes && threadIdx.x < scratch.kSlopeSums)
    scratch.slope_sums()[threadIdx.x] = 0.f;
  if (Config::kZeroesKeySums) zero(params.dk_sums), zero(params.dv_sums);
  if (!place.is_used()) return;
  const int row = threadIdx.x / kRowLanes<Config>, query = place.first_query() + row;

  const Band band = problem.sequence(place.owner.example).band;
  RowStats stats = {0.f, kLowest};
  float d_lse = 0.f;
  if (query < place.owner.rows) {
    const i64 at = problem.head_index(place.batch, place.head) * problem.query_rows +
                   place.owner.start + query;
    stats = params.stats[at];
    if (params.d_lse) d_lse = params.d_lse[at];
  }
  using T = const typename Config::Element::Stored;
  const bool is_padding = place.is_padding(problem);
  const float delta = !Config::kReadsOutput || is_padding
                          ? 0.f
                          : row_dot<Config::kValueDim, kRowLanes<Config>, Config::kReadsRemainder>(
                                place.template rows<T>(params.out),
                                place.template rows<const Remainder>(params.remainder),
                                place.template rows<T>(params.d_out), query);

  if constexpr (Config::kTakesTurns) {
    prepare_turns(params, place, find_visitors(params, place, band));
  } else if (Config::kSumsDq && !is_padding) {
    float4* const sums = reinterpret_cast<float4*>(scratch.sums());
    for (int i = threadIdx.x; i < scratch.kSumFloats / 4; i += Config::kThreads) sums[i] = {};
  }

  const RowSoftmax<typename Config::Element> own = {stats};
  const bool has_large_scores = __syncthreads_or(own.is_large());
  auto& terms = *scratch.terms();
  if (threadIdx.x % kRowLanes<Config> == 0) {
    terms.offset[row] = own.offset(has_large_scores);
    terms.minus_delta[row] = own.is_empty() || is_padding ? 0.f : d_lse - delta;
    terms.max[row] = own.bound();
  }
  if (threadIdx.x == 0) terms.has_large_scores = has_large_scores;
}

}  // namespace jaxflash
