// The narrow formats. Conversions are free of branches, so that loops over them vectorise, and of
// subnormal floats, which XLA's threads flush to zero.
#pragma once

#include <cstdint>
#include <cstring>

namespace jaxflash::cpu {

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

class Bfloat16 {
 public:
  explicit Bfloat16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    bits_ = value == value ? nearest_even : 0x7fc0;
  }

  operator float() const { return bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

class Float16 {
 public:
  explicit Float16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    const int32_t magnitude = wide & 0x7fffffff;
    const uint32_t normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Floats just above 0.5 are spaced as float16's subnormals are, so this sum rounds to one.
    const uint32_t subnormal =
        bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
    uint32_t narrow = magnitude < bit_cast<int32_t>(0x1p-14f) ? subnormal : normal;
    narrow = magnitude >= bit_cast<int32_t>(0x1p16f) ? kInfinity : narrow;
    narrow = value == value ? narrow : kNan;
    bits_ = narrow | (wide >> 16 & 0x8000);
  }

  operator float() const {
    const int32_t magnitude = bits_ & 0x7fff;
    const uint32_t normal = (magnitude << 13) + kExponentGap;
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    uint32_t wide = magnitude < kSmallestNormal ? subnormal : normal;
    wide = magnitude >= kInfinity ? normal + kExponentGap : wide;
    return bit_cast<float>(wide | uint32_t{bits_} >> 15 << 31);
  }

 private:
  static constexpr uint32_t kExponentGap = (127 - 15) << 23;
  static constexpr int32_t kSmallestNormal = 0x0400, kInfinity = 0x7c00, kNan = 0x7e00;

  uint16_t bits_;
};

// float8_e4m3fn, which has no infinities. It is only ever read.
class Float8 {
 public:
  operator float() const {
    const int32_t magnitude = bits_ & 0x7f;
    const uint32_t normal = (magnitude << 20) + kExponentGap;
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9f);
    uint32_t wide = magnitude < kSmallestNormal ? subnormal : normal;
    wide = magnitude == kNan ? kWideNan : wide;
    return bit_cast<float>(wide | uint32_t{bits_} >> 7 << 31);
  }

 private:
  static constexpr uint32_t kExponentGap = (127 - 7) << 23, kWideNan = 0x7fc00000;
  static constexpr int32_t kSmallestNormal = 0x08, kNan = 0x7f;

  uint8_t bits_;
};

}  // namespace jaxflash::cpu
