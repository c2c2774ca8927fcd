// Transposes work space, four by four where the elements are floats.
#pragma once

#include "cpu/simd/matrix.h"

namespace jaxflash::cpu {
namespace {

typedef float FourFloats __attribute__((vector_size(4 * sizeof(float))));

// Lanes 0 to 3 are a's, and 4 to 7 are b's.
template <int... kPicks>
FourFloats pick_lanes(FourFloats a, FourFloats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicks...);
#else
  typedef int FourInts __attribute__((vector_size(4 * sizeof(int))));
  return __builtin_shuffle(a, b, FourInts{kPicks...});
#endif
}

[[gnu::always_inline]] inline void transpose_four_by_four(View<float> from, View<float> to) {
  FourFloats rows[4];
  JF_UNROLL for (int i = 0; i < 4; ++i)
    std::memcpy(&rows[i], from[i], sizeof(FourFloats));
  const FourFloats upper_left = pick_lanes<0, 4, 1, 5>(rows[0], rows[1]);
  const FourFloats upper_right = pick_lanes<2, 6, 3, 7>(rows[0], rows[1]);
  const FourFloats lower_left = pick_lanes<0, 4, 1, 5>(rows[2], rows[3]);
  const FourFloats lower_right = pick_lanes<2, 6, 3, 7>(rows[2], rows[3]);
  const FourFloats columns[4] = {pick_lanes<0, 1, 4, 5>(upper_left, lower_left),
                                 pick_lanes<2, 3, 6, 7>(upper_left, lower_left),
                                 pick_lanes<0, 1, 4, 5>(upper_right, lower_right),
                                 pick_lanes<2, 3, 6, 7>(upper_right, lower_right)};
  JF_UNROLL for (int i = 0; i < 4; ++i)
    std::memcpy(to[i], &columns[i], sizeof(FourFloats));
}

template <class T>
[[gnu::noinline]] void transpose(View<T> from, int rows, int columns, View<T> to) {
  int column = 0;
  if constexpr (std::is_same_v<T, float>) {
    for (; column + 4 <= columns; column += 4) {
      int row = 0;
      for (; row + 4 <= rows; row += 4)
        transpose_four_by_four(from.from(row, column), to.from(column, row));
      for (; row < rows; ++row) {
        for (int i = column; i < column + 4; ++i) to[i][row] = from[row][i];
      }
    }
  }
  for (; column < columns; ++column) {
    for (int row = 0; row < rows; ++row) to[column][row] = from[row][column];
  }
}

}  // namespace
}  // namespace jaxflash::cpu
