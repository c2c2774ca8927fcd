// A warp's products on the tensor cores. A warp owns kBands bands of 16 rows, which share each
// block of the right operand that it loads.
#pragma once

#include "sm80/operand.cuh"
#include "tile.cuh"

namespace jaxflash::sm80 {

// sums (16 x 8) += left (16 x 16) * right (16 x 8)
#define JF_DEFINE_MMA(Element, type)                                                             \
  JF_INLINE void mma(Element, float* sums, const u32* left, const u32* right) {                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1])); \
  }
JF_DEFINE_MMA(Bfloat16, "bf16")
JF_DEFINE_MMA(Float16, "f16")

template <class Element>
struct Block {
  u32 terms[Element::kTerms][4];

  template <Use kUse, class Operand>
  static JF_INLINE Block of(const Operand& operand, int row, int col) {
    Block block;
    JF_UNROLL for (int term = 0; term < Element::kTerms; ++term)
      operand.template load<kUse>(block.terms[term], term, row, col);
    return block;
  }
};

// Adds left * right to the 16 columns of `to` from `first` on, or to those that it has.
template <class Element, int kCols>
JF_INLINE void add_block(Fragment<kCols>& to, int first, const Block<Element>& left,
                         const Block<Element>& right) {
  JF_UNROLL for (int half = 0; half < 2; ++half) {
    if (first + 8 * half >= kCols) break;
    // The tensor cores round sums towards zero, which would drift over a long one.
    float fresh[4] = {}, *const own = to.x + first / 2 + 4 * half;
    JF_UNROLL for (int pair = 0; pair < TermPair::count(Element::kTerms); ++pair) {
      const TermPair terms = TermPair::of(pair, Element::kTerms);
      mma(Element{}, Element::kIsExact ? fresh : own, left.terms[terms.left],
          right.terms[terms.right] + 2 * half);
    }
    if constexpr (Element::kIsExact) {
      JF_UNROLL for (int i = 0; i < 4; ++i)
        own[i] += fresh[i];
    }
  }
}

// Adds the 16 elements of each sum that start at `depth`. Right's part starts at `first`.
template <Use kUse, class Element, int kCols, int kBands, class Right>
JF_INLINE void add_step(Fragment<kCols> (&to)[kBands], const Block<Element> (&left)[kBands],
                        const Right& right, int depth, int first = 0) {
  JF_UNROLL for (int col = 0; col < kCols; col += 16) {
    const auto block = is_along_rows(kUse)
                           ? Block<Element>::template of<kUse>(right, depth, first + col)
                           : Block<Element>::template of<kUse>(right, first + col, depth);
    JF_UNROLL for (int band = 0; band < kBands; ++band)
      add_block(to[band], col, left[band], block);
  }
}

// to = left * right^T, over kDepth channels.
template <class Element, int kDepth, int kCols, int kBands, class Left, class Right>
JF_INLINE void multiply(Fragment<kCols> (&to)[kBands], const Left& left, const Right& right) {
  constexpr int kSteps = ceil_div(kDepth, 16);
  // Unrolled, loads from global memory would all start at once and outgrow the registers.
  constexpr bool kIsInGlobal = requires { left.rows; } || requires { right.rows; };
  JF_UNROLL for (auto& band : to)
    band.clear();
#pragma unroll(kIsInGlobal ? 2 : kSteps)
  for (int step = 0; step < kSteps; ++step) {
    Block<Element> own[kBands];
    JF_UNROLL for (int band = 0; band < kBands; ++band)
      own[band] = Block<Element>::template of<kLeftAlongColumns>(left, 16 * band, 16 * step);
    add_step<kRightAlongColumns>(to, own, right, 16 * step);
  }
}

// to += weights * right, for right's columns from kFirst on.
template <class Element, int kFirst, int kCols, int kDepth, int kBands, class Right>
JF_INLINE void add_weighted(Fragment<kCols> (&to)[kBands],
                            const PackedFragment<Element, kDepth> (&weights)[kBands],
                            const Right& right) {
  JF_UNROLL for (int step = 0; step < kDepth / 16; ++step) {
    Block<Element> own[kBands];
    JF_UNROLL for (int i = 0; i < kBands * Element::kTerms * 4; ++i) {
      const int term = i / 4 % Element::kTerms, band = i / 4 / Element::kTerms;
      own[band].terms[term][i % 4] = weights[band].term(term)[4 * step + i % 4];
    }
    add_step<kRightAlongRows>(to, own, right, 16 * step, kFirst);
  }
}

}  // namespace jaxflash::sm80
