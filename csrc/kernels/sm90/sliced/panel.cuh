// A pass over wide heads takes its queries in panels, so that its scratch is linear in length. For
// each, one kernel fills the scratch with weights, and a second multiplies by them.
#pragma once

#include "sm90/sliced/pipeline.cuh"
#include "work/slots.cuh"
#include "work/tile_table.cuh"

namespace jaxflash::sm90 {

// Both kernels of a pass take the same, so that a launch need only set the last three.
template <class OfPass>
struct WithPanel : OfPass {
  alignas(64) char* weights;
  int key_tiles;               // that each row of the scratch has room for
  int key_parts;               // into which the first kernel divides a row
  int head_count, slot_count;  // of a panel
  u32* counter;                // from which blocks claim work
  int first_head, first_slot;  // heads count over the whole batch
};

using SlicedForwardParams = WithPanel<ForwardParams>;

struct SlicedBackwardParams : WithPanel<BackwardParams> {
  alignas(64) Side by_queries;
  static constexpr int query_shift = 0;
};

namespace sliced {

// A tile of the scratch has a plane of probs, and then one of d_scores or else TileStats. A plane
// has, for each term and each 64 keys, a block for each 64 queries.
template <class Config, class Params>
struct Panel {
  static constexpr int kParts = Config::kTileKv / kDepth;
  static constexpr int kToOtherQueries = 1, kToNextKeys = 2, kToNextTerm = 2 * kParts;  // in blocks
  static constexpr int kPlaneBytes = Config::Element::kTerms * kToNextTerm * kBlockBytes;
  static constexpr int kTileBytes = Config::kTileBytes;
  static_assert(Config::kTileQ == kRows);

  const Params& params;

  JF_INLINE int all_slots() const { return Slots<kQueries, kRows>{params.problem}.count(); }

  // A sharded call may have fewer heads than the launches cover.
  JF_INLINE Span heads() const {
    const Span all = {0, params.problem.batch * params.problem.heads};
    return all.overlap({params.first_head, params.first_head + params.head_count});
  }
  JF_INLINE Span slots() const {
    return Span{0, all_slots()}.overlap({params.first_slot, params.first_slot + params.slot_count});
  }
  JF_INLINE u32 query_tiles() const { return heads().size() * slots().size(); }

  // The nth tile of queries, for QueryWork, where each makes `items_for_each`.
  JF_INLINE WorkItem query_tile(u32 n, u32 items_for_each) const {
    const WorkItem own = WorkOrder{u32(heads().size()), u32(slots().size()),
                                   2 * (gridDim.x / items_for_each + 1)}[n];
    return {params.first_head + own.head, all_slots() - slots().end + own.rank};
  }

  JF_INLINE i64 slot_bytes() const { return i64(params.key_tiles) * kTileBytes; }
  JF_INLINE i64 head_bytes() const { return params.slot_count * slot_bytes(); }
  JF_INLINE char* row(int head, int slot) const {
    return params.weights + (head - params.first_head) * head_bytes() +
           (slot - params.first_slot) * slot_bytes();
  }
  JF_INLINE char* row(WorkItem tile) const { return row(tile.head, all_slots() - 1 - tile.rank); }
};

// One row's softmax over one tile of keys. Its probs are relative to `max`.
struct alignas(16) TileStats {
  float max, sum, kept;
};

// Calls body(visit, how many are left with it).
template <class Walk, class Body>
JF_INLINE void for_each_tile(const Walk& walk, int count, Body body) {
  TileVisit visit = walk.first();
#pragma unroll 1
  for (int left = count; left > 0; --left, visit = walk.after(visit)) body(visit, left);
}

}  // namespace sliced
}  // namespace jaxflash::sm90
