// Number types.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;
template <class A>
constexpr bool kIsSame<const A, A> = true;

struct DoNothing {
  JF_INLINE void operator()(auto...) const {}
};

struct Pair {
  float low, high;
};

// An element type is what the tensor cores multiply. Results are written as its Stored type.
struct Bfloat16 {
  using Term = Bfloat16;
  using Stored = Bfloat16;
  static constexpr int kTerms = 1;
  static constexpr bool kIsExact = false;
  unsigned short bits;

  static JF_INLINE u32 pack(float low, float high) {
    u32 packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
  }
  static JF_INLINE Pair unpack(u32 packed) {
    return {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
  }
  static JF_INLINE u32 fma(u32 left, u32 right, u32 addend) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(addend) : "r"(left), "r"(right));
    return addend;
  }
};

struct Float16 {
  using Term = Float16;
  using Stored = Float16;
  static constexpr int kTerms = 1;
  static constexpr bool kIsExact = false;
  unsigned short bits;

  static JF_INLINE u32 pack(float low, float high) {
    u32 packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
  }
  static JF_INLINE Pair unpack(u32 packed) {
    Pair pair;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(pair.low), "=f"(pair.high)
        : "r"(packed));
    return pair;
  }
};

// A float32 as a sum of bfloat16 terms, the largest first. Two hold 16 of its bits, and three all.
// A token has all the channels of one term, and then those of the next.
template <int kCount>
struct Float32Terms : Bfloat16 {
  using Stored = float;
  static constexpr int kTerms = kCount;
  static constexpr bool kIsExact = kCount == 3;  // so nothing else may lose bits either
};

// e4m3. Its products take 32 elements at a time.
struct Float8 {
  using Stored = Bfloat16;
  static constexpr int kTerms = 1;
  static constexpr bool kIsExact = false;
  unsigned char bits;

  static JF_INLINE u32 pack(Pair low, Pair high) {
    u32 packed;
    asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
        : "=r"(packed)
        : "f"(low.low), "f"(low.high), "f"(high.low), "f"(high.high));
    return packed;
  }
  static JF_INLINE uint2 to_float16(u32 four) {
    uint2 pairs;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, "
        "h;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
    return pairs;
  }
};

// The same in a cache, on cards before sm_89, which have no instructions for it.
struct EmulatedFloat8 {
  unsigned char bits;

  static JF_INLINE uint2 to_float16(u32 four) {
    return {of_high_bytes(__byte_perm(four, 0, 0x1404)),
            of_high_bytes(__byte_perm(four, 0, 0x3424))};
  }

  // In a float16's places, the bits stand for a number 256 times too small, even if subnormal.
  static JF_INLINE u32 of_high_bytes(u32 spread) {
    const u32 magnitudes = spread >> 1 & 0x3f803f80;
    const u32 nan_bits = magnitudes + 0x00800080 & 0x40004000;  // a carry out of seven ones
    u32 packed = spread & 0x80008000 | magnitudes | nan_bits;
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(packed) : "r"(0x5c005c00));
    return packed;
  }
};

// As bfloat16, which holds them exactly.
JF_INLINE u32 upper_halves(float low, float high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// Eight FP8 numbers as 16-bit ones, exactly.
template <class Element, class Narrow>
JF_INLINE uint4 widen(uint2 eight) {
  const auto convert = [](u32 halves) {
    if constexpr (kIsSame<Element, Float16>) return halves;
    return upper_halves(Float16::unpack(halves).low, Float16::unpack(halves).high);
  };
  const uint2 low = Narrow::to_float16(eight.x), high = Narrow::to_float16(eight.y);
  return {convert(low.x), convert(low.y), convert(high.x), convert(high.y)};
}

// Only in a cache, and with a scale for each token.
struct Int8 {
  signed char bits;
};

// Four 8-bit numbers times their token's scale, on their way to becoming Elements.
template <class Element, class Narrow>
JF_INLINE float4 scaled(u32 four, float scale) {
  if constexpr (kIsSame<Narrow, Int8>) {
    // In the second byte of 2^15, x + 128 gives kZero + x, far sooner than a conversion would. With
    // a scale of 15 bits, which is enough for one term, kZero * scale is exact.
    constexpr float kZero = 32896.f;
    const float cut = __uint_as_float(__float_as_uint(scale) & ~0x1ffu);
    const auto one = [&](u32 byte) {
      const float x =
          __uint_as_float(__byte_perm(four ^ 0x80808080, 0x47000000, 0x7404 | byte << 4));
      return Element::kTerms > 1 ? (x - kZero) * scale : fmaf(x, cut, -kZero * cut);
    };
    return {one(0), one(1), one(2), one(3)};
  } else {
    const uint2 pairs = Narrow::to_float16(four);
    const Pair low = Float16::unpack(pairs.x), high = Float16::unpack(pairs.y);
    return {low.low * scale, low.high * scale, high.low * scale, high.high * scale};
  }
}

// As the low bits of a bfloat16, x + 128 counts units of 2^-133. This gives x / 64 of such a pair.
JF_INLINE u32 int8_over_64(u32 pair) { return Bfloat16::fma(pair, 0x7f007f00, 0xc000c000); }

template <class Element, class Narrow>
JF_INLINE uint4 widen(uint2 eight, float scale) {
  if constexpr (kIsSame<Element, Bfloat16> && kIsSame<Narrow, Int8>) {
    // Two at a time, with the scale in two terms.
    const float whole = 64.f * scale;
    const u32 high = upper_halves(whole, whole);
    const float rest = whole - Bfloat16::unpack(high).high;
    const auto pair = [&](u32 four, u32 picks) {
      const u32 x = int8_over_64(__byte_perm(four ^ 0x80808080, 0, picks));
      return Bfloat16::fma(x, high, Bfloat16::fma(x, Bfloat16::pack(rest, rest), 0x80008000));
    };
    return {pair(eight.x, 0x4140), pair(eight.x, 0x4342), pair(eight.y, 0x4140),
            pair(eight.y, 0x4342)};
  }
  const float4 low = scaled<Element, Narrow>(eight.x, scale);
  const float4 high = scaled<Element, Narrow>(eight.y, scale);
  return {Element::pack(low.x, low.y), Element::pack(low.z, low.w), Element::pack(high.x, high.y),
          Element::pack(high.z, high.w)};
}

// Rounds a pair to its next term, and leaves in it what that term lacks.
template <class Element>
JF_INLINE u32 take_term(Pair& rest) {
  const u32 term = Element::pack(rest.low, rest.high);
  rest = {rest.low - Element::unpack(term).low, rest.high - Element::unpack(term).high};
  return term;
}

// The products of two numbers' terms that are large enough to matter, from the smallest up.
struct TermPair {
  int left, right;

  static JF_INLINE constexpr int count(int terms) { return terms * (terms + 1) / 2; }
  static JF_INLINE constexpr TermPair of(int pair, int terms) {
    const int from_largest = count(terms) - 1 - pair;
    const int order = from_largest >= 3 ? 2 : from_largest >= 1, left = from_largest - count(order);
    return {left, order - left};
  }
};

}  // namespace jaxflash
