// The operands of the portable kernels' products, wherever the plan found room for them.
//
// Each gives 16 x 16 blocks as four 8 x 8 matrices: load<kUse>(to, term, row, col). Dead rows
// (see live.h) and those past a length read as zeros, since they may hold anything and 0 * NaN
// would reach a sum.
#pragma once

#include "core/elements.cuh"
#include "core/panels.cuh"
#include "semantics/live.h"

namespace jaxflash::sm80 {

// In the order of Python's Home.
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

// A sequence's rows from `first` on, where they lie no fixed stride apart.
template <class Scattered>
struct RowsFrom {
  using Value = typename Scattered::Value;
  Scattered all;
  int first;

  JF_INLINE bool has(int row) const { return all.has(first + row); }
  JF_INLINE Value* at(int row, int channel) const { return all.at(first + row, channel); }
};

template <class T>
JF_INLINE Rows<T> rows_from(Rows<T> rows, int row) {
  return {rows.at(row, 0), rows.stride, greater(rows.length - row, 0)};
}
template <class Scattered>
JF_INLINE RowsFrom<Scattered> rows_from(Scattered rows, int row) {
  return {rows, row};
}
template <class Scattered>
JF_INLINE RowsFrom<Scattered> rows_from(RowsFrom<Scattered> rows, int row) {
  return {rows.all, rows.first + row};
}

// A float32's terms, as the host makes them. The first of several must not round to infinity.
template <class Element>
JF_INLINE void split_pair(Pair pair, u32 (&terms)[Element::kTerms]) {
  constexpr float kLargest = 3.3895313892515355e38f;
  const auto clip = [](float x) {
    return Element::kTerms == 1 ? x : fminf(fmaxf(x, -kLargest), kLargest);
  };
  terms[0] = Element::pack(clip(pair.low), clip(pair.high));
  Pair rest = {pair.low - Element::unpack(terms[0]).low,
               pair.high - Element::unpack(terms[0]).high};
  JF_UNROLL for (int term = 1; term < Element::kTerms; ++term)
    terms[term] = take_term<Element>(rest);
}

// Channels [kFirst, kFirst + kCols) of tokens that have kChannels in each term. A cache may hold
// 8-bit or whole float32 numbers instead, which become terms on their way.
template <class ElementType, int kChannels, class Live = AllLive, int kFirst = 0,
          int kCols = kChannels, class TokenRows = Rows<const ElementType>>
struct GlobalOperand {
  using Element = ElementType;
  using Value = typename TokenRows::Value;
  static constexpr int kTerms = Element::kTerms, kWidth = kCols, kTermStride = kChannels;
  static constexpr bool kIsStrided = requires(TokenRows rows) { rows.stride; };
  static constexpr bool kHasScales = requires(TokenRows rows) { rows.all.scales; };
  TokenRows rows;
  Live live;

  static JF_INLINE GlobalOperand of_queries(const Tensor& tensor, int batch, int head,
                                            const Sequence& sequence, int first, Live live = {}) {
    return {tensor.rows<Value>(batch, head, sequence.query_start + first,
                               greater(sequence.band.query_length - first, 0)),
            live};
  }
  static JF_INLINE GlobalOperand of_keys(const Tensor& tensor, int entry, int head,
                                         const Sequence& sequence, int first, Live live = {}) {
    return {tensor.rows<Value>(entry, head, sequence.key_start + first,
                               greater(sequence.band.key_length - first, 0)),
            live};
  }

  JF_INLINE GlobalOperand from_row(int row) const {
    return {rows_from(rows, row), live.from_row(row)};
  }
  JF_INLINE Value* at(int row, int col) const { return rows.at(row, kFirst + col); }
  JF_INLINE const float* scale_at(int row) const { return rows.all.scale_at(rows.first + row); }

  template <Use kUse>
  JF_INLINE void load(u32* to, int term, int row, int col) const {
    JF_UNROLL for (int m = 0; m < 4; ++m) {
      const int own_row = row + rows_down<kUse>(m) + lane_index() / 4;
      const int first_col = col + cols_across<kUse>(m);
      const auto* pair = at(own_row, first_col + lane_index() % 4 * 2);
      const bool exists =
          rows.has(own_row) && live.has(own_row) && (kCols % 16 == 0 || first_col < kCols);
      to[m] = exists ? term_of(pair, own_row, term) : 0;
      if (is_along_rows(kUse)) to[m] = transpose_matrix(to[m]);
    }
  }

 private:
  // NVRTC 13.0 emits broken code for load_global() here.
  static JF_INLINE u32 two_bytes(Value* pair) {
    return *reinterpret_cast<const unsigned short*>(pair);
  }

  JF_INLINE u32 term_of(Value* pair, int row, int term) const {
    if constexpr (kHasScales) {
      const float4 wide = scaled<Element, Value>(two_bytes(pair), load_global(scale_at(row)));
      u32 terms[kTerms];
      split_pair<Element>({wide.x, wide.y}, terms);
      return terms[term];
    } else if constexpr (sizeof(Value) == 1) {
      return term ? 0 : widen<Element, Value>(uint2{two_bytes(pair), 0}).x;
    } else if constexpr (sizeof(Value) == 4) {
      u32 terms[kTerms];
      split_pair<Element>({load_global(pair), load_global(pair + 1)}, terms);
      return terms[term];
    } else {
      return load_global(reinterpret_cast<const u32*>(pair + term * kChannels));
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

}  // namespace jaxflash::sm80
