// The arithmetic between the products of the kernels for tangents, for one warp's tile. A prime
// marks a tangent, and `excess` is scores' - lse':
//
//   probs' = probs * excess
//   d_scores' = d_scores * excess + probs * (d_probs' - delta')
//
// What Config says does not move is never computed, and its tile is never read.
#pragma once

#include "math/gradient_step.cuh"

namespace jaxflash {

// The terms of a fragment whose rows are queries, in registers.
struct MovingRows : TermsOfRows {
  float lse_tangents[2], minus_delta_tangents[2];

  MovingRows() = default;
  template <int kQueries>
  JF_INLINE MovingRows(const MovingTerms<kQueries>& terms, int first) : TermsOfRows(terms, first) {
    has_large_scores = terms.warp_is_large[first / 16];
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = first + Fragment<8>::row_of_half(r);
      if (!has_large_scores) offsets[r] = terms.small_offset[row];
      lse_tangents[r] = terms.lse_tangent[row];
      minus_delta_tangents[r] = terms.minus_delta_tangent[row];
    }
  }

  JF_INLINE float lse_tangent(int i) const { return lse_tangents[Fragment<8>::half(i)]; }
  JF_INLINE float minus_delta_tangent(int i) const {
    return minus_delta_tangents[Fragment<8>::half(i)];
  }
};

// Those of a fragment whose columns are queries, which stay in shared memory.
template <int kQueries>
struct MovingColumns : TermsOfColumns<kQueries> {
  const MovingTerms<kQueries>& all;
  const float* offsets;  // from the thread's first column on

  JF_INLINE MovingColumns(const MovingTerms<kQueries>& terms)
      : TermsOfColumns<kQueries>{terms, 0, terms.is_large()},
        all(terms),
        offsets(terms.small_offset + Fragment<8>::col(0)) {
    if (this->has_large_scores) offsets = terms.offset + Fragment<8>::col(0);
    asm volatile("" : "+l"(offsets));  // or each load would make the choice again
    __builtin_assume(__isShared(offsets));
  }

  JF_INLINE float offset(int i) const { return offsets[i / 4 * 8 + i % 2]; }
  JF_INLINE float lse_tangent(int i) const { return all.lse_tangent[Fragment<8>::col(i)]; }
  JF_INLINE float minus_delta_tangent(int i) const {
    return all.minus_delta_tangent[Fragment<8>::col(i)];
  }
};

// Stands in for the terms where no forward has found them.
template <class Element>
struct RunningSoftmax : OnlineSoftmax<Element> {
  bool has_risen;  // in the last tile, so that what was summed before must shrink
};

// Each tile starts as a product, and ends as what its name says.
template <int kCols>
struct MovingScores {
  Fragment<kCols> probs, excess;  // from q k^T and its tangent
};
template <int kCols>
struct MovingGradients : MovingScores<kCols> {
  Fragment<kCols> d_scores, d_tangents;  // from d_out v^T and its tangent
};

template <class Config, bool kTransposed, int kCols>
class TangentStep : public GradientStep<Config, kTransposed, kCols> {
  // kMovesScores holds if the log-sum-exp moves, as it does with a sink alone.
  static_assert(needs(Config::kMovesQuery, Config::kMovesKey, Config::kMovesValue,
                      Config::kMovesOutGradient, Config::kMovesBias, Config::kMovesScores));
  static_assert(!Config::kHasFunction);
  using Base = GradientStep<Config, kTransposed, kCols>;
  using Tile = Fragment<kCols>;

 public:
  using Base::Base;
  static constexpr bool kMovesProducts = Config::kMovesQuery || Config::kMovesKey;
  static constexpr bool kMovesDProbs = Config::kMovesValue || Config::kMovesOutGradient;

  using Base::to_probabilities;
  template <class Bias, class Element>
  JF_INLINE void to_probabilities(Tile& products, const Bias& bias,
                                  RunningSoftmax<Element>& softmax) {
    this->to_scores(products, bias);
    softmax.has_risen = false;
    softmax.template update<true>(products, this->factor(), [&] { softmax.has_risen = true; });
  }

