// A warp's bias and its gradient, which stay in registers while examples that share them go by.
// Each takes the side of one example; see OwnSide.
#pragma once

#include "core/store.cuh"
#include "math/warp_bias.cuh"

namespace jaxflash::sm80 {

// A line costs too little to hold.
template <class Kind, int kKeys>
struct HeldBias {
  using Value = float;

  JF_INLINE WarpBias<Kind, false> of(const Side& bias, int head, int first_query) {
    return {bias, 0, head, {first_query, 0}};
  }
};

template <class T, int kKeys>
struct HeldBias<MatrixBias<T>, kKeys> {
  using Value = T;
  const T* source = nullptr;
  Choose<sizeof(T) == 2, PackedFragment<T, kKeys>, Fragment<kKeys>> held;

  JF_INLINE const auto& of(const Side& bias, int head, int first_query) {
    const WarpBias<MatrixBias<T>, false> wanted(bias, 0, head, {first_query, 0});
    if (const T* const first = wanted.values.row(first_query); first != source) {
      source = first;
      Fragment<kKeys> values;
      JF_UNROLL for (int i = 0; i < values.kSize; ++i)
        values[i] = wanted[i];
      if constexpr (sizeof(T) == 2) {
        held.pack(values);
      } else {
        held = values;
      }
    }
    return held;
  }
};

// Config::BiasSum is a SharedSum if several examples or heads add to one matrix of `sums`.
template <class Config>
struct BiasSums {
  using Sum = typename Config::BiasSum;
  static constexpr bool kIsShared = requires(Sum sum) { sum.value; };
  const Side& sums;
  Sum* matrix = nullptr;
  int first_row;
  Fragment<Config::kTileKv> total;

  JF_INLINE void add(const Fragment<Config::kTileKv>& d_scores, const Side& own_sums, int head,
                     int first) {
    Sum* const own = const_cast<Sum*>(own_sums.matrix<Sum>(0, head).data);
    if (!kIsShared || own != matrix || first != first_row) {
      finish();
      matrix = own, first_row = first, total.clear();
    }
    kIsShared ? total += d_scores : store(d_scores);
  }

  JF_INLINE void finish() const {
    if (kIsShared && matrix) store(total);
  }

 private:
  JF_INLINE void store(const Fragment<Config::kTileKv>& tile) const {
    store_tokens(tile, Rows<Sum>{matrix, sums.cols, sums.rows}, first_row, sums.cols);
  }
};

}  // namespace jaxflash::sm80
