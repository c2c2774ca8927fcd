// For products that all the warps of a block compute together.
#pragma once

#include "core/store.cuh"
#include "sm80/mma.cuh"

namespace jaxflash::sm80 {

// One warp's part of a kRows x kCols result. The parts are as nearly square as they can be, since
// shared memory is slower than the tensor cores. The last ones may overhang, or be unused.
// With fewer warps than the block has, each run of so many has a result of its own.
template <class Config, int kRows, int kCols, int kWarpCount = Config::kThreads / 32>
struct Share {
  static constexpr int kWarps = kWarpCount;
  static constexpr int kRowBlocks = ceil_div(kRows, 16), kColBlocks = ceil_div(kCols, 16);

  static JF_INLINE constexpr int cost(int row_parts) {
    const int rows = ceil_div(kRowBlocks, row_parts);
    const int cols = ceil_div(kColBlocks, kWarps / row_parts);
    return 2 * rows * cols + rows + cols;
  }
  static JF_INLINE constexpr int cheapest() {
    int best = kWarps;
    for (int parts = kWarps / 2; parts > 0; parts /= 2)
      best = cost(parts) < cost(best) ? parts : best;
    return best;
  }
  static constexpr int kRowParts = cheapest(), kColParts = kWarps / kRowParts;
  static constexpr int kBands = ceil_div(kRowBlocks, kRowParts);
  static constexpr int kOwnCols = 16 * ceil_div(kColBlocks, kColParts);
  static constexpr bool kIsEven = kBands * kRowParts == kRowBlocks &&
                                  kOwnCols * kColParts == 16 * kColBlocks &&
                                  kRowParts * kColParts == kWarps;
  static constexpr int kLoads = kBands + kOwnCols / 16;  // of blocks, for each 16 of the depth

  Fragment<kOwnCols> bands[kBands];

  static JF_INLINE int first_row(int band) {
    return 16 * (u32(warp_index()) % kWarps / kColParts * kBands + band);
  }
  static JF_INLINE int first_col() { return warp_index() % kColParts * kOwnCols; }
  static JF_INLINE bool is_used() {
    return kIsEven || (first_row(0) < kRows && first_col() < kCols);
  }

  // Adds left * right. What overhangs repeats the last block.
  template <Use kLeft, Use kRight, int kDepth, class Left, class Right>
  JF_INLINE void add(const Left& left, const Right& right) {
    if (!is_used()) return;
    const auto row_of = [](int band) {
      return kIsEven ? first_row(band) : lesser(first_row(band), 16 * (kRowBlocks - 1));
    };
    const auto col_of = [](int col) {
      return kIsEven ? first_col() + col : lesser(first_col() + col, 16 * (kColBlocks - 1));
    };
    add_product<typename Config::Element, kLeft, kRight, kDepth>(bands, left, row_of, right,
                                                                 col_of);
  }

  // If bands may overhang, `to` must end with the tile.
  template <class T>
  JF_INLINE void write(Rows<T> to, int first_token, float factor) {
    if (!is_used()) return;
    JF_UNROLL for (int band = 0; band < kBands; ++band) {
      bands[band].scale(factor);
      store_tokens(bands[band], to.from_channel(first_col()), first_token + first_row(band),
                   lesser(kCols - first_col(), kOwnCols));
    }
  }
};

// Weights that one warp computes and others multiply by: 8 x 8 matrices, with a word for each lane.
template <class Element, int kRows, int kCols>
struct alignas(128) Exchange {
  u32 matrices[Element::kTerms][kRows / 8][kCols / 8][32];

  // The lane's, in matrix m of a band.
  JF_INLINE u32& word(int term, int first_row, int first_col, int m) {
    return matrices[term][first_row / 8 + m % 2][first_col / 8 + m / 2][lane_index()];
  }

  template <int kWidth>
  JF_INLINE void store(const Fragment<kWidth>& from, int first_row, int first_col) {
    PackedFragment<Element, kWidth> packed;
    packed.pack(from);
    JF_UNROLL for (int i = 0; i < packed.kSize; ++i)
      word(i / packed.kTermSize, first_row, first_col, i % packed.kTermSize) = packed.x[i];
  }

  template <Use kUse>
  JF_INLINE void load(u32* to, int term, int row, int col) const {
    const int m = lane_index() / 8;
    const u32 own = shared_address(matrices[0][rows_down<kUse>(m) / 8][cols_across<kUse>(m) / 8]);
    load_matrices<is_along_rows(kUse)>(
        to, own + lane_index() % 8 * 16 + ((term * kRows + row) * kCols + 8 * col) * 2);
  }
};

}  // namespace jaxflash::sm80