  // After to_probabilities(). `centre(i)` stands in for lse'.
  template <class Bias, class Centre>
  JF_INLINE void to_excess(Tile& tangents, const Bias& bias_tangents, Centre centre) {
    const float scale = this->scale_[0];
    const float curvature = -2.f * scale / this->problem_.numbers.soft_cap;
    JF_UNROLL for (int i = 0; i < Tile::kSize; ++i) {
      const float rest = Config::kMovesBias ? bias_tangents[i] - centre(i) : -centre(i);
      if constexpr (kMovesProducts && Config::kHasCap) {
        tangents[i] *= this->tanh_slopes_[i];
        slope_tangents_[i] = curvature * this->tanhs_[i] * tangents[i];
      }
      tangents[i] = kMovesProducts ? fmaf(tangents[i], scale, rest) : rest;
    }
    this->hide(tangents, 0.f);  // it may be NaN there
  }

  // Leaves out the gain, as drop() does.
  JF_INLINE void drop_d_probs(MovingGradients<kCols>& tiles) const {
    if (Config::kMovesScores) this->drop(tiles.d_scores);
    if (kMovesDProbs) this->drop(tiles.d_tangents);
  }

  // Gives the gradients of the products and their tangents, but for the scale. While at_bias()
  // runs, d_tangents is the tangent of the bias's gradient.
  template <class Terms, class AtBias = DoNothing>
  JF_INLINE void to_gradient_tangents(MovingGradients<kCols>& tiles, const Terms& terms,
                                      AtBias at_bias = {}) const {
    auto &d_scores = tiles.d_scores, &d_tangents = tiles.d_tangents;
    drop_d_probs(tiles);
    JF_UNROLL for (int i = 0; i < Tile::kSize; ++i) {
      const float rest = terms.minus_delta_tangent(i);
      d_tangents[i] = tiles.probs[i] * (kMovesDProbs ? d_tangents[i] * this->gain() + rest : rest);
      if constexpr (Config::kMovesScores) {
        d_scores[i] = tiles.probs[i] * (d_scores[i] * this->gain() + terms.minus_delta(i));
        d_tangents[i] = fmaf(d_scores[i], tiles.excess[i], d_tangents[i]);
      }
    }
    at_bias();
    JF_UNROLL for (int i = 0; Config::kHasCap && i < Tile::kSize; ++i) {
      d_tangents[i] *= this->tanh_slopes_[i];
      if constexpr (kMovesProducts) {
        // A hidden product may be NaN.
        if (tiles.probs[i] != 0.f) d_tangents[i] += d_scores[i] * slope_tangents_[i];
        d_scores[i] *= this->tanh_slopes_[i];
      }
    }
  }

 private:
  Tile slope_tangents_;  // of the soft cap's tanh
};

// The mean of a row's scores' under the weights so far, which ends as lse'. A sink is the first
// key.
//
// Weights are rounded to 16 bits before they meet the values, so they must be centred by then. No
// fixed centre will do: the first tile's keys may be unlike those that have the weight.
struct RunningMean {
  PerRow mean, weight;
  PerRow residue = 0.f;  // what rounding the mean has left uncentred

  // Once the weights so far have shrunk by `factor`. The mean of negligible keys may be huge, and
  // would then swallow the next ones' digits.
  JF_INLINE float mean_after(int r, float factor) const {
    return weight[r] * factor < 1.f / 1024 ? 0.f : mean[r];
  }
  // Gives how far that moves the mean.
  JF_INLINE PerRow shrink(PerRow factors) {
    PerRow step;
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      step[r] = mean_after(r, factors[r]) - mean[r], mean[r] += step[r], weight[r] *= factors[r];
      residue[r] = fmaf(-step[r], weight[r], residue[r] * factors[r]);
    }
    return step;
  }

  // Turns an excess over the old mean into probs * (excess over the new one). Gives their distance.
  template <int kCols>
  JF_INLINE PerRow centre(const Fragment<kCols>& probs, Fragment<kCols>& excess) {
    PerRow own_weight = -0.f, own_excess = -0.f, step;
    JF_UNROLL for (int i = 0; i < probs.kSize; ++i) {
      excess[i] *= probs[i];
      own_weight[probs.half(i)] += probs[i], own_excess[probs.half(i)] += excess[i];
    }
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      weight[r] += sum_over_row(own_weight[r]), residue[r] += sum_over_row(own_excess[r]);
      const float next = mean[r] + residue[r] * fast_reciprocal(weight[r] + 1e-30f);
      step[r] = next - mean[r], mean[r] = next;
      residue[r] = fmaf(-step[r], weight[r], residue[r]);
    }
    JF_UNROLL for (int i = 0; i < probs.kSize; ++i)
      excess[i] = fmaf(-step[probs.half(i)], probs[i], excess[i]);
    return step;
  }
};

}  // namespace jaxflash
