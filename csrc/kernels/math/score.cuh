// From a warp's query-key products to scores:
//
//   score = cap * tanh(scale * product / cap) + bias - slope * |position - key|
//
// and then the user's function and the mask. Every kernel comes here, so that both passes get the
// same bits. What is off compiles away.
#pragma once

#include "core/config.cuh"
#include "core/lengths.cuh"
#include "math/score_function.cuh"
#include "semantics/bias.h"

namespace jaxflash {

// The loading warps look these two up, and pass them on through shared memory.
struct ExampleValues {
  int example;
  // Some kernels' shared memory has no room for both.
  union {
    int global_number;  // with Config::kReadsBatch
    int pattern_entry;  // see PatternOperands
  };
  float scale;
  Sequence sequence;

  // The scale differs by head only in a forward over FP8.
  template <class Config>
  JF_INLINE void load(const Problem& problem, int number, int head = 0) {
    scale = problem.scale.scalar<float>(number, head);
    sequence = sequence_of<Config>(problem, number);
    example = number;
    if (Config::kHasPattern && !Config::kReadsBatch)
      pattern_entry = problem.patterns[0].entry(number);
    if (Config::kReadsBatch) global_number = GlobalNumbers::of_example<Config>(problem, number);
  }
};

struct HeadValues {
  int head, global_number;
  float slope;
  u32 seed;

  template <class Config>
  JF_INLINE void load(const Problem& problem, int example, int number) {
    head = number;
    if (Config::kReadsHead)
      global_number = GlobalNumbers::of_head<Config>(problem, example, number);
    if (Config::kHasSlopes) slope = problem.slopes.scalar<float>(example, number);
    if (Config::kHasDropout) seed = problem.seeds.scalar<u32>(example, number);
  }
};

// A side's number for the heads of a thread's rows. `of_first_head` has been looked up already.
template <int kHeads>
JF_INLINE PerRow of_own_heads(const Side& side, const ExampleValues& example,
                              const HeadValues& first, int first_row, float of_first_head) {
  PerRow values = of_first_head;
  if (kHeads == 1 || side.heads == 1) return values;
  const float* const of_heads = side.matrix<float>(example.example, first.head).data;
  JF_UNROLL for (int r = 0; r < 2; ++r)
    values[r] =
        load_global(of_heads + Packing<kHeads>::head(first_row + Fragment<8>::row_of_half(r)));
  return values;
}

// One word that tells the consumers which tile comes next, and what it needs.
struct TileNote {
  static constexpr u32 kIsLast = 1, kBandCuts = 2, kPatternCuts = 4;
  u32 bits;

  static JF_INLINE TileNote of(int tile, bool is_last, bool band_is_full, bool pattern_is_full) {
    return {u32(tile) << 3 | is_last * kIsLast | !band_is_full * kBandCuts |
            !pattern_is_full * kPatternCuts};
  }
  JF_INLINE int tile() const { return bits >> 3; }
  JF_INLINE bool is_last() const { return bits & kIsLast; }
  JF_INLINE bool is_partial() const { return bits & (kBandCuts | kPatternCuts); }
  JF_INLINE bool band_cuts() const { return bits & kBandCuts; }
  JF_INLINE bool pattern_cuts() const { return bits & kPatternCuts; }
};

// With kTransposed, the tile's rows are keys and its columns are queries.
template <class Config, bool kTransposed, int kCols>
class Scorer {
  // With kHasFunction also Function, ArraySum and kKept, and for gradients kHasConstantSlope.
  static_assert(needs<typename Config::Element, typename Config::Bias, typename Config::Pattern>(
      Config::kHasCap, Config::kExactCap, Config::kHasSlopes, Config::kHasDropout,
      Config::kDropsInBlock, Config::kHasPattern, Config::kHasFunction, Config::kPackedHeads,
      Config::kReadsBatch, Config::kReadsHead, Config::kSharedArrays));

