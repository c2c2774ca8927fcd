// Four 8-bit numbers of latent keys as two pairs of 16-bit ones. This is most of the kernel's work,
// so each product takes the exact form that costs the fewest instructions.
#pragma once

#include "core/tile.cuh"

namespace jaxflash::sm80 {

// In float16, and in order. Integers come out 1,152 too large.
template <class Narrow>
JF_INLINE uint2 widen_for_scores(u32 four) {
  if constexpr (kIsSame<Narrow, Int8>) {
    four ^= 0x80808080;
    return {__byte_perm(four, 0x64, 0x4140), __byte_perm(four, 0x64, 0x4342)};
  } else {
    return Narrow::to_float16(four);
  }
}

// Turns a left operand's bfloat16 pairs into float16 ones, times a power of two for each row.
// Returns what undoes that. Only numbers below 2^-31 of their row's largest lose bits.
template <int kCount>
JF_INLINE PerRow fit_into_float16(u32 (&pairs)[kCount]) {
  PerRow undo;
  JF_UNROLL for (int r = 0; r < 2; ++r) {
    float largest = 0x1p-100f;
    JF_UNROLL for (int i = r; i < kCount; i += 2) {
      const Pair pair = Bfloat16::unpack(pairs[i]);
      largest = fmaxf(largest, fmaxf(fabsf(pair.low), fabsf(pair.high)));
    }
    const u32 exponent = (__float_as_uint(max_over_row(largest)) >> 23) - 14;
    const float factor = __uint_as_float(254 - exponent << 23);
    undo[r] = __uint_as_float(exponent << 23);
    JF_UNROLL for (int i = r; i < kCount; i += 2) {
      const Pair pair = Bfloat16::unpack(pairs[i]);
      pairs[i] = Float16::pack(pair.low * factor, pair.high * factor);
    }
  }
  return undo;
}

template <class Narrow>
constexpr float kValuesUnit = kIsSame<Narrow, Int8> ? 64.f : 1.f;

// As Elements, divided by that unit: the even bytes, and then the odd ones.
template <class Element, class Narrow>
JF_INLINE uint2 widen_for_values(u32 four) {
  if constexpr (kIsSame<Narrow, Int8>) {
    static_assert(kIsSame<Element, Bfloat16>);
    const auto pair = [](u32 bytes) {
      asm("lop3.b32 %0, %0, 0x00ff00ff, %1, 0x6a;" : "+r"(bytes) : "r"(0x00800080));  // &, then ^
      return int8_over_64(bytes);
    };
    return {pair(four), pair(four >> 8)};
  } else {
    const auto [low, high] = Narrow::to_float16(four);
    if constexpr (kIsSame<Element, Float16>)
      return {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
    const Pair first = Float16::unpack(low), second = Float16::unpack(high);
    return {upper_halves(first.low, second.low), upper_halves(first.high, second.high)};
  }
}

}  // namespace jaxflash::sm80
