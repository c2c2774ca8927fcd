// Fixes the order in which blocks add to one query tile's dq, which makes the sums reproducible.
//
// The key tiles that meet a query tile take turns in the order in which they were claimed, through
// a counter in global memory. Polling it and fencing before its increment each take a good part of
// a step, so two spare warps do that, and the consumers touch only barriers in shared memory. All
// three count the block's uses from the start of the kernel.
#pragma once

#include "sm90/pipeline.cuh"

namespace jaxflash::sm90 {

struct SumTurns {
  static constexpr int kSlots = 2;
  Ring<kSlots> granted;
  Barrier added[kSlots];
  u32* counters[kSlots];

  JF_INLINE void init(int consumer_warps) {
    granted.init(1);
    JF_UNROLL for (int i = 0; i < kSlots; ++i)
      added[i].init(consumer_warps);
  }

  // For the first spare warp. A null counter ends the second.
  JF_INLINE void take(u32 use, u32* counter, u32 turn) {
    Barrier& full = granted.acquire(use);
    counters[use % kSlots] = counter;
    while (counter && load_acquire(counter) != turn) {
    }
    full.arrive();
  }

  // For the second spare warp.
  JF_INLINE void pass_on_each() {
    for (u32 use = 0;; ++use) {
      granted.wait(use);
      u32* const counter = counters[use % kSlots];
      if (!counter) return;
      added[use % kSlots].wait(use / kSlots % 2);
      increment_release(counter);
      granted.empty[use % kSlots].arrive();
    }
  }

  // For each consumer warp, around its additions.
  JF_INLINE void begin(u32 use) { granted.wait(use); }
  JF_INLINE void end(u32 use) { added[use % kSlots].arrive_as_warp(); }
};

}  // namespace jaxflash::sm90
