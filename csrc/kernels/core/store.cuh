// Writes tiles from registers to global memory, or adds them to it.
#pragma once

#include "core/tile.cuh"

namespace jaxflash {

// A float32 in global memory that several blocks add to.
template <bool kAddsVectors>
struct SharedSum {
  float value;
};

JF_INLINE void put(float* to, float value) { *to = value; }
JF_INLINE void put(float* to, float2 pair) { *reinterpret_cast<float2*>(to) = pair; }
JF_INLINE void put(float* to, float4 four) { *reinterpret_cast<float4*>(to) = four; }

template <bool kAddsVectors>
JF_INLINE void put(SharedSum<kAddsVectors>* to, float value) {
  atomicAdd(&to->value, value);
}
template <bool kAddsVectors>
JF_INLINE void put(SharedSum<kAddsVectors>* to, float2 pair) {
  if constexpr (kAddsVectors) {
    add_to_global(reinterpret_cast<float2*>(to), pair);
  } else {
    put(to, pair.x), put(to + 1, pair.y);
  }
}
JF_INLINE void put(SharedSum<true>* to, float4 four) {
  add_to_global(reinterpret_cast<float4*>(to), four);
}

JF_INLINE void put(void* to, uint4 bytes) { *static_cast<uint4*>(to) = bytes; }

template <class T>
JF_INLINE void store_four(T* to, float4 x) {
  if constexpr (sizeof(T) == 4) {
    put(to, x);
  } else {
    *reinterpret_cast<uint2*>(to) = {T::pack(x.x, x.y), T::pack(x.z, x.w)};
  }
}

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

// Writes the first `cols` columns, a multiple of 8, of a fragment whose rows are tokens. Going
// straight from registers leaves shared memory free for the next tile's loads.
template <class T, int kHeads, int kCols>
JF_INLINE void store_tokens(const Fragment<kCols>& tile, Rows<T, kHeads> to, int first_token,
                            int cols = kCols) {
  if constexpr (sizeof(T) == 4) {
    JF_UNROLL for (int i = 0; i < tile.kSize; i += 2) {
      const int token = first_token + tile.row(i);
      if (to.has(token) && i / 4 * 8 < cols)
        put(to.at(token, tile.col(i)), float2{tile[i], tile[i + 1]});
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
        store_to_global(start + first, gather_rows(matrices), to.has(token) && first + own < cols);
      }
    }
  }
}

// The same in half as many instructions for float32, where there are registers to spare.
// Neighbouring lanes trade pairs, and then write 16 bytes each.
template <class T, int kCols>
JF_INLINE void store_tokens_by_fours(const Fragment<kCols>& tile, Rows<T> to, int first_token) {
  if constexpr (sizeof(T) < 4 || kCols % 16 != 0) {
    store_tokens(tile, to, first_token);
  } else {
    const bool is_odd = lane_index() % 2;
    JF_UNROLL for (int half = 0; half < 2; ++half) {
      const int token = first_token + tile.row_of_half(half);
      T* const start = to.at(token, is_odd * 8 + lane_index() / 2 % 2 * 4);
      JF_UNROLL for (int first = 0; first < kCols; first += 16) {
        const int i = first / 2 + 2 * half;
        const float x = __shfl_xor_sync(kAllLanes, is_odd ? tile[i] : tile[i + 4], 1);
        const float y = __shfl_xor_sync(kAllLanes, is_odd ? tile[i + 1] : tile[i + 5], 1);
        const float4 four =
            is_odd ? float4{x, y, tile[i + 4], tile[i + 5]} : float4{tile[i], tile[i + 1], x, y};
        if (to.has(token)) put(start + first, four);
      }
    }
  }
}

// Writes a transposed fragment: its rows are 16 of kChannels channels, and its columns are tokens.
template <int kChannels, class T, int kCols>
JF_INLINE void store_channels(const Fragment<kCols>& tile, Rows<T> to, int first_token,
                              int first_channel) {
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
        matrices[m] = i < tile.kSize ? transpose_matrix(T::pack(tile[i], tile[i + 1])) : 0;
      }
      const int col = first + tile.row_of_half(lane_index() % 4 / 2), token = first_token + col;
      store_to_global(to.at(token, channel), gather_rows(matrices),
                      to.has(token) && channel < kChannels && (kCols % 16 == 0 || col < kCols));
    }
  }
}

}  // namespace jaxflash
