// The operands of the portable kernels' products, wherever the plan found room for them.
//
// Each gives 16 x 16 blocks as four 8 x 8 matrices: load<kUse>(to, term, row, col). Rows past a
// sequence's length read as zeros, since they may hold anything and 0 * NaN would reach a sum.
#pragma once

#include "panels.cuh"

namespace jaxflash::sm80 {

// In the order of _plan/portable.py's Home.
enum Home { kInShared, kInGlobal };

// Which side of a product an operand is on, and along which of its axes the product sums.
enum Use { kLeftAlongColumns, kLeftAlongRows, kRightAlongColumns, kRightAlongRows };

JF_INLINE constexpr bool is_along_rows(Use use) {
  return use == kLeftAlongRows || use == kRightAlongRows;
}

// Where the tensor cores want matrix m of a block to come from.
template <Use kUse>
JF_INLINE constexpr int rows_down(int m) {
  return 8 * (kUse == kLeftAlongRows || kUse == kRightAlongColumns ? m / 2 : m % 2);
}
template <Use kUse>
JF_INLINE constexpr int cols_across(int m) {
  return 8 * (kUse == kLeftAlongRows || kUse == kRightAlongColumns ? m % 2 : m / 2);
}

// Channels [kFirst, kFirst + kCols) of tokens that have kChannels in each term.
template <class Element, int kChannels, int kFirst = 0, int kCols = kChannels>
struct GlobalOperand {
  static constexpr int kTerms = Element::kTerms, kWidth = kCols, kTermStride = kChannels;
  Rows<const Element> rows;

  static JF_INLINE GlobalOperand of_queries(const Tensor& tensor, int batch, int head,
                                            const Sequence& sequence, int first) {
    return {tensor.rows<const Element>(batch, head, sequence.query_start + first,
                                       greater(sequence.band.query_length - first, 0))};
  }
  static JF_INLINE GlobalOperand of_keys(const Tensor& tensor, int entry, int head,
                                         const Sequence& sequence, int first) {
    return {tensor.rows<const Element>(entry, head, sequence.key_start + first,
                                       greater(sequence.band.key_length - first, 0))};
  }

  JF_INLINE GlobalOperand from_row(int row) const {
    return {{rows.at(row, 0), rows.stride, greater(rows.length - row, 0)}};
  }
  JF_INLINE const Element* at(int term, int row, int col) const {
    return rows.at(row, kFirst + term * kChannels + col);
  }

  template <Use kUse>
  JF_INLINE void load(u32* to, int term, int row, int col) const {
    JF_UNROLL for (int m = 0; m < 4; ++m) {
      const int own_row = row + rows_down<kUse>(m) + lane_index() / 4;
      const int first_col = col + cols_across<kUse>(m);
      const auto* pair = at(term, own_row, first_col + lane_index() % 4 * 2);
      const bool exists = rows.has(own_row) && (kCols % 16 == 0 || first_col < kCols);
      to[m] = exists ? __ldg(reinterpret_cast<const u32*>(pair)) : 0;
      if (is_along_rows(kUse)) to[m] = transpose_matrix(to[m]);
    }
  }
};

template <class Tile>
struct SharedOperand {
  u32 address;  // a multiple of 128

  JF_INLINE SharedOperand from_row(int row) const { return {address + row * kPanelRowBytes}; }

  template <Use kUse>
  JF_INLINE void load(u32* to, int term, int row, int col) const {
    const int m = lane_index() / 8;
    const u32 own = address + rows_down<kUse>(m) * kPanelRowBytes +
                    Tile::swizzled(lane_index() % 8, 2 * cols_across<kUse>(m));
    const int panel = term * Tile::kTermPanels + col / kPanelCols;
    load_matrices<is_along_rows(kUse)>(
        to, (own ^ col % kPanelCols * 2) + panel * Tile::kPanelBytes + row * kPanelRowBytes);
  }
};

// Copies 16 bytes in the background, or writes zeros.
JF_INLINE void start_copy(u32 to, const void* from, bool exists = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Also waits until every warp has finished with what it read before.
JF_INLINE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Room in shared memory for kStages tiles of a GlobalOperand, if that is their home.
template <class Config, class Source, int kRows, int kStages, int kHome>
struct Stages {
  JF_INLINE void start_load(u32, Source) {}
  JF_INLINE Source operand(u32, Source from) const { return from; }
};

template <class Config, class Source, int kRows, int kStages>
struct alignas(kPanelRowBytes) Stages<Config, Source, kRows, kStages, kInShared> {
  using Tile = Panels<kRows, Source::kWidth, Source::kTerms>;
  Tile tiles[kStages];

  // Eight threads copy each row of a panel. Columns up to the next multiple of 16 become zeros.
  JF_INLINE void start_load(u32 stage, Source from) {
    constexpr int kRowsAtOnce = Config::kThreads / 8, kWidth = Source::kWidth;
    const int own_row = threadIdx.x / 8, own_col = threadIdx.x % 8 * 8;
    const u32 own = shared_address(tiles + stage) + own_row / 8 * 8 * kPanelRowBytes +
                    Tile::swizzled(own_row % 8, 2 * own_col);
    const auto* start = from.at(0, own_row, own_col);
    JF_UNROLL for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (kRows % kRowsAtOnce != 0 && own_row + row >= kRows) break;
      JF_UNROLL for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int term = panel / Tile::kTermPanels, col = panel % Tile::kTermPanels * kPanelCols;
        const bool is_whole = col + kPanelCols <= kWidth;
        if (!is_whole && col + own_col >= 16 * ceil_div(kWidth, 16)) continue;
        start_copy(own + panel * Tile::kPanelBytes + row * kPanelRowBytes,
                   start + term * Source::kTermStride + col,
                   own_row < from.rows.length - row && (is_whole || col + own_col < kWidth));
      }
      start += kRowsAtOnce * from.rows.stride;
      asm("" : "+l"(start));  // or each panel would get an address of its own
    }
  }

  JF_INLINE SharedOperand<Tile> operand(u32 stage, Source) const {
    return {shared_address(tiles + stage)};
  }
};

// Starts loading the tile that a block keeps, and gives this warp's rows of it.
template <class Config, class Source, int kRows, int kHome>
JF_INLINE auto keep(Stages<Config, Source, kRows, 1, kHome>& room, Source from) {
  constexpr int kWarpRows = kRows * 32 / Config::kThreads;
  room.start_load(0, from);
  return room.operand(0, from).from_row(warp_index() * kWarpRows);
}

}  // namespace jaxflash::sm80
