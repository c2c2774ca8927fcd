// Lists the pieces of a forward, from the lengths that it finds on the device; see pieces.cuh.
//
// It runs as one block. Each thread takes a run of query slots, the longest of a sequence first.
#pragma once

#include "pieces.cuh"
#include "slots.cuh"

namespace jaxflash {

// Sums over the threads before this one, and over all.
template <int kCount, int kThreads>
struct BlockSums {
  u64 before[kCount], total[kCount];

  JF_INLINE explicit BlockSums(const u64 (&own)[kCount]) {
    __shared__ u64 of_warp[kThreads / 32][kCount];
    JF_UNROLL for (int i = 0; i < kCount; ++i) {
      u64 running = own[i];
      JF_UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
        const u64 earlier = __shfl_up_sync(kAllLanes, running, lanes);
        if (lane_index() >= lanes) running += earlier;
      }
      if (lane_index() == 31) of_warp[warp_index()][i] = running;
      before[i] = running - own[i], total[i] = 0;
    }
    __syncthreads();
    JF_UNROLL for (int warp = 0; warp < kThreads / 32; ++warp) {
      JF_UNROLL for (int i = 0; i < kCount; ++i) {
        if (warp < warp_index()) before[i] += of_warp[warp][i];
        total[i] += of_warp[warp][i];
      }
    }
  }
};

// A tile of queries with all its keys.
struct WholePiece {
  Piece piece;
  Span queries;  // that the sequence owns
  int query_start, query_length;

  JF_INLINE int parts(const SplitKeysParams& params, u32 part_tiles) const {
    if (query_length > params.most_queries) return 1;
    return lesser(greater(piece.key_tiles.size() / part_tiles, 1), params.most_parts);
  }
};

template <class Config, class Body>
JF_INLINE void for_each_own_tile(const Problem& problem, Body body) {
  constexpr int kTileQueries = Config::kTileQueries;
  const Slots<kQueries, kTileQueries> slots = {problem};
  const u32 all = problem.batch * slots.count(), run = (all - 1) / Config::kThreads + 1;
#pragma unroll 1
  for (u32 n = threadIdx.x * run; n < min((threadIdx.x + 1) * run, all); ++n) {
    const int batch = n / slots.count(), slot = slots.count() - 1 - n % slots.count();
    const SlotOwner owner = slots.owner(batch, slot);
    if (!slots.is_used(owner)) continue;
    const Band band = problem.sequence(owner.example).band;
    const int first = owner.tile * kTileQueries;
    const Span queries = {first, lesser(first + kTileQueries, owner.rows)};
    const Span key_tiles = band.keys_for(queries).tiles(Config::kTileKv);
    body(WholePiece{{batch, owner.example, slot, owner.tile, key_tiles, kWhole, true},
                    queries,
                    owner.start,
                    band.query_length});
  }
}

template <class Config>
JF_INLINE void split_keys(const SplitKeysParams& params) {
  const Problem& problem = params.problem;
  const Pieces list = {params.split};

  // Rounding this up and the parts down keeps the partial results within `wanted_items`.
  u32 part_tiles = params.least_tiles;
  if (params.wanted_items) {
    u64 tiles[1] = {};
    for_each_own_tile<Config>(problem,
                              [&](WholePiece whole) { tiles[0] += whole.piece.key_tiles.size(); });
    const u64 steps =
        BlockSums<1, Config::kThreads>(tiles).total[0] * (problem.heads / Config::kPackedHeads);
    const u64 share = (steps + params.wanted_items - 1) / params.wanted_items;
    part_tiles = max(part_tiles, u32(min(share, u64(kMaxLength))));
  }

  enum { kPieces, kPartials, kSplitQueries, kLists };
  u64 own[kLists] = {};
  for_each_own_tile<Config>(problem, [&](WholePiece whole) {
    const int parts = whole.parts(params, part_tiles);
    own[kPieces] += parts;
    if (parts > 1) own[kPartials] += parts, own[kSplitQueries] += whole.queries.size();
  });
  const BlockSums<kLists, Config::kThreads> sums(own);
  if (threadIdx.x == 0) {
    list.counts() = {u32(sums.total[kPieces]), u32(sums.total[kSplitQueries])};
    if (params.work_counter) *params.work_counter = 0;
  }

  int pieces = sums.before[kPieces], partials = sums.before[kPartials];
  int split_queries = sums.before[kSplitQueries];
  for_each_own_tile<Config>(problem, [&](WholePiece whole) {
    Piece piece = whole.piece;
    const int parts = whole.parts(params, part_tiles), tiles = piece.key_tiles.size();
    for (int query = whole.queries.begin; parts > 1 && query < whole.queries.end; ++query) {
      list.split_query(split_queries++) = {
          piece.batch, whole.query_start + query,
          partials * params.split.queries + query - whole.queries.begin,
          query < whole.query_length ? parts : 0};
    }
    const int each = tiles / parts, longer_parts = tiles % parts;
    for (int part = 0; part < parts; ++part) {
      piece.key_tiles.end = piece.key_tiles.begin + each + (part < longer_parts);
      if (parts > 1) piece.partial = partials++;
      list[pieces++] = piece;
      piece.key_tiles.begin = piece.key_tiles.end, piece.is_first = false;
    }
  });
}

}  // namespace jaxflash
