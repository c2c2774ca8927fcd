// The arithmetic between the products of a backward kernel, for one warp's tile:
//
//   probs = exp(scores - lse)      d_scores = probs * (d_probs - delta)
//
// It has two phases, so that the product which gives d_probs can still run during the first. A step
// holds what the second needs of the first. Call Scorer::prepare() before either.
#pragma once

#include "math/row_terms.cuh"
#include "math/score.cuh"
#include "math/softmax.cuh"

namespace jaxflash {

// `terms` are TermsOfColumns with kTransposed, and TermsOfRows without.
template <class Config, bool kTransposed, int kCols>
class GradientStep : public Scorer<Config, kTransposed, kCols> {
  using Base = Scorer<Config, kTransposed, kCols>;
  using Tile = Fragment<kCols>;
  static_assert(Config::kPackedHeads == 1, "both rows of a thread must have one factor");

 public:
  using Base::Base;
  using Base::pull_back_to_products;

  // The first phase. It calls free_bias() once it has read the bias, and applies no dropout.
  template <class Bias, class Terms, class FreeBias = DoNothing>
  JF_INLINE void to_probabilities(Tile& products, const Bias& bias, const Terms& terms,
                                  FreeBias free_bias = {}) {
    this->to_scores(products, bias);
    free_bias();
    exponentiate(products, terms);
  }

  // Between the phases, for a tile of whole rows whose terms lack delta.
  JF_INLINE void subtract_delta(TermsOfRows& terms, const Tile& probs, Tile& d_probs,
                                float sink) const {
    this->drop(d_probs);
    DeltaSums sums;
    sums.add(probs, d_probs);
    sums.subtract_from(terms, sink, gain());
  }

  // The second phase. It leaves out the scale, which kernels apply to what they sum. With
  // Config::kFindsSlopes, it calls add_slope() with the warp's part of the ALiBi slope's gradient.
  // The next arguments are for the arrays of a score function. While at_bias() runs, d_probs holds
  // the bias's gradient.
  template <class Terms, class AddSlope, class AtBias = DoNothing>
  JF_INLINE void to_product_gradients(Tile& d_probs, const Tile& probs, const Terms& terms,
                                      AddSlope add_slope, void* const* array_sums = nullptr,
                                      i64 matrix = 0, AtBias at_bias = {}) {
    to_score_gradients(d_probs, probs, terms, array_sums, matrix);
    at_bias();
    if constexpr (Config::kFindsSlopes) add_slope(slope_gradient(d_probs));
    this->pull_back_to_products(d_probs);
  }

  // The second phase, only as far back as the bias.
  template <class Terms>
  JF_INLINE void to_bias_gradients(Tile& d_probs, const Tile& probs, const Terms& terms) {
    to_score_gradients(d_probs, probs, terms);
    this->hide(d_probs, 0.f);  // rows past a length may hold NaN, or have other rows' terms
  }

  // The second phase as far back as the scores before the function. Without one, `probs` may have
  // been through pull_back_to_products(), which then need not follow.
  template <class Terms>
  JF_INLINE void to_score_gradients(Tile& d_probs, const Tile& probs, const Terms& terms,
                                    void* const* array_sums = nullptr, i64 matrix = 0) {
    this->drop(d_probs);
    JF_UNROLL for (int i = 0; i < Tile::kSize; ++i)
      d_probs[i] = probs[i] * (d_probs[i] * gain() + terms.minus_delta(i));
    if constexpr (Config::kHasFunction) {
      this->function_.add_array_gradients(d_probs, array_sums, matrix);
      this->function_.pull_back(d_probs);
    }
  }

 protected:
  JF_INLINE float gain() const {
    return Config::kHasDropout ? this->problem_.numbers.dropout_gain : 1.f;
  }

  JF_INLINE float slope_gradient(const Tile& d_scores) const {
    float total = 0.f;
    JF_UNROLL for (int i = 0; i < Tile::kSize; ++i)
      total -= d_scores[i] * this->distance(i);
    return sum_over_warp(total);
  }

  template <class Terms>
  JF_INLINE void exponentiate(Tile& scores, const Terms& terms) const {
    const float factor = this->factor()[0];
    float slope = factor * kLog2E;
    if (terms.has_large_scores) {
      JF_UNROLL for (int i = 0; i < Tile::kSize; ++i)
        scores[i] = fminf(exact_difference(scores[i], factor, terms.max(i)), 0.f);
      slope = kLog2E;
    }
    JF_UNROLL for (int i = 0; i < Tile::kSize; ++i)
      scores[i] = fast_exp2(fmaf(scores[i], slope, -terms.offset(i)));
  }
};

}  // namespace jaxflash
