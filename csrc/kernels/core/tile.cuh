// Tiles in registers, and which thread holds which element.
#pragma once

#include "core/elements.cuh"

namespace jaxflash {

// Moves `recent` into `total`, but for what that addition rounds off. Done now and then, this keeps
// the error of a long sum from growing with its length.
JF_INLINE void settle(float& total, float& recent) {
  const float next = total + recent;
  recent -= next - total;
  total = next;
}

// A number for each of a thread's two rows.
struct PerRow {
  float values[2];

  PerRow() = default;
  JF_INLINE PerRow(float both) : values{both, both} {}
  JF_INLINE float& operator[](int r) { return values[r]; }
  JF_INLINE float operator[](int r) const { return values[r]; }
};

// A warp's 16 x kCols floats, as the tensor cores lay them out. A thread holds two rows, and each
// row lives in four adjacent lanes. Elements 2n and 2n + 1 belong to the nth 8 x 8 matrix.
template <int kCols>
struct Fragment {
  static constexpr int kSize = kCols / 2;
  float x[kSize];

  // Which of the thread's two rows holds element i.
  static JF_INLINE constexpr int half(int i) { return i / 2 % 2; }
  static JF_INLINE int row_of_half(int half) { return lane_index() / 4 + 8 * half; }
  static JF_INLINE int row(int i) { return row_of_half(half(i)); }
  static JF_INLINE int col(int i) { return lane_index() % 4 * 2 + (i / 4 * 8 + i % 2); }

  JF_INLINE float& operator[](int i) { return x[i]; }
  JF_INLINE float operator[](int i) const { return x[i]; }

  JF_INLINE float4 four(int i) const { return {x[i], x[i + 1], x[i + 2], x[i + 3]}; }
  JF_INLINE void set_four(int i, float4 own) {
    x[i] = own.x, x[i + 1] = own.y, x[i + 2] = own.z, x[i + 3] = own.w;
  }
  JF_INLINE void add_four(int i, float4 more) {
    x[i] += more.x, x[i + 1] += more.y, x[i + 2] += more.z, x[i + 3] += more.w;
  }

  // The nth run of kWidth columns.
  template <int kWidth>
  JF_INLINE Fragment<kWidth> part(int n) const {
    Fragment<kWidth> own;
    JF_UNROLL for (int i = 0; i < own.kSize; ++i)
      own[i] = x[n * own.kSize + i];
    return own;
  }
  template <int kWidth>
  JF_INLINE void set_part(int n, const Fragment<kWidth>& own) {
    JF_UNROLL for (int i = 0; i < own.kSize; ++i)
      x[n * own.kSize + i] = own[i];
  }

  JF_INLINE void clear() {
    JF_UNROLL for (int i = 0; i < kSize; ++i)
      x[i] = 0.f;
  }
  JF_INLINE void operator+=(const Fragment& other) {
    JF_UNROLL for (int i = 0; i < kSize; ++i)
      x[i] += other[i];
  }
  JF_INLINE void settle_into(Fragment& total) {
    JF_UNROLL for (int i = 0; i < kSize; ++i)
      settle(total[i], x[i]);
  }
  JF_INLINE void scale(PerRow factors) {
    JF_UNROLL for (int i = 0; i < kSize; ++i)
      x[i] *= factors[half(i)];
  }
  // To the columns from `first` on, as far as both reach.
  template <int kWidth>
  JF_INLINE void add(const Fragment<kWidth>& addend, int first) {
    JF_UNROLL for (int i = 0; i < lesser(addend.kSize, kSize); ++i)
      x[first / 2 + i] += addend[i];
  }
};

// One bit for each element that a thread holds of a fragment of up to 128 columns. A row's even
// columns are in the lower half of its word, and its odd ones in the upper half.
struct FragmentBits {
  u32 rows[2];

  // The bits of one row's columns below `limit`.
  static JF_INLINE u32 columns_below(int limit) {
    const u32 own = lesser(greater(limit - lane_index() % 4 * 2, 0), 128);
    return (1u << (own + 7) / 8) - 1 + (((1u << (own + 6) / 8) - 1) << 16);
  }

  JF_INLINE void set(int i, bool on) { rows[i / 2 % 2] |= u32(on) << (i / 4 + i % 2 * 16); }
  JF_INLINE void operator&=(FragmentBits other) {
    rows[0] &= other.rows[0], rows[1] &= other.rows[1];
  }

  // Going in the order of the bits lets one instruction unpack several.
  template <int kCols>
  JF_INLINE void replace_others(Fragment<kCols>& tile, float replacement) const {
    static_assert(kCols <= 128);
    JF_UNROLL for (int place = 0; place < 64; ++place) {
      const int r = place / 32, bit = place % 32, i = bit % 16 * 4 + 2 * r + bit / 16;
      if (i < tile.kSize) tile[i] = rows[r] & 1u << bit ? tile[i] : replacement;
    }
  }
};

// The same tile in 16-bit terms, one register for each 8 x 8 matrix. It is a left operand.
template <class Element, int kCols>
struct PackedFragment {
  using Term = typename Element::Term;
  static constexpr int kTerms = Element::kTerms, kTermSize = kCols / 4, kSize = kTerms * kTermSize;
  u32 x[kSize];

  JF_INLINE const u32* term(int number) const { return x + number * kTermSize; }

  JF_INLINE void pack(const Fragment<kCols>& from) {
    JF_UNROLL for (int i = 0; i < kTermSize; ++i) {
      Pair rest = {from[2 * i], from[2 * i + 1]};
      JF_UNROLL for (int at = i; at < kSize; at += kTermSize)
        x[at] = take_term<Element>(rest);
    }
  }
  JF_INLINE float operator[](int i) const {
    static_assert(kTerms == 1);
    return i % 2 ? Element::unpack(x[i / 2]).high : Element::unpack(x[i / 2]).low;
  }
};

// A register has four adjacent elements of the sum, but a thread holds pairs of columns. So each 16
// columns count in the order 0 1 8 9 2 3 10 11 ..., and the right operand must follow.
template <int kCols>
struct PackedFragment<Float8, kCols> {
  using Term = Float8;
  static constexpr int kSize = kCols / 8;
  u32 x[kSize];

  JF_INLINE const u32* term(int) const { return x; }
  // Register n holds this element and the next, and those four further on.
  static JF_INLINE constexpr int first_element(int n) { return n / 2 * 8 + n % 2 * 2; }

  JF_INLINE void pack(const Fragment<kCols>& from) {
    JF_UNROLL for (int n = 0; n < kSize; ++n) {
      const int i = first_element(n);
      x[n] = Float8::pack({from[i], from[i + 1]}, {from[i + 4], from[i + 5]});
    }
  }
};

// Over runs of adjacent lanes.
template <int kLanes>
JF_INLINE float max_over_lanes(float x) {
  JF_UNROLL for (int lanes = 1; lanes < kLanes; lanes *= 2)
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, lanes));
  return x;
}

template <int kLanes>
JF_INLINE float sum_over_lanes(float x) {
  JF_UNROLL for (int lanes = 1; lanes < kLanes; lanes *= 2)
    x += __shfl_xor_sync(kAllLanes, x, lanes);
  return x;
}

JF_INLINE float max_over_row(float x) { return max_over_lanes<4>(x); }
JF_INLINE float sum_over_row(float x) { return sum_over_lanes<4>(x); }
JF_INLINE float max_over_warp(float x) { return max_over_lanes<32>(x); }
JF_INLINE float sum_over_warp(float x) { return sum_over_lanes<32>(x); }

}  // namespace jaxflash
