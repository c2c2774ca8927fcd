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
  // It would slow an H200 down. With three stages, only one tile is ever in flight.
  static constexpr bool kIsUsed =
      Config::kSaturatesMemory && Config::kTakesShare && Config::kKeyStages > 3;
  static constexpr u32 kDelay = Config::kKeyStages - 2;
  static constexpr u64 kOneTeam = 1ull << 32;

 public:
  // In shared memory. Waiting for the word would stall the team, so it comes with a tile.
  struct Readings {
    ulonglong2 words[kDelay];
  };

  JF_INLINE Pace(const ForwardParams& params, bool is_keeper)
      : word_(reinterpret_cast<u64*>(params.work_counter)), is_keeper_(kIsUsed && is_keeper) {
    if (is_keeper_) at_start_ = load_relaxed(word_);
  }

  JF_INLINE void begin_item(u32 cost_in_steps) { add(kOneTeam + (steps_ += cost_in_steps)); }
  JF_INLINE void end_item() const { add(-(kOneTeam + steps_)); }

  // Once all but the newest kKeyStages - 3 tiles have landed.
  JF_INLINE void hold_back(const Readings& readings, u32 step) const {
    if (!is_keeper_ || step < kDelay) return;
    const u64 all = readings.words[step % kDelay].x - at_start_;
    const u32 teams = all / kOneTeam, own = steps_ - kDelay;
    if (int(own * teams + teams / 2 - u32(all)) > 0) await_copies_but<0>();
  }

  // Before the team starts a tile.
  JF_INLINE void take_step(Readings& readings, u32 step) {
    add(1), ++steps_;
    if (is_keeper_) start_copy(shared_address(readings.words + step % kDelay), word_);
  }

 private:
  JF_INLINE void add(u64 amount) const {
    if (is_keeper_) add_relaxed(word_, amount);
  }

  u64* const word_;
  const bool is_keeper_;
  u64 at_start_ = 0;
  u32 steps_ = 0;
};

}  // namespace jaxflash::sm80
