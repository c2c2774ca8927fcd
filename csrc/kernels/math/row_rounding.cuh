// Keeps the sums of rows of d_scores, which rounding would change.
//
// Where two equal keys take nearly all the weight, their d_scores cancel in dq. Rounded apart, they
// would now and then differ by a last place, which is far more than all of dq.
#pragma once

#include "core/tile.cuh"

namespace jaxflash {

// By a whole warp.
template <int kCols>
JF_INLINE bool any_weight_exceeds(const Fragment<kCols>& probs, float limit) {
  float largest = 0.f;
  JF_UNROLL for (int i = 0; i < probs.kSize; ++i)
    largest = fmaxf(largest, probs[i]);
  return __any_sync(kAllLanes, largest > limit);
}

// Such a tile is worth a second product, of what rounding took. By a whole warp.
template <int kCols>
JF_INLINE bool has_peak(const Fragment<kCols>& probs) {
  return any_weight_exceeds(probs, 0.125f);
}

template <class Element, int kCols>
JF_INLINE Fragment<kCols> rounding_rests(Fragment<kCols> tile,
                                         const PackedFragment<Element, kCols>& rounded) {
  JF_UNROLL for (int i = 0; i < tile.kSize; ++i)
    tile[i] -= rounded[i];
  return tile;
}

// For a tile of whole rows, this is cheaper. It gives a row's heaviest key what rounding will take
// from the others. By a whole warp. Only bfloat16 is coarse enough to need it.
template <class Element, int kCols>
JF_INLINE void keep_row_sums(Fragment<kCols>& d_scores, const Fragment<kCols>& probs) {
  if constexpr (kIsSame<Element, Bfloat16>) {
    constexpr float kHeavy = 0.45f;
    if (!any_weight_exceeds(probs, kHeavy)) return;

    // The column breaks ties.
    const auto rank = [&](int i) {
      return __uint_as_float(__float_as_uint(probs[i]) & ~0xffu | probs.col(i));
    };
    static_assert(kCols <= 256);
    PerRow rests = 0.f, top = kHeavy;
    JF_UNROLL for (int i = 0; i < probs.kSize; i += 2) {
      const Pair rounded = Element::unpack(Element::pack(d_scores[i], d_scores[i + 1]));
      const int r = probs.half(i);
      rests[r] += (d_scores[i] - rounded.low) + (d_scores[i + 1] - rounded.high);
      d_scores[i] = rounded.low, d_scores[i + 1] = rounded.high;
      top[r] = fmaxf(top[r], fmaxf(rank(i), rank(i + 1)));
    }
    JF_UNROLL for (int r = 0; r < 2; ++r)
      rests[r] = sum_over_row(rests[r]), top[r] = max_over_row(top[r]);
    JF_UNROLL for (int i = 0; i < probs.kSize; ++i) {
      if (rank(i) == top[probs.half(i)]) d_scores[i] += rests[probs.half(i)];
    }
  }
}

}  // namespace jaxflash
