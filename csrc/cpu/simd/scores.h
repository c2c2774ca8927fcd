// The one place where scores are computed, modified and masked. The forward and the backward both
// come here with the same tiles, and so get the same bits.
//
// A score tile is indexed [key][row]. With a row in each lane, a softmax never reduces across
// lanes.
#pragma once

#include "cpu/simd/problem.h"
#include "cpu/simd/product.h"

namespace jaxflash::cpu {
namespace {

template <class Real>
class Scorer {
 public:
  using Mask = Both<InBounds, Causal>;

  static constexpr Real kHidden = -std::numeric_limits<Real>::infinity();

  Scorer(const Inputs& inputs, int64_t batch)
      : mask_(sequence(inputs, batch)),
        scale_(inputs.scale.at<Real>(batch)),
        channels_(inputs.key.channels) {}

  const Mask& mask() const { return mask_; }
  Real scale() const { return scale_; }

  // `queries` is indexed [channel][row], and `key_rows` [key][channel].
  [[gnu::noinline]] void compute(const RowTile& rows, View<Real> queries, Span keys,
                                 View<Real> key_rows, View<Real> scores) const {
    multiply(as_is(key_rows), queries, {keys.size(), channels_, rows.size}, scores, scale_);
    if (!mask_.is_full(rows.queries(), keys)) hide(rows, keys, scores);
  }

 private:
  static Sequence sequence(const Inputs& inputs, int64_t batch) {
    const Shape& shape = inputs.shape;
    return {shape.query_length, shape.key_length,
            inputs.is_causal ? inputs.query_offset.at<int32_t>(batch) : shape.key_length};
  }

  void hide(const RowTile& rows, Span keys, View<Real> scores) const {
    const Mask mask = mask_;  // a local copy lets the loop vectorise
    for (int key = keys.begin; key < keys.end; ++key) {
      Real* of_key = scores[key - keys.begin];
      for (int row = 0; row < rows.size; ++row) {
        const Real score = of_key[row];
        of_key[row] = mask.visible(rows.positions[row], key) ? score : kHidden;
      }
    }
  }

  Mask mask_;
  Real scale_;
  int channels_;
};

}  // namespace
}  // namespace jaxflash::cpu
