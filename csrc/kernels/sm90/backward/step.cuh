// What all shapes of the Hopper backward kernel do alike with one tile of keys and one of queries.
#pragma once

#include "math/gradient_step.cuh"
#include "sm90/backward/pipeline.cuh"

namespace jaxflash::sm90 {

// The offsets stay in registers. Delta needs none, as the product for d_probs starts from it.
template <int kQueries>
struct HeldTerms : TermsOfColumns<kQueries> {
  using Stored = TermsOfColumns<kQueries>;
  static constexpr int kSize = kQueries / 4;
  float offsets[kSize];

  JF_INLINE void start_from_delta(Fragment<kQueries>& d_probs) const {
    JF_UNROLL for (int i = 0; i < d_probs.kSize; ++i)
      d_probs[i] = Stored::minus_delta(i);
  }
  JF_INLINE void hold_offsets() {
    JF_UNROLL for (int n = 0; n < kSize; ++n)
      offsets[n] = Stored::offset(n / 2 * 4 + n % 2);
  }
  JF_INLINE float offset(int i) const { return offsets[i / 4 * 2 + i % 2]; }
  JF_INLINE float minus_delta(int) const { return -0.f; }
};

// A warp has 16 x kCols scores, which start at `within` in the tile.
template <class Config, class Shared, bool kTransposed, int kCols>
struct BackwardStep {
  const BackwardParams& params;
  Shared& shared;
  const BackwardWork<Config>& work;
  const u32 count;  // steps before this one; the caller has waited for its queries
  const int warp;
  const TilePlace within;

  const StepNote& note = shared.notes[shared.q_ring.stage(count)];
  const int head = note.head.head;
  const TileNote tile = {uniform(note.tile.bits)};
  GradientStep<Config, kTransposed, kCols> gradient = {params.problem, work.example.scale, tile};
  float d_slope = 0.f;

  JF_INLINE void prepare() {
    gradient.prepare(work.example, note.head,
                     {tile.tile() * Config::kTileQ + within.query, work.first_key() + within.key});
  }

  template <class Terms>
  JF_INLINE void find_probabilities(Fragment<kCols>& products, const Terms& terms) {
    gradient.to_probabilities(
        products, shared.bias.template read<kTransposed, kCols>(shared.bias_ring, count, within),
        terms, [&] { shared.bias.release(shared.bias_ring, count); });
  }

  template <class Terms>
  JF_INLINE void find_gradients(Fragment<kCols>& d_probs, const Fragment<kCols>& probs,
                                const Terms& terms) {
    gradient.to_product_gradients(
        d_probs, probs, terms, [&](float sum) { d_slope = sum; }, params.array_sums,
        params.problem.head_index(work.batch, head));
  }
};

}  // namespace jaxflash::sm90
