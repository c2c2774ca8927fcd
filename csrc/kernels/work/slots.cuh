// Numbers the tiles of a batch element's queries or keys, however many sequences are packed in it.
//
// Sequence n's tiles take the slots from start / tile + n on. That needs no running sum and no
// longest length, and leaves at most one slot unused for each sequence.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

enum Axis { kQueries, kKeys };

struct SlotOwner {
  int example;
  int tile;         // within the sequence
  int start, rows;  // of the sequence
};

template <Axis kAxis, int kTile>
struct Slots {
  const Problem& problem;

  JF_INLINE int rows() const { return kAxis == kQueries ? problem.query_rows : problem.key_rows; }
  JF_INLINE u32 count() const { return u32(rows() - 1) / kTile + problem.sequences_per_batch; }

  JF_INLINE int first_of(int batch, int example, int start) const {
    return u32(start) / kTile + (example - batch * problem.sequences_per_batch);
  }
  JF_INLINE int first_of(int batch, int example) const {
    return first_of(batch, example, span(example).begin);
  }

  JF_INLINE SlotOwner owner(int batch, int slot) const {
    if (problem.sequences_per_batch == 1) return {batch, slot, 0, rows()};
    int example = batch * problem.sequences_per_batch;
#pragma unroll 1
    for (int left = problem.sequences_per_batch; left > 1; left -= left / 2) {
      if (first_of(batch, example + left / 2) <= slot) example += left / 2;
    }
    return owned_by(batch, example, slot);
  }

  // The same by a whole warp, which takes a fifth of the trips to memory.
  JF_INLINE SlotOwner owner_by_warp(int batch, int slot) const {
    if (problem.sequences_per_batch == 1) return {batch, slot, 0, rows()};
    int example = batch * problem.sequences_per_batch;
#pragma unroll 1
    for (int left = problem.sequences_per_batch; left > 1;) {
      const int each = ceil_div(left, 32), own = lane_index() * each;
      const bool is_earlier = own < left && first_of(batch, example + own) <= slot;
      const int passed = (__popc(__ballot_sync(kAllLanes, is_earlier)) - 1) * each;
      example += passed, left = lesser(left - passed, each);
    }
    return owned_by(batch, example, slot);
  }

  static JF_INLINE bool is_used(SlotOwner owner) { return owner.tile * kTile < owner.rows; }

 private:
  JF_INLINE SlotOwner owned_by(int batch, int example, int slot) const {
    const Span own = span(example);
    return {example, slot - first_of(batch, example), own.begin, own.end - own.begin};
  }

  JF_INLINE Span span(int example) const {
    const Sequence& s = problem.sequence(example);
    return kAxis == kQueries ? Span{s.query_start, s.query_start + s.query_rows}
                             : Span{s.key_start, s.key_start + s.key_rows};
  }
};

}  // namespace jaxflash
