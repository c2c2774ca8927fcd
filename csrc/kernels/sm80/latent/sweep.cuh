// Keys are read once, so they should leave L2 first. But then what earlier calls wrote piles up
// there, and slows the reads as it trickles out.
// So for a moment in every millisecond, all blocks' keys push those lines out together.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash::sm80 {

// In nanoseconds. A sweep must be long enough to fill L2.
constexpr u32 kSweepPeriod = 1 << 20, kSweepLength = 1 << 15;

JF_INLINE bool is_time_to_sweep() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now % kSweepPeriod < kSweepLength;
}

}  // namespace jaxflash::sm80
