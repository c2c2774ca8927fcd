// A row's delta, d_out · out, from global memory.
#pragma once

#include "math/fine_output.cuh"

namespace jaxflash {

// The elements of a row that a lane reads at once.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Elements {
  u32 words[kCount * sizeof(T) / 4];

  static JF_INLINE Elements at(const T* first) {
    return load_global(reinterpret_cast<const Elements*>(first));
  }
  JF_INLINE u32 half(int i) const { return words[i / 2] >> i % 2 * 16; }
  JF_INLINE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return i % 2 ? T::unpack(words[i / 2]).high : T::unpack(words[i / 2]).low;
    }
  }
};

// A lane's part of a row, for a caller that loads several before it uses any. A row that does not
// exist is zeros.
template <int kChannels, int kLanes, class T>
struct RowPart {
  static constexpr int kAtOnce = sizeof(uint4) / sizeof(T), kOfAllLanes = kLanes * kAtOnce;
  static constexpr int kRuns = ceil_div(kChannels, kOfAllLanes), kSize = kRuns * kAtOnce;
  Elements<T, kAtOnce> runs[kRuns] = {};

  JF_INLINE void load(Rows<const T> rows, int row) {
    JF_UNROLL for (int n = 0; n < kRuns; ++n) {
      const int channel = n * kOfAllLanes + lane_index() % kLanes * kAtOnce;
      if (rows.has(row) && channel < kChannels) runs[n] = runs[n].at(rows.at(row, channel));
    }
  }
  JF_INLINE float operator[](int i) const { return runs[i / kAtOnce][i % kAtOnce]; }
  JF_INLINE u32 half(int i) const { return runs[i / kAtOnce].half(i % kAtOnce); }
};

// The kLanes lanes that share a row read 16 bytes at a time.
template <int kChannels, int kLanes, bool kReadsRemainder, class T>
JF_INLINE float row_dot(Rows<const T> out, Rows<const Remainder> remainder, Rows<const T> d_out,
                        int query) {
  constexpr int kAtOnce = sizeof(uint4) / sizeof(T);
  float total = 0.f;
  if (out.has(query)) {
    JF_UNROLL for (int first = 0; first < kChannels; first += kLanes * kAtOnce) {
      const int channel = first + lane_index() % kLanes * kAtOnce;
      if (channel >= kChannels) break;
      const auto outs = Elements<T, kAtOnce>::at(out.at(query, channel));
      const auto d_outs = Elements<T, kAtOnce>::at(d_out.at(query, channel));
      Elements<Remainder, kAtOnce> remainders;
      if (kReadsRemainder) remainders = remainders.at(remainder.at(query, channel));
      JF_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        float fine = outs[i];
        if (kReadsRemainder)
          fine = __uint_as_float(refined(__float_as_uint(fine), remainders.half(i)));
        // Padding that has a sink is not empty, and its d_out may be NaN.
        if (fine != 0.f) total = fmaf(fine, d_outs[i], total);
      }
    }
  }
  return sum_over_lanes<kLanes>(total);
}

}  // namespace jaxflash
