// The tiles of queries of a split-KV forward, before their keys are divided.
#pragma once

#include "core/lengths.cuh"
#include "work/pieces.cuh"

namespace jaxflash {

// A tile of queries with all its keys.
struct WholePiece {
  Piece piece;
  Span queries;  // that the sequence owns
  int query_start, query_length;

  // For one of its queries, once its parts' results start at that partial.
  JF_INLINE SplitQuery split(const SplitScratch& scratch, int query, int partial, int parts) const {
    return {piece.batch, query_start + query, partial * scratch.queries + query - queries.begin,
            query < query_length ? parts : 0};
  }
};

// One for each query slot of each batch element, the longest of a sequence first.
template <class Config>
struct WholePieces {
  static constexpr int kTileQueries = Config::kTileQ / Config::kPackedHeads;
  using QuerySlots = Slots<kQueries, kTileQueries>;
  const Problem& problem;

  // A call that reads lengths has one tile for each sequence.
  JF_INLINE u32 each() const { return kReadsLengths<Config> ? 1 : QuerySlots{problem}.count(); }
  JF_INLINE u32 size() const { return problem.batch * each(); }

  JF_INLINE WholePiece operator[](u32 n) const {
    const int batch = n / each(), slot = each() - 1 - n % each();
    const SlotOwner owner = kReadsLengths<Config> ? SlotOwner{batch, 0, 0, problem.query_rows}
                                                  : QuerySlots{problem}.owner(batch, slot);
    const Band band = sequence_of<Config>(problem, owner.example).band;
    const int first = owner.tile * kTileQueries;
    const Span queries = {first, lesser(first + kTileQueries, owner.rows)};
    const Span key_tiles = band.keys_for(queries).tiles(Config::kTileKv);
    const int partial = QuerySlots::is_used(owner) ? kWhole : kUnused;
    return {{batch, owner.example, slot, owner.tile, key_tiles, partial, true},
            queries,
            owner.start,
            band.query_length};
  }

  // Each thread takes a run of them, and calls body(whole, number) for those that are used.
  template <class Body>
  JF_INLINE void for_each_own(Body body) const {
    const u32 run = (size() - 1) / Config::kThreads + 1, first = threadIdx.x * run;
#pragma unroll 1
    for (u32 n = first; n < min(first + run, size()); ++n) {
      const WholePiece whole = (*this)[n];
      if (whole.piece.partial != kUnused) body(whole, n);
    }
  }
};

}  // namespace jaxflash
