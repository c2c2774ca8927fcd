// Tiles in shared memory, and warpgroup products over them and over registers.
#pragma once

#include "async/tma_tile.cuh"
#include "core/tile.cuh"
// Generated: Wgmma<n> for the element types in use.
#include "sm90/wgmma_instructions.cuh"

namespace jaxflash::sm90 {

// Where the tensor cores find an operand. One instruction reduces over 16 columns, and
// Layout::step(n) is the offset in bytes of the nth such step.
template <class Layout>
struct Operand {
  static constexpr int kTransposed = Layout::kTransposed, kTerms = Layout::kTerms;
  u32 low_word;

  JF_INLINE explicit Operand(u32 address, u32 leading_bytes = Layout::kLeadingBytes)
      : low_word(address / 16 + (leading_bytes / 16 << 16)) {}

  // Volatile, or the compiler would keep every step's descriptor in registers across the loop.
  JF_INLINE u64 descriptor(int step, int term, int panel = 0) const {
    constexpr u32 kHighWord = Layout::kStrideBytes / 16 | u32(Layout::kSwizzled) << 30;
    u64 bits;
    asm volatile(
        "{.reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3};}"
        : "=l"(bits)
        : "r"(low_word),
          "r"((Layout::step(step) + term * Layout::kTermBytes + panel * Layout::kLeadingBytes) /
              16),
          "n"(kHighWord));
    return bits;
  }
};

// A TmaTile as an operand of products.
template <int kRows, int kCols, int kTermCount = 1>
struct PanelTile : TmaTile<kRows, kCols, kTermCount> {
  using Base = TmaTile<kRows, kCols, kTermCount>;
  using Base::kPanelBytes;

  struct Swizzled {
    static constexpr int kSwizzled = 1, kStrideBytes = 1024;
    static constexpr int kTerms = kTermCount, kTermBytes = Base::kTermBytes;
  };
  struct AlongColumns : Swizzled {
    static constexpr int kTransposed = 0, kLeadingBytes = 16;
    static JF_INLINE constexpr int step(int n) { return n / 4 * kPanelBytes + n % 4 * 32; }
  };
  struct AlongRows : Swizzled {
    static constexpr int kTransposed = 1, kLeadingBytes = kPanelBytes;
    static JF_INLINE constexpr int step(int n) { return n * 16 * kPanelRowBytes; }
  };

  JF_INLINE Operand<AlongColumns> summed_along_columns(int first_row = 0,
                                                       int first_panel = 0) const {
    return Operand<AlongColumns>(shared_address(this) + first_row * kPanelRowBytes +
                                 first_panel * kPanelBytes);
  }
  JF_INLINE Operand<AlongRows> summed_along_rows(int first_panel = 0) const {
    return Operand<AlongRows>(shared_address(this) + first_panel * kPanelBytes);
  }
};

template <class Config, int kRows>
using KeyTile = PanelTile<kRows, columns<typename Config::Element>(Config::kHeadDim),
                          Config::Element::kTerms>;  // or of queries
template <class Config, int kRows>
using ValueTile = PanelTile<kRows, Config::kValueDim, Config::Element::kTerms>;  // or of d_out

// Stores two or four 8 x 8 matrices. Lanes 8m to 8m + 7 give the addresses of matrix m's rows.
template <int kCount>
JF_INLINE void store_matrices(u32 address, const u32* matrices) {
  if constexpr (kCount == 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address),
                 "r"(matrices[0]), "r"(matrices[1])
                 : "memory");
  }
}

// 16-bit elements as registers write them: 8 x 8 matrices of 128 bytes, in row-major order. This
// needs no swizzle, and no padding for any width.
template <class Element, int kRows, int kCols>
struct alignas(128) MatrixTile {
  static constexpr int kMatrixBytes = 128, kBandBytes = kCols / 8 * kMatrixBytes;
  char bands[Element::kTerms][kRows / 8][kBandBytes];

  struct AlongRows {
    static constexpr int kTransposed = 1, kSwizzled = 0;
    static constexpr int kLeadingBytes = kBandBytes, kStrideBytes = kMatrixBytes;
    static constexpr int kTerms = Element::kTerms, kTermBytes = kRows / 8 * kBandBytes;
    static JF_INLINE constexpr int step(int n) { return 2 * n * kBandBytes; }
  };

  struct AlongColumns {
    static constexpr int kTransposed = 0, kSwizzled = 0;
    static constexpr int kLeadingBytes = kMatrixBytes, kStrideBytes = kBandBytes;
    static constexpr int kTerms = 1, kTermBytes = 0;
    static JF_INLINE constexpr int step(int n) { return 2 * n * kMatrixBytes; }
  };

  JF_INLINE Operand<AlongColumns> summed_along_columns(int first_row) const {
    return Operand<AlongColumns>(shared_address(this) + first_row / 8 * kBandBytes);
  }
  JF_INLINE Operand<AlongRows> summed_along_rows(int first_col = 0) const {
    return Operand<AlongRows>(shared_address(this) + first_col / 8 * kMatrixBytes);
  }

