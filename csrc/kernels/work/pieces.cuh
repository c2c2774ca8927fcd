// What the kernels of a split-KV forward hand to each other.
//
// split_keys.cuh divides the keys of each tile of queries into parts. The forward takes each such
// piece for each head, and attends to it as if it were all the keys. Where a tile has several, the
// results go to float32 scratch, and merge_parts.cuh joins them. Equal parts and equal shares
// (share.cuh) need no list, and so no split_keys.cuh.
#pragma once

#include "work/slots.cuh"

namespace jaxflash {

constexpr int kWhole = -1, kUnused = -2;

struct alignas(16) Piece {
  int batch, example;
  int slot, tile;  // of the queries; see slots.cuh
  Span key_tiles;
  int partial;    // where its results go, or kWhole or kUnused
  bool is_first;  // and so takes the sink
};

// A piece for one run of packed heads.
struct PieceItem {
  Piece piece;
  int pack;
};

// A query whose results are in parts.
struct alignas(16) SplitQuery {
  int batch, row;
  int first_result;  // among (partials, queries)
  int parts;         // 0 past the sequence's length, where the pieces write nothing
};

struct PieceCounts {
  u32 pieces, partials, split_queries;
};

struct Pieces {
  const SplitScratch& scratch;

  JF_INLINE PieceCounts& counts() const { return *static_cast<PieceCounts*>(scratch.counts); }
  JF_INLINE Piece& operator[](int n) const { return static_cast<Piece*>(scratch.pieces)[n]; }
  JF_INLINE SplitQuery& split_query(int n) const {
    return static_cast<SplitQuery*>(scratch.split_queries)[n];
  }
};

// The same without a list, and so without its launch. Each example is one sequence, and each tile
// of queries has `most_parts` slots, of which a short sequence leaves some unused.
template <class Config>
struct EqualPieces {
  static constexpr int kTileQueries = Config::kTileQ / Config::kPackedHeads;
  const SplitScratch& scratch;
  const Problem& problem;

  JF_INLINE PieceCounts counts() const {
    const u32 pieces = problem.batch * slots() * scratch.most_parts;
    return {pieces, pieces, u32(problem.batch * problem.query_rows)};
  }

  JF_INLINE Piece operator[](int n) const {
    const u32 whole = u32(n) / scratch.most_parts;
    const int batch = whole / slots(), tile = whole % slots(), part = u32(n) % scratch.most_parts;
    const Span keys = key_tiles(batch, tile);
    const int count = parts(keys), each = keys.size() / count, longer = keys.size() % count;
    const int begin = keys.begin + part * each + lesser(part, longer);
    const Span own = {begin, begin + each + (part < longer)};
    return {batch, batch, tile, tile, own, part < count ? n : kUnused, part == 0};
  }

  JF_INLINE SplitQuery split_query(int n) const {
    const int batch = u32(n) / problem.query_rows, row = u32(n) % problem.query_rows;
    const int tile = row / kTileQueries, first = (batch * slots() + tile) * scratch.most_parts;
    const bool exists = row < problem.sequence(batch).band.query_length;
    return {batch, row, first * scratch.queries + row % kTileQueries,
            exists ? parts(key_tiles(batch, tile)) : 0};
  }

 private:
  JF_INLINE u32 slots() const { return Slots<kQueries, kTileQueries>{problem}.count(); }
  JF_INLINE Span key_tiles(int batch, int tile) const {
    const Span queries = {tile * kTileQueries, (tile + 1) * kTileQueries};
    return problem.sequence(batch).band.keys_for(queries).tiles(Config::kTileKv);
  }
  JF_INLINE int parts(Span keys) const {
    return lesser(greater(keys.size() / scratch.least_tiles, 1), scratch.most_parts);
  }
};

template <class Config, class Params>
JF_INLINE auto pieces_of(const Params& params) {
  if constexpr (Config::kHasEqualParts) {
    return EqualPieces<Config>{params.split, params.problem};
  } else {
    return Pieces{params.split};
  }
}

}  // namespace jaxflash
