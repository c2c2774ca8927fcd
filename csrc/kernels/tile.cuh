// Tiles in registers: the only file that knows which thread holds which element.
#pragma once

#include "ptx.cuh"

namespace jaxflash {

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

  JF_INLINE void clear() {
    JF_UNROLL for (int i = 0; i < kSize; ++i)
      x[i] = 0.f;
  }
  JF_INLINE void scale_rows(const float (&factors)[2]) {
    JF_UNROLL for (int i = 0; i < kSize; ++i)
      x[i] *= factors[half(i)];
  }
  JF_INLINE void scale(float factor) { scale_rows({factor, factor}); }
};

// The same tile rounded to 16 bits, one register for each 8 x 8 matrix. It is a left operand.
template <class Element, int kCols>
struct PackedFragment {
  static constexpr int kSize = kCols / 4;
  u32 x[kSize];

  JF_INLINE void pack(const Fragment<kCols>& from) {
    JF_UNROLL for (int i = 0; i < kSize; ++i)
      x[i] = Element::pack(from[2 * i], from[2 * i + 1]);
  }
};

JF_INLINE float max_over_row(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

JF_INLINE float sum_over_row(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// A float32 in global memory that several blocks add to.
struct SharedSum {
  float value;
};

JF_INLINE void put(float* to, float value) { *to = value; }
JF_INLINE void put(SharedSum* to, float value) { atomicAdd(&to->value, value); }

// Turns four 8 x 8 matrices into whole rows: lane 4r + m gets the 16 bytes of matrix m's row r.
JF_INLINE uint4 gather_rows(u32 (&matrices)[4]) {
  JF_UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
    JF_UNROLL for (int pair = 0; pair < 2; ++pair) {
      u32 &low = matrices[pair * (3 - bit)], &high = matrices[pair * (3 - bit) + bit];
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
  return {matrices[0], matrices[1], matrices[2], matrices[3]};
}

// Writes a fragment whose rows are tokens and whose columns are all the channels. Going straight
// from registers leaves shared memory free for the next tile's loads.
template <class T, int kCols>
JF_INLINE void store_tokens(const Fragment<kCols>& tile, Rows<T> to, int first_token) {
  if constexpr (sizeof(T) == 4) {
    JF_UNROLL for (int i = 0; i < tile.kSize; ++i) {
      const int token = first_token + tile.row(i);
      if (to.has(token)) put(to.at(token, tile.col(i)), tile[i]);
    }
  } else {
    JF_UNROLL for (int half = 0; half < 2; ++half) {
      const int token = first_token + tile.row_of_half(half), own = lane_index() % 4 * 8;
      T* const start = to.at(token, own);
      JF_UNROLL for (int first = 0; first < kCols; first += 32) {
        u32 matrices[4] = {};
        JF_UNROLL for (int m = 0; m < lesser(4, (kCols - first) / 8); ++m) {
          const int i = first / 2 + 4 * m + 2 * half;
          matrices[m] = T::pack(tile[i], tile[i + 1]);
        }
        const uint4 bytes = gather_rows(matrices);
        if (to.has(token) && first + own < kCols) *reinterpret_cast<uint4*>(start + first) = bytes;
      }
    }
  }
}

// Writes a transposed fragment: its rows are 16 of kChannels channels, and its columns are tokens.
template <int kChannels, class T, int kCols>
JF_INLINE void store_channels(const Fragment<kCols>& tile, Rows<T> to, int first_token,
                              int first_channel) {
  static_assert(kCols % 16 == 0);
  if constexpr (sizeof(T) == 4) {
    JF_UNROLL for (int i = 0; i < tile.kSize; ++i) {
      const int token = first_token + tile.col(i), channel = first_channel + tile.row(i);
      if (to.has(token) && channel < kChannels) put(to.at(token, channel), tile[i]);
    }
  } else {
    const int channel = first_channel + lane_index() % 2 * 8;
    JF_UNROLL for (int first = 0; first < kCols; first += 16) {
      u32 matrices[4];
      JF_UNROLL for (int m = 0; m < 4; ++m) {
        const int i = first / 2 + 2 * m;
        matrices[m] = transpose_matrix(T::pack(tile[i], tile[i + 1]));
      }
      const uint4 bytes = gather_rows(matrices);
      const int token = first_token + first + tile.row_of_half(lane_index() % 4 / 2);
      if (to.has(token) && channel < kChannels) {
        *reinterpret_cast<uint4*>(to.at(token, channel)) = bytes;
      }
    }
  }
}

}  // namespace jaxflash