  using Tile = Fragment<kCols>;
  static constexpr bool kHasCap = Config::kHasCap, kHasSlopes = Config::kHasSlopes;
  static constexpr bool kHasFunction = Config::kHasFunction;
  static constexpr bool kAdds = Config::Bias::kIsPresent || kHasSlopes;
  static constexpr int kHeads = Config::kPackedHeads;
  static_assert(kHeads == 1 || !(kTransposed || Config::Bias::kIsPresent || Config::kHasDropout));

 public:
  // Then a whole tile with a foldable scale can do without a Scorer.
  static constexpr bool kHasNoOptions = !(kAdds || kHasCap || kHasFunction || Config::kHasDropout);

  // Best built before the products start, as they make shared memory slow.
  // `is_plain` is a constant, which promises a whole tile and a foldable scale, and so no branch.
  JF_INLINE Scorer(const Problem& problem, PerRow scale, TileNote note, bool is_plain = false)
      : problem_(problem),
        scale_(scale),
        note_(is_plain ? TileNote{} : note),
        is_plain_(is_plain) {}

  // Such a scale is positive, and neither vanishes nor overflows when the base changes to 2.
  static JF_INLINE bool is_foldable(PerRow scale) {
    const auto is_fit = [](float x) { return x > 1e-30f && x < 1e30f; };
    return is_fit(scale[0]) && (kHeads == 1 || is_fit(scale[1]));
  }

  // Does what needs no scores. It belongs between starting the products and waiting for them.
  // `of_pattern` is for a kernel that has the pattern's bits already.
  JF_INLINE void prepare(const ExampleValues& example, const HeadValues& head, TilePlace first,
                         const FragmentBits* of_pattern = nullptr) {
    const int position = first.query + example.sequence.query_offset;
    if constexpr (kHasSlopes) {
      slope_ = of_own_heads<kHeads>(problem_.slopes, example, head, first.query, head.slope);
      JF_UNROLL for (int r = 0; r < 2; ++r) {
        const int row = Tile::row_of_half(r), col = Tile::col(0);
        const int query = Packing<kHeads>::query(first.query + (kTransposed ? col : row));
        diagonal_[r] =
            query + example.sequence.query_offset - first.key - (kTransposed ? row : col);
      }
    }
    if constexpr (Config::kDropsInBlock) {
      const int* const block = problem_.seeds.matrix<int>(example.example, 0).data;
      kept_ = dropout_bits_anywhere<kTransposed, kCols>(
          {head.seed, problem_.numbers.dropout_threshold},
          {load_global(block + kFirstPosition) + first.query,
           load_global(block + kFirstKey) + first.key});
    } else if constexpr (Config::kHasDropout) {
      kept_ = dropout_bits<kTransposed, kCols>({head.seed, problem_.numbers.dropout_threshold},
                                               {position, first.key});
    }
    const GlobalNumbers numbers = {example.global_number, head.global_number};
    if constexpr (kHasFunction)
      function_.prepare(problem_, example.example, numbers, first, example.sequence.query_offset);
    visible_ = {};
    if (!note_.is_partial()) return;
    visible_ = {~0u, ~0u};
    if (!Config::kHasPattern || note_.band_cuts())
      visible_ = band_bits<kTransposed, kHeads>(example.sequence.band, first);
    if (of_pattern) {
      if (note_.pattern_cuts()) visible_ &= *of_pattern;
    } else if (Config::kHasPattern && note_.pattern_cuts()) {
      const PatternOperands operands = {
          problem_.patterns, Config::kReadsBatch ? problem_.patterns[0].entry(example.example)
                                                 : example.pattern_entry};
      const auto pattern =
          pattern_of<Config>(problem_, operands, example.example, head.head, numbers);
      visible_ &= pattern_bits<kTransposed, kHeads, kCols>(pattern, first);
    }
  }

