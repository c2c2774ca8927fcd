// What a forward adds to a warp's output to make it fine enough for a backward; see remainder.h.
//
// The tensor cores cut each product off below the sum's last bits, so a sum of like terms falls
// short, by more the longer it is. Two things undo that:
//   - With Config::kKeepsRemainder, they also sum the rounded probabilities, times kUnit. That sum
//     falls short alike, as kUnit's products have as many bits as the values'.
//   - With Config::kSettlesEvery, the sums' upper 16 bits move aside after that many steps, so
//     that the sums are small again. They wait in local memory, or with Config::kHoldsSettled
//     mostly in registers.
#pragma once

#include "core/tile.cuh"
#include "semantics/remainder.h"

namespace jaxflash {

constexpr float kUnit = 181.f / 128;

// An element of a result.
struct Remainder {
  unsigned short bits;

  // A shift to the left would save an instruction. But ptxas takes it for a multiplication, and
  // merges that with the floating-point one before it.
  static JF_INLINE u32 pack(float low, float high) {
    return __byte_perm(remainder_of(__float_as_uint(low)), remainder_of(__float_as_uint(high)),
                       0x5410);
  }
};

template <class Config, int kChannels>
class FineSums {
  static constexpr int kEvery = Config::kSettlesEvery, kPairs = kChannels / 4;
  static constexpr int kNeverHeld = 8;  // pairs, for which the steps leave no registers
  static constexpr int kHeld =
      requires { requires Config::kHoldsSettled; } ? greater(kPairs - kNeverHeld, 0) : 0;

  struct alignas(16) Stored {
    u32 out[kPairs - kHeld], weights;
    PerRow decay;  // what the settled sums have yet to shrink by
  };

 public:
  // A variable of its own, or all around it would leave the registers too.
  using Room = Stored[2];

  Fragment<8> weights;  // each column has its row's whole sum

  JF_INLINE void clear() {
    weights.clear(), steps_ = 0;
    for (u32& pair : held_) pair = 0;  // which frees their registers between items
  }

  JF_INLINE void scale(PerRow shrink, Room& room) {
    weights.scale(shrink);
    if (has_settled()) in(room).decay[0] *= shrink[0], in(room).decay[1] *= shrink[1];
  }

  // Returns whether it is time to settle.
  JF_INLINE bool count_step() { return kEvery > 0 && ++steps_ % greater(kEvery, 1) == 0; }

  JF_INLINE void settle(Fragment<kChannels>& out, Room& room) {
    if (steps_ > kEvery) add_settled(out, in(room));
    Stored stored = {{}, 0, 1.f};
    JF_UNROLL for (int n = 0; n < kPairs; ++n)
      pair(stored, n) = take_upper_halves(out[2 * n], out[2 * n + 1]);
    if (Config::kKeepsRemainder) stored.weights = take_upper_halves(weights[0], weights[2]);
    in(room) = stored;
  }

  // Once nothing will shrink any more.
  JF_INLINE void gather(Fragment<kChannels>& out, Room& room) {
    if (has_settled()) add_settled(out, in(room));
  }

  // What turns the sums into the fine output. `unseen` is the weight that no product had.
  JF_INLINE PerRow normalisers(PerRow unseen) const {
    PerRow factors;
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const float total = fmaf(unseen[r], kUnit, weights[2 * r]);
      factors[r] = total == 0.f ? 0.f : kUnit * fast_reciprocal(total);
    }
    return factors;
  }

 private:
  // The compiler cannot know that the grid has one row, and so keeps the room in memory.
  static JF_INLINE Stored& in(Room& room) { return room[blockIdx.y]; }

  JF_INLINE u32& pair(Stored& stored, int n) {
    return n < kHeld ? held_[n] : stored.out[n - kHeld];
  }
  JF_INLINE bool has_settled() const { return kEvery > 0 && steps_ >= kEvery; }

  // It leaves exactly the rest of each.
  static JF_INLINE u32 take_upper_halves(float& low, float& high) {
    const u32 both = upper_halves(low, high);
    const Pair taken = Bfloat16::unpack(both);
    // In C++, the differences would get new registers, and ptxas would serialise the products.
    asm volatile("sub.f32 %0, %0, %2; sub.f32 %1, %1, %3;"
                 : "+f"(low), "+f"(high)
                 : "f"(taken.low), "f"(taken.high));
    return both;
  }

  JF_INLINE void add_settled(Fragment<kChannels>& out, Stored stored) {
    JF_UNROLL for (int i = 0; i < out.kSize; i += 2) {
      const Pair own = Bfloat16::unpack(pair(stored, i / 2));
      const float decay = stored.decay[out.half(i)];
      out[i] = fmaf(own.low, decay, out[i]), out[i + 1] = fmaf(own.high, decay, out[i + 1]);
    }
    if (!Config::kKeepsRemainder) return;
    const Pair own = Bfloat16::unpack(stored.weights);
    weights[0] = fmaf(own.low, stored.decay[0], weights[0]);
    weights[2] = fmaf(own.high, stored.decay[1], weights[2]);
  }

  u32 steps_, held_[greater(kHeld, 1)];
};

}  // namespace jaxflash
