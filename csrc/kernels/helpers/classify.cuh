// Fills a tile table. A team of warps writes one word: each lane takes a tile, and each warp some
// of its queries, against just the keys that the band lets those see.
#pragma once

#include "math/functions.cuh"
#include "work/slots.cuh"
#include "work/tile_table.cuh"

namespace jaxflash {

template <class Config>
JF_INLINE void classify(const ClassifyParams& params) {
  constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv, kRun = Config::kWarpQueries;
  constexpr int kWarps = ceil_div(kTileQ, kRun);
  constexpr bool kByKeys = Config::kByKeys;
  constexpr int kTeams = Config::kThreads / 32 / kWarps;
  const Problem& problem = params.problem;
  const Side& table = params.table;
  if (params.work_counter && blockIdx.x == 0 && threadIdx.x == 0) *params.work_counter = 0;
  const u32 team = warp_index() / kWarps, index = min(blockIdx.x * kTeams + team, params.words - 1);
  const u32 line = index / table.cols, matrix = line / table.rows;
  const int warp = warp_index() % kWarps, head = matrix % table.heads;

  const Slots<kByKeys ? kKeys : kQueries, kByKeys ? kTileKv : kTileQ> slots = {problem};
  const SlotOwner owner = slots.owner(matrix / table.heads, line % table.rows);
  const int other_tile = index % table.cols * 32 + lane_index();
  const int first_query =
      (kByKeys ? other_tile : owner.tile) * kTileQ + kRun * warp - params.query_shift;
  const int first_key = (kByKeys ? owner.tile : other_tile) * kTileKv;

  const Band band = problem.sequence(owner.example).band;
  const Span queries =
      band.queries().overlap({first_query, first_query + lesser(kRun, kTileQ - kRun * warp)});
  const Span keys = band.keys_for(queries).overlap({first_key, first_key + kTileKv});
  Coverage coverage = kNoTile;
  if (!keys.empty()) {
    const GlobalNumbers numbers = {GlobalNumbers::of_example<Config>(problem, owner.example),
                                   GlobalNumbers::of_head<Config>(problem, owner.example, head)};
    coverage = pattern_of<Config>(problem, problem.patterns, owner.example, head, numbers)
                   .coverage(queries, keys);
  }

  __shared__ TileBits of_warp[kTeams][kWarps];
  const TileBits own = {__ballot_sync(kAllLanes, coverage.any),
                        __ballot_sync(kAllLanes, coverage.all)};
  if (lane_index() == 0) of_warp[team][warp] = own;
  __syncthreads();
  if (threadIdx.x % (32 * kWarps) > 0) return;
  TileBits word = own;
  for (TileBits bits : of_warp[team]) word.any |= bits.any, word.all &= bits.all;
  static_cast<TileBits*>(const_cast<void*>(table.data))[index] = word;
}

}  // namespace jaxflash
