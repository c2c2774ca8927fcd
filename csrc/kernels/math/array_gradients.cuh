// Ways to collect the gradient of an array that a score function reads.
//
// The structs with a method `to` are the `add` of a generated pull_back(), which calls it for each
// site: a place where the function reads an array. Before that, the caller sets `element`, the
// score's number in its Fragment, and `counts`, which is false where the score is hidden.
#pragma once

#include "core/tile.cuh"

namespace jaxflash {

// Adds to an element of an array's gradient.
JF_INLINE void add_to_gradient(float* sum, float amount) { atomicAdd(sum, amount); }

// Integers add up to the same bits in any order. Each bin takes the floats of 8 exponents, in units
// of its least one's last bit. The host sums the bins.
struct ExactSum {
  u64 bins[32], is_not_finite;
};

JF_INLINE void add_to_gradient(ExactSum* sum, float amount) {
  const u32 bits = __float_as_uint(amount), exponent = bits >> 23 & 0xff;
  const u64 size = u64(bits & 0x7fffff | 0x800000) << exponent % 8;
  if (exponent == 0xff) {
    sum->is_not_finite = 1;
  } else if (exponent > 0) {
    atomicAdd(sum->bins + exponent / 8, amount < 0.f ? -size : size);
  }
}

// Sums each site over a thread's elements, and notes whether they all read one offset.
template <int kSites>
struct SiteTotals {
  int offsets[kSites];
  float amounts[kSites];
  u32 differences;
  int element;
  bool counts;

  template <int kSite, int kArray>
  JF_INLINE void to(int offset, float amount) {
    if (element == 0) offsets[kSite] = offset;
    differences |= offset ^ offsets[kSite];
    if (counts) amounts[kSite] += amount;
  }
};

// Adds each amount by itself. `sums` has each array's, shaped (batch, heads, size).
template <class Sum>
struct ElementAdder {
  const Problem& problem;
  void* const* sums;
  i64 matrix;
  int element;
  bool counts;

  template <int kSite, int kArray>
  JF_INLINE void to(int offset, float amount) const {
    auto* const own = static_cast<Sum*>(sums[kArray]) + matrix * problem.arrays[kArray].cols;
    if (counts) add_to_gradient(own + u32(offset), amount);
  }
};

// Adds a total in place of one site's amount.
template <class Sum>
struct TotalAdder : ElementAdder<Sum> {
  int site;
  float total;

  template <int kSite, int kArray>
  JF_INLINE void to(int offset, float) const {
    if (kSite == site) ElementAdder<Sum>::template to<kSite, kArray>(offset, total);
  }
};

// Sums of a warp's tile along its diagonals, which count column - row.
template <int kCols>
struct DiagonalSums {
  static constexpr int kBlocks = kCols / 8 + 1;
  float own[kBlocks][2];  // by 8 x 8 block, from the one below the main diagonal's, and by column

  JF_INLINE void add(int i, float x) { own[i / 4 + 1 - Fragment<8>::half(i)][i % 2] += x; }

  // Calls body(diagonal, sum) in all lanes at once, and so for each diagonal in one of them.
  template <class Body>
  JF_INLINE void for_each(Body body) const {
    constexpr int kCount = 2 * (kBlocks + 1);
    const int row = Fragment<8>::row(0), col = Fragment<8>::col(0);
    float chosen = 0.f;
    JF_UNROLL for (int n = 0; n < kCount; ++n) {
      // This lane collects diagonal 8 * (n / 2 - 2) + col + n % 2. A row has it `row` columns on.
      const int block = n / 2, parity = (n + row) % 2;
      const auto at = [&](int b) {
        return b < 0 || b >= kBlocks ? 0.f : parity ? own[b][1] : own[b][0];
      };
      const float sent = col + parity < row ? at(block) : at(block - 1);
      float sum = __shfl_sync(kAllLanes, sent, 4 * row + (col + n % 2 + row) % 8 / 2);
      JF_UNROLL for (int lanes = 4; lanes < 32; lanes *= 2)
        sum += __shfl_xor_sync(kAllLanes, sum, lanes);
      if (n % 8 == row) chosen = sum;
      if (n % 8 < 7 && n + 1 < kCount) continue;
      const int taken = n / 8 * 8 + row;
      body(8 * (taken / 2 - 2) + col + taken % 2, chosen);
      chosen = 0.f;
    }
  }
};

// Sums one site along the tile's diagonals.
template <int kCols>
struct SiteDiagonals : DiagonalSums<kCols> {
  int site, element;
  bool counts;

  template <int kSite, int kArray>
  JF_INLINE void to(int, float amount) {
    if (kSite == site && counts) this->add(element, amount);
  }
};

}  // namespace jaxflash