  // What remains to multiply the result of to_scores() by.
  JF_INLINE PerRow factor() const {
    if constexpr (kHasFunction) return Config::Function::kOuter;
    if (kAdds || kHasCap) return kAdds ? 1.f : problem_.numbers.soft_cap;
    return is_foldable() ? scale_ : 1.f;
  }

  // Whether to_scores() would change nothing. Asking first takes one branch in place of two.
  JF_INLINE bool has_scores_already() const {
    return kHasNoOptions && is_foldable() & !note_.is_partial();
  }

  // `bias[i]` is element i's bias.
  template <class Bias>
  JF_INLINE void to_scores(Tile& tile, const Bias& bias) {
    if constexpr (kHasCap) squash(tile);
    if constexpr (kAdds) {
      JF_UNROLL for (int i = 0; i < tile.kSize; ++i) {
        const int r = tile.half(i);
        const float addend = kHasSlopes ? fmaf(-slope_[r], distance(i), bias[i]) : bias[i];
        tile[i] = fmaf(tile[i], kHasCap ? problem_.numbers.soft_cap : scale_[r], addend);
      }
    } else if (!kHasCap && !kHasFunction && !is_foldable()) {
      tile.scale(scale_);
    }
    if constexpr (kHasFunction)
      function_.apply(tile, kAdds ? 1.f : kHasCap ? problem_.numbers.soft_cap : scale_);
    hide(tile, -infinity());
  }

  JF_INLINE void hide(Tile& tile, float replacement) const {
    if (note_.is_partial()) visible_.replace_others(tile, replacement);
  }

  // Leaves out the gain, which kernels apply to what they sum.
  JF_INLINE void drop(Tile& tile) const {
    if constexpr (Config::kHasDropout) kept_.replace_others(tile, 0.f);
  }

  JF_INLINE FragmentBits kept() const { return kept_; }

 protected:
  static constexpr bool kIsFloat32 = Config::Element::kTerms > 1;

  JF_INLINE float distance(int i) const {
    return fabsf(diagonal_[Tile::half(i)] + float((kTransposed ? 1 : -1) * (i / 4 * 8 + i % 2)));
  }

  // Through whatever comes before the bias, but for the scale.
  JF_INLINE void pull_back_to_products(Tile& d_scores) const {
    if constexpr (kHasCap) {
      JF_UNROLL for (int i = 0; i < Tile::kSize; ++i)
        d_scores[i] *= kIsFloat32 ? tanh_slopes_[i] : packed_tanh_slopes_[i];
    }
  }

  JF_INLINE bool is_foldable() const { return is_plain_ || is_foldable(scale_); }

  JF_INLINE void squash(Tile& tile) {
    PerRow inner;
    JF_UNROLL for (int r = 0; r < 2; ++r)
      inner[r] = kIsFloat32 ? scale_[r] / problem_.numbers.soft_cap
                            : __fdividef(scale_[r], problem_.numbers.soft_cap);
    tile.scale(inner);
    JF_UNROLL for (int i = 0; i < tile.kSize; ++i) {
      tile[i] = Config::kExactCap ? tanhf(tile[i]) : op::rough_tanh(tile[i]);
      tanhs_[i] = tile[i], tanh_slopes_[i] = fmaf(-tile[i], tile[i], 1.f);
    }
    packed_tanh_slopes_.pack(tanh_slopes_);
  }

  const Problem& problem_;
  PerRow scale_, slope_;
  TileNote note_;
  bool is_plain_;
  PerRow diagonal_;  // position - key in the thread's first column
  FragmentBits visible_, kept_;
  Choose<kHasFunction, TileFunction<Config, kTransposed, kCols>, NoFunction> function_;
  // The backward has no registers to spare, so only float32 calls and tangents keep all the bits.
  Tile tanhs_, tanh_slopes_;
  PackedFragment<Float16, kCols> packed_tanh_slopes_;
};

}  // namespace jaxflash
