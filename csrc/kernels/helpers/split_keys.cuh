// Lists a split-KV forward's pieces, from the lengths that it finds on the device; see pieces.cuh.
//
// One block does that. With Config::kReadsLengths, the others check the pages meanwhile.
#pragma once

#include "helpers/shrinking_parts.cuh"

namespace jaxflash {

// Gives each sequence a sink: NaN if it lacks keys, and otherwise none. Either one warp or the
// whole block takes a sequence.
template <class Config>
JF_INLINE void check_pages(const Problem& problem, int block) {
  constexpr int kWarps = Config::kThreads / 32, kEach = Config::kHasLongRows ? kWarps : 1;
  const int example = block * (kWarps / kEach) + warp_index() / kEach;
  if (example >= problem.batch) return;
  const Span keys = sequence_of<Config>(problem, example).band.keys();
  bool lacks =
      lacks_keys<Config, 16>(problem, example, keys.end, keys.part(warp_index() % kEach, kEach));
  if (kEach > 1) lacks = __syncthreads_or(lacks);
  if (threadIdx.x % (32 * kEach) == 0) {
    *const_cast<float*>(problem.sinks.matrix<float>(example, 0).data) =
        lacks ? not_a_number() : -infinity();
  }
}

template <class Config>
JF_INLINE void split_keys(const SplitKeysParams& params) {
  if constexpr (kReadsLengths<Config>) {
    if (blockIdx.x > 0) return check_pages<Config>(params.problem, blockIdx.x - 1);
  }
  const Problem& problem = params.problem;
  const Pieces list = {params.split};

  const auto for_each = [&](auto body) {
    WholePieces<Config>{problem}.for_each_own([&](WholePiece whole, u32) { body(whole); });
  };
  ShrinkingParts<Config> counting(params, for_each);
  auto listing = counting;
  enum { kPieces, kPartials, kSplitQueries, kLists };
  u64 own[kLists] = {};
  for_each([&](WholePiece whole) {
    const int parts = counting.next(whole);
    own[kPieces] += parts;
    if (parts > 1) own[kPartials] += parts, own[kSplitQueries] += whole.queries.size();
  });
  const BlockSums<kLists, Config::kThreads> sums(own);
  if (threadIdx.x == 0) {
    list.counts() = {u32(sums.total[kPieces]), u32(sums.total[kPartials]),
                     u32(sums.total[kSplitQueries])};
    if (params.work_counter) *params.work_counter = 0;
  }

  int pieces = sums.before[kPieces], partials = sums.before[kPartials];
  int split_queries = sums.before[kSplitQueries];
  for_each([&](WholePiece whole) {
    Piece piece = whole.piece;
    const int parts = listing.next(whole);
    for (int query = whole.queries.begin; parts > 1 && query < whole.queries.end; ++query)
      list.split_query(split_queries++) = whole.split(params.split, query, partials, parts);
    for (int part = 0; part < parts; ++part) {
      piece.key_tiles.end = piece.key_tiles.begin + listing.tiles_of(part);
      if (parts > 1) piece.partial = partials++;
      list[pieces++] = piece;
      piece.key_tiles.begin = piece.key_tiles.end, piece.is_first = false;
    }
  });
}

}  // namespace jaxflash
