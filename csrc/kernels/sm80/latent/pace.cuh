// Some multiprocessors get a tenth less of memory's rate than others. With equal shares, they would
// end last, when they are too few to keep memory busy. So a team that is ahead of the mean keeps
// only one tile in flight, and all end together.
//
// One word in global memory has the number of teams at work in its upper half, and the sum of their
// steps in its lower. Nothing zeroes it: a team subtracts what it read before any could start. If
// it was too late for that, it only waits more or less than it should, and never for another block.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash::sm80 {

// One thread of each team keeps its pace.
template <class Config>
class Pace {
  // Arithmetic bounds 8-bit keys, and with three stages only one tile is ever in flight.
  static constexpr bool kIsUsed = __CUDA_ARCH__ >= 900 && Config::kTakesShare &&
                                  sizeof(typename Config::Cached) > 1 && Config::kKeyStages > 3;
  // In steps. If all teams came to the word in each, an H200's would have to queue for it.
  static constexpr u32 kPeriod = 2, kDelay = Config::kKeyStages - 2;
  static_assert(kDelay <= kPeriod);
  static constexpr u64 kOneTeam = 1ull << 32;

 public:
  // In shared memory. Waiting for the word would stall the team, so it comes with a tile.
  using Reading = ulonglong2;

  JF_INLINE Pace(const ForwardParams& params, bool is_keeper)
      : word_(reinterpret_cast<u64*>(params.work_counter)), is_keeper_(kIsUsed && is_keeper) {
    if (is_keeper_) at_start_ = load_relaxed(word_);
  }

  JF_INLINE void begin_item(u32 cost_in_steps) { add(kOneTeam + (steps_ += cost_in_steps)); }
  JF_INLINE void end_item() const { add(-(kOneTeam + steps_)); }

  // Once all but the newest kKeyStages - 3 tiles have landed.
  JF_INLINE void hold_back(const Reading& reading, u32 step) {
    if (!is_keeper_ || step < kDelay) return;
    if ((step - kDelay) % kPeriod == 0) {
      const u64 all = reading.x - at_start_;
      const u32 teams = all / kOneTeam, own = steps_ - kPeriod / 2;
      is_ahead_ = int(own * teams - u32(all)) > 0;
    }
    if (is_ahead_) await_copies_but<0>();
  }

  // Before the team starts a tile.
  JF_INLINE void take_step(Reading& reading, u32 step) {
    if (!is_keeper_ || step % kPeriod != 0) return;
    add(kPeriod), steps_ += kPeriod;
    start_copy(shared_address(&reading), word_);
  }

 private:
  JF_INLINE void add(u64 amount) const {
    if (is_keeper_) add_relaxed(word_, amount);
  }

  u64* const word_;
  const bool is_keeper_;
  u64 at_start_ = 0;
  u32 steps_ = 0;
  bool is_ahead_ = false;
};

}  // namespace jaxflash::sm80
