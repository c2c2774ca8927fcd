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

// Rounding error grows with the length of a running sum, so dot products are summed in runs this
// long. A whole head in one run would be less accurate than XLA's products.
constexpr int kDotRun = 32;

// What becomes of the sums of each run.
template <class Real>
struct StoreScaled {
  static constexpr int kRun = kDotRun;

  View<Real> result;
  Real scale;

  void operator()(int row, int column, Vector<Real> sums, bool is_first_run) const {
    Real* to = result[row] + column;
    store(to, is_first_run ? sums * scale : multiply_add(sums, broadcast(scale), load(to)));
  }
};

template <class Real>
struct AddToTotals {
  static constexpr int kRun = 2 * kDotRun;  // longer, because ending one costs more

  View<double> totals;

  void operator()(int row, int column, Vector<Real> sums, bool) const {
    double* to = totals[row] + column;
    if constexpr (std::is_same_v<Real, double>) {
      store(to, load(to) + sums);
    } else {
      store(to, load(to) + widen_low(sums));
      store(to + kLanes<double>, load(to + kLanes<double>) + widen_high(sums));
    }
  }
};

template <int kRows, int kVectors, class Real, class Finish>
[[gnu::always_inline]] inline void multiply_block(LeftFactor<Real> left, View<Real> right,
                                                  int depth, int row, int column, Finish finish) {
  const Real* left_column = left.data + row * left.row_stride;
  const Real* right_row = right.data + column;
  for (int done = 0; done < depth; done += Finish::kRun) {
    Vector<Real> sums[kRows][kVectors] = {};
    const int steps = lesser(depth - done, Finish::kRun);
    JF_PRAGMA(GCC unroll 2)
    for (int step = 0; step < steps; ++step) {
      JF_UNROLL_FULLY
      for (int i = 0; i < kRows; ++i) {
        const Vector<Real> factor = broadcast(left_column[i * left.row_stride]);
        JF_UNROLL_FULLY
        for (int j = 0; j < kVectors; ++j) {
          sums[i][j] = multiply_add(factor, load(right_row + j * kLanes<Real>), sums[i][j]);
        }
      }
      left_column += left.depth_stride;
      right_row += right.stride;
    }
    JF_UNROLL_FULLY
    for (int i = 0; i < kRows; ++i) {
      JF_UNROLL_FULLY
      for (int j = 0; j < kVectors; ++j) {
        finish(row + i, column + j * kLanes<Real>, sums[i][j], done == 0);
      }
    }
  }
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
    Vector<Real> total{};
    for (int done = 0; done < depth; done += kDotRun) {
      Vector<Real> sum{};
      for (int step = done; step < lesser(done + kDotRun, depth); ++step) {
        sum = multiply_add(load(left[step] + column), load(right[step] + column), sum);
      }
      total += sum;
    }
    store(result + column, total);
  }
}

// totals += left @ right. Totals are doubles, so that error does not grow with the number of tiles.
template <class Real>
void accumulate(LeftFactor<Real> left, View<Real> right, ProductSize size, View<double> totals) {
  multiply_strips(left, right, size, AddToTotals<Real>{totals});
}

}  // namespace
}  // namespace jaxflash::cpu
