// The order in which key tiles add to one query tile's dq.
//
// The first stores its share in float32, the others add theirs, and the last adds the sum to its
// own and writes dq. So nothing is zeroed before the kernel, and nothing converted after it.
// Without Config::kTakesTurns, all just add, and backward_finish.cuh writes dq.
//
// Key tiles take their places as they come, and wait only for steps that other blocks have begun.
// With Config::kOrdersDq, which makes the sums reproducible, they keep their own order, and wait
// only for items that were claimed earlier. Either way, blocks cannot deadlock.
//
// A counter in global memory says how many have added, and in its upper half how many have come.
// Polling it and fencing before its increment each take a good part of a step, so two spare warps
// do that, and the consumers touch only barriers in shared memory. All three count the block's
// steps from the start of the kernel.
#pragma once

#include "async/load.cuh"
#include "work/backward_scratch.cuh"

namespace jaxflash::sm90 {

struct alignas(8) Turn {
  static constexpr u32 kNone = ~0u;
  u32 scratch_index;
  bool is_first, is_last;
  unsigned short fetches;  // of sums, before this turn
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
  // With Config::kFetchesSums, TMA brings a last turn's sums here.
  Ring<1> fetched;
  alignas(16) float4 sums[Config::kFetchesSums ? Config::kSumFloats / 4 : 1];

  JF_INLINE void init(int consumer_warps) {
    granted.init(1);
    fetched.init(consumer_warps);
    JF_UNROLL for (int i = 0; i < kSlots; ++i)
      added[i].init(32 * consumer_warps);
  }

  // For the first spare warp, which then fills in the target of a last turn.
  JF_INLINE DqTarget<Config>& reserve(u32 step) {
    granted.acquire(step);
    return targets[step % kSlots];
  }
  JF_INLINE Turn take(const BackwardScratch& scratch, u32 index, Visitors visitors, int key_tile) {
    if (!Config::kTakesTurns) return {index, false, false};
    if (!Config::kSumsDq || visitors.count == 1) return {index, true, true};
    static_assert(!Config::kOrdersDq || !Config::kHasPattern, "whose visitors have gaps");
    u64* const counter = QueryTileScratch<Config>{scratch, index}.turn();
    u64 state = Config::kOrdersDq ? 0 : atomicAdd(counter, u64(1) << 32);
    const u32 place = Config::kOrdersDq ? key_tile - visitors.first : state >> 32;
    const bool is_last = place == visitors.count - 1;
    const u32 earlier = is_last || Config::kOrdersDq ? place : place > 0;
    // Acquiring empties L1, at a cost of 4%. Additions happen in L2, so only a read needs it.
    while (u32(state) < earlier) state = load_relaxed(counter);
    if (is_last) load_acquire(counter);
    return {index, place == 0, is_last};
  }
  JF_INLINE void grant(u32 step, Turn turn) {
    turns[step % kSlots] = turn;
    granted.full[step % kSlots].arrive();
  }
  JF_INLINE void fetch_sums(const BackwardScratch& scratch, Turn turn) {
    Barrier& full = fetched.acquire(turn.fetches);
    asm volatile("fence.proxy.async.global;" ::: "memory");
    full.arrive_expecting(sizeof sums);
    start_load(sums, QueryTileScratch<Config>{scratch, turn.scratch_index}.sums(), sizeof sums,
               full);
  }
  JF_INLINE void close(u32 step) {
    reserve(step);
    grant(step, {Turn::kNone});
  }

  // For the second spare warp.
  JF_INLINE void pass_on_each(const BackwardScratch& scratch) {
    for (u32 step = 0;; ++step) {
      wait(step);
      const Turn turn = (*this)[step];
      if (turn.scratch_index == Turn::kNone) return;
      added[step % kSlots].wait(step / kSlots % 2);
      if (Config::kSumsDq && Config::kTakesTurns && !turn.is_last)
        increment_release(QueryTileScratch<Config>{scratch, turn.scratch_index}.turn());
      granted.release_for_warp(step);
    }
  }

  // For each consumer warp, around its additions.
  JF_INLINE void wait(u32 step) { granted.wait(step); }
  JF_INLINE Turn operator[](u32 step) const { return turns[step % kSlots]; }
  JF_INLINE const DqTarget<Config>& target(u32 step) const { return targets[step % kSlots]; }
  JF_INLINE void end(u32 step, bool condition = true) { added[step % kSlots].arrive(condition); }
};

}  // namespace jaxflash::sm90