  template <int kWidth>
  JF_INLINE void store(const PackedFragment<Element, kWidth>& from, int first_row, int first_col) {
    const int lane = lane_index();
    JF_UNROLL for (int term = 0; term < Element::kTerms; ++term) {
      const u32 address = shared_address(bands[term]) +
                          (first_row / 8 + lane / 8 % 2) * kBandBytes +
                          (first_col / 8 + lane / 16) * kMatrixBytes + lane % 8 * 16;
      JF_UNROLL for (int n = 0; n < kWidth / 16; ++n) {
        store_matrices<4>(address + 2 * n * kMatrixBytes, from.term(term) + 4 * n);
      }
      if constexpr (kWidth % 16 != 0) {
        store_matrices<2>(address + kWidth / 16 * 2 * kMatrixBytes,
                          from.term(term) + kWidth / 16 * 4);
      }
    }
  }
};

// Keeps the compiler from moving register accesses across a product's start or end. If it did,
// ptxas would serialise every product.
template <int kCols>
JF_INLINE void pin(Fragment<kCols>& tile) {
  JF_UNROLL for (int i = 0; i < tile.kSize; ++i)
    asm volatile("" : "+f"(tile.x[i])::"memory");
}

template <class Element, int kCols>
JF_INLINE void pin(PackedFragment<Element, kCols>& tile) {
  JF_UNROLL for (int i = 0; i < tile.kSize; ++i)
    asm volatile("" : "+r"(tile.x[i])::"memory");
}

template <class Tile, int kCount>
JF_INLINE void pin(Tile (&tiles)[kCount]) {
  JF_UNROLL for (int i = 0; i < kCount; ++i)
    pin(tiles[i]);
}

template <class Packed>
typename Packed::Term term_of(const Packed&);

// kReuse overwrites too, but keeps ptxas from seeing it. Otherwise it would start the product
// early, in other registers, while the old result is still being read.
enum Accumulate { kOverwrite, kReuse, kAdd };

// These two enclose one group of asynchronous products. `read` are the registers that it reads.
template <class... Tiles>
JF_INLINE void begin_products(Tiles&... read) {
  (pin(read), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
JF_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// to (+)= left * right, summing over kDepth columns. What should run between its instructions goes
// into before(number, count).
// With kDivides, a result's first 128 columns get an instruction of their own, as each instruction
// must fit the registers that a thread has at launch.
template <int kDepth, Accumulate kMode, bool kDivides = false, int kCols, class Left, class Right,
          class Before = DoNothing>
JF_INLINE void issue_product(Fragment<kCols>& to, const Left& left, Right right,
                             Before before = {}) {
  constexpr bool kLeftInRegisters = requires { left.x; };
  static_assert(!kDivides || Right::kTransposed);
  constexpr int kSteps = ceil_div(kDepth, 16), kCount = TermPair::count(Right::kTerms) * kSteps;
  JF_UNROLL for (int i = 0; i < kCount; ++i) {
    before(i, kCount);
    const TermPair terms = TermPair::of(i / kSteps, Right::kTerms);
    const int n = i % kSteps;
    const bool add = kMode == kAdd || i > 0 || (kMode == kReuse && gridDim.y == 0);
    if constexpr (kLeftInRegisters) {
      const u32* const own = left.term(terms.left) + 4 * n;
      using Term = decltype(term_of(left));
      Wgmma<kDivides ? 128 : kCols, Term>::template run<Right::kTransposed>(
          to.x, own, right.descriptor(n, terms.right), add);
      if constexpr (kDivides) {
        Wgmma<kCols - 128, Term>::template run<1>(to.x + 64, own,
                                                  right.descriptor(n, terms.right, 2), add);
      }
    } else {
      const u64 own = left.descriptor(n, terms.left);
      Wgmma<kDivides ? 128 : kCols>::template run<Left::kTransposed, Right::kTransposed>(
          to.x, own, right.descriptor(n, terms.right), add);
      if constexpr (kDivides) {
        Wgmma<kCols - 128>::template run<Left::kTransposed, 1>(
            to.x + 64, own, right.descriptor(n, terms.right, 2), add);
      }
    }
  }
}

// The same, as a group of its own.
template <int kDepth, Accumulate kMode, bool kDivides = false, int kCols, class Left, class Right>
JF_INLINE void start_product(Fragment<kCols>& to, Left&& left, Right right) {
  if constexpr (kMode != kOverwrite) pin(to);
  if constexpr (requires { left.x; }) pin(left);
  begin_products();
  issue_product<kDepth, kMode, kDivides>(to, left, right);
  commit_products();
}

// For a group whose registers an earlier one's begin_products() has covered. A second fence would
// leave the tensor cores idle for a moment.
template <int kDepth, Accumulate kMode, int kCols, class Left, class Right>
JF_INLINE void follow_with_product(Fragment<kCols>& to, const Left& left, Right right) {
  issue_product<kDepth, kMode>(to, left, right);
  commit_products();
}

// Waits for all but the newest kInFlight products. `freed` are the registers that this releases.
template <int kInFlight, class... Tiles>
JF_INLINE void await_products(Tiles&... freed) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
  (pin(freed), ...);
}

// The same from within a group, for all groups before it.
template <class... Tiles>
JF_INLINE void await_earlier_products(Tiles&... freed) {
  commit_products();
  await_products<1>(freed...);
}

}  // namespace jaxflash::sm90
