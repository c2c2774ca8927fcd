// The order in which key tiles add to one query tile's dq.
//
// The first stores its share in float32, the others add theirs, and the last adds the sum to its
// own and writes dq. So nothing is zeroed before the kernel, and nothing converted after it. With
// Config::kOrdersDq, those between keep their order too, which makes the sums reproducible. A key
// tile waits only for earlier ones, which were claimed before it, so blocks cannot deadlock.
//
// A counter in global memory says how many have added. Polling it and fencing before its increment
// each take a good part of a step, so two spare warps do that, and the consumers touch only
// barriers in shared memory. All three count the block's steps from the start of the kernel.
#pragma once

#include "backward_scratch.cuh"
#include "sm90/pipeline.cuh"

namespace jaxflash::sm90 {

struct alignas(8) Turn {
  static constexpr u32 kNone = ~0u;
  u32 scratch_index;
  bool is_first, is_last;
};

// Where the last turn writes.
template <class Config>
struct DqTarget {
  Rows<typename Config::QueryGradient> rows;
  int first_query;
  float scale;
};

template <class Config>
struct SumTurns {
  static constexpr int kSlots = 4;
  Ring<kSlots> granted;
  Barrier added[kSlots];
  Turn turns[kSlots];
  DqTarget<Config> targets[kSlots];

  JF_INLINE void init(int consumer_warps) {
    granted.init(1);
    JF_UNROLL for (int i = 0; i < kSlots; ++i)
      added[i].init(consumer_warps);
  }

  // For the first spare warp, which then fills in the target of a last turn.
  JF_INLINE DqTarget<Config>& reserve(u32 step) {
    granted.acquire(step);
    return targets[step % kSlots];
  }
  JF_INLINE void grant(u32 step, const BackwardScratch& scratch, u32 index, Visitors visitors,
                       int key_tile) {
    const Turn turn = {index, key_tile == visitors.first, key_tile == visitors.last};
    turns[step % kSlots] = turn;
    if (Config::kSumsDq && !turn.is_first) {
      static_assert(!Config::kOrdersDq || !Config::kHasPattern, "whose visitors have gaps");
      const u32 earlier = turn.is_last        ? visitors.count - 1
                          : Config::kOrdersDq ? key_tile - visitors.first
                                              : 1;
      const u32* const counter = QueryTileScratch<Config>{scratch, index}.turn();
      // Acquiring empties L1, at a cost of 4%. Additions happen in L2, so only a read needs it.
      while (load_relaxed(counter) < earlier) {
      }
      if (turn.is_last) load_acquire(counter);
    }
    granted.full[step % kSlots].arrive();
  }
  JF_INLINE void close(u32 step) {
    reserve(step);
    turns[step % kSlots].scratch_index = Turn::kNone;
    granted.full[step % kSlots].arrive();
  }

  // For the second spare warp.
  JF_INLINE void pass_on_each(const BackwardScratch& scratch) {
    for (u32 step = 0;; ++step) {
      const Turn turn = begin(step);
      if (turn.scratch_index == Turn::kNone) return;
      added[step % kSlots].wait(step / kSlots % 2);
      if (Config::kSumsDq && !turn.is_last)
        increment_release(QueryTileScratch<Config>{scratch, turn.scratch_index}.turn());
      granted.empty[step % kSlots].arrive();
    }
  }

  // For each consumer warp, around its additions.
  JF_INLINE Turn begin(u32 step) {
    granted.wait(step);
    return turns[step % kSlots];
  }
  JF_INLINE const DqTarget<Config>& target(u32 step) const { return targets[step % kSlots]; }
  JF_INLINE void end(u32 step) { added[step % kSlots].arrive_as_warp(); }
};

}  // namespace jaxflash::sm90
