// Products of tiles, blocked in registers. Elements of the left factor are broadcast, so it may be
// transposed for free. The right factor and the result are taken in whole vectors.
#pragma once

#include "cpu/simd/matrix.h"
#include "cpu/simd/vector.h"

namespace jaxflash::cpu {
namespace {

template <class Real>
struct LeftFactor {
  const Real* data;
  int64_t row_stride, depth_stride;
};

template <class Real>
LeftFactor<Real> as_is(View<Real> view) {
  return {view.data, view.stride, 1};
}

template <class Real>
LeftFactor<Real> transposed(View<Real> view) {
  return {view.data, 1, view.stride};
}

struct ProductSize {
  int rows, depth, columns;
};

template <class Real, int kRows, int kVectors>
struct Sums {
  Vector<Real> at[kRows][kVectors];

  template <class Use>
  [[gnu::always_inline]] static void for_each(Use use) {
    JF_UNROLL for (int i = 0; i < kRows; ++i) {
      JF_UNROLL for (int j = 0; j < kVectors; ++j)
        use(i, j);
    }
  }
};

// The products of a block of the result, summed one after another over some of the depth.
template <class Real, int kRows, int kVectors>
struct BlockProduct {
  using Result = Sums<Real, kRows, kVectors>;

  LeftFactor<Real> left;
  View<Real> right;

  [[gnu::always_inline]] Result operator()(int begin, int end) const {
    Result sums = {};
    JF_PRAGMA(GCC unroll 2)
    for (int step = begin; step < end; ++step) {
      const Real* left_column = left.data + step * left.depth_stride;
      Result::for_each([&](int i, int j) {
        sums.at[i][j] = multiply_add(broadcast(left_column[i * left.row_stride]),
                                     load(right[step] + j * kLanes<Real>), sums.at[i][j]);
      });
    }
    return sums;
  }
};

// A score's error is its probability's relative error, and a large score gathers it at each step of
// a running sum. So dot products are summed in short runs, and the runs in pairs, as in a tree.
template <class Product>
[[gnu::always_inline]] inline auto sum_in_pairs(Product product, int depth) {
  using Result = decltype(product(0, 0));
  constexpr int kRun = 16, kLevels = 28;  // enough for any int
  Result waiting[kLevels];
  for (int run = 0, held = 0;; ++run) {
    const bool is_last = depth - run * kRun <= kRun;
    Result sums = product(run * kRun, is_last ? depth : (run + 1) * kRun);
    for (const int kept = is_last ? 0 : held - __builtin_ctz(run + 1); held > kept; --held) {
      Result::for_each([&](int i, int j) { sums.at[i][j] += waiting[held - 1].at[i][j]; });
    }
    if (is_last) return sums;
    Result::for_each([&](int i, int j) { waiting[held].at[i][j] = sums.at[i][j]; });
    ++held;
  }
}

// What becomes of a block's products.
template <class Real>
struct StoreScaled {
  View<Real> result;
  Real scale;

  template <class Product>
  [[gnu::always_inline]] void operator()(Product product, int depth, int row, int column) const {
    const auto sums = sum_in_pairs(product, depth);
    sums.for_each([&](int i, int j) {
      store(result[row + i] + column + j * kLanes<Real>, sums.at[i][j] * scale);
    });
  }
};

template <class Real, bool kInPairs>
struct AddToTotals {
  static constexpr int kRun = 64;  // long, because ending one costs much

  View<double> totals;

  template <class Product>
  [[gnu::always_inline]] void operator()(Product product, int depth, int row, int column) const {
    for (int done = 0; done < depth; done += kInPairs ? depth : kRun) {
      const auto sums =
          kInPairs ? sum_in_pairs(product, depth) : product(done, lesser(done + kRun, depth));
      sums.for_each([&](int i, int j) {
        add_widened(totals[row + i] + column + j * kLanes<Real>, sums.at[i][j]);
      });
    }
  }
};

template <int kRows, int kVectors, class Real, class Finish>
[[gnu::always_inline]] inline void multiply_block(LeftFactor<Real> left, View<Real> right,
                                                  int depth, int row, int column, Finish finish) {
  left.data += row * left.row_stride;
  finish(BlockProduct<Real, kRows, kVectors>{left, right.from(0, column)}, depth, row, column);
}

// One strip of the right factor stays in the L1 cache while the left one streams past. Six rows of
// a full strip take three quarters of the registers.
template <int kVectors, class Real, class Finish>
[[gnu::noinline]] void multiply_strip(LeftFactor<Real> left, View<Real> right, ProductSize size,
                                      int column, Finish finish) {
  int row = 0;
  // Two rows alone would wait on their own sums, so eight are taken as four and four.
  for (; size.rows - row >= 6 && size.rows - row != 8; row += 6) {
    multiply_block<6, kVectors>(left, right, size.depth, row, column, finish);
  }
  for (; size.rows - row >= 4; row += 4) {
    multiply_block<4, kVectors>(left, right, size.depth, row, column, finish);
  }
  for (; row < size.rows; ++row) {
    multiply_block<1, kVectors>(left, right, size.depth, row, column, finish);
  }
}

template <int kVectors = kStripVectors, class Real, class Finish>
void multiply_strips(LeftFactor<Real> left, View<Real> right, ProductSize size, Finish finish,
                     int column = 0) {
  for (; column + (kVectors - 1) * kLanes<Real> < size.columns; column += kVectors * kLanes<Real>) {
    multiply_strip<kVectors>(left, right, size, column, finish);
  }
  if constexpr (kVectors > 1) multiply_strips<kVectors / 2>(left, right, size, finish, column);
}

// result = scale * (left @ right)
template <class Real>
void multiply(LeftFactor<Real> left, View<Real> right, ProductSize size, View<Real> result,
              Real scale = 1) {
  multiply_strips(left, right, size, StoreScaled<Real>{result, scale});
}

// result[column] = the dot product of that column of `left` and of `right`, rounded exactly as
// `multiply` would round it.
template <class Real>
void dot_columns(View<Real> left, View<Real> right, int depth, int columns, Real* result) {
  for (int column = 0; column < columns; column += kLanes<Real>) {
    const auto product = [&](int begin, int end) {
      Vector<Real> sum{};
      for (int step = begin; step < end; ++step) {
        sum = multiply_add(load(left[step] + column), load(right[step] + column), sum);
      }
      return Sums<Real, 1, 1>{sum};
    };
    store(result + column, sum_in_pairs(product, depth).at[0][0]);
  }
}

// totals += left @ right. Totals are doubles, so that error does not grow with the number of tiles.
// With kInPairs, small terms after a large one keep their bits too.
template <bool kInPairs = false, class Real>
void accumulate(LeftFactor<Real> left, View<Real> right, ProductSize size, View<double> totals) {
  multiply_strips(left, right, size, AddToTotals<Real, kInPairs>{totals});
}

}  // namespace
}  // namespace jaxflash::cpu
