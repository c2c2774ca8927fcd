// Each query's MovingTerms, for the backward's tangent. With the names of tangent_step.cuh,
//
//   delta = sum(probs * d_probs)      delta' = sum(probs * (excess * d_probs + d_probs'))
//
// The outputs and their tangents give these cheaply, but the second only to 16 bits. The rows of
// d_scores' would then not sum to zero, and whatever the keys share would end up in dq'.
#pragma once

#include "math/row_dot.cuh"
#include "sm90/tangents/query_side.cuh"
#include "work/backward_scratch.cuh"

namespace jaxflash::sm90 {

// For the two kernels that keep a tile of queries.
struct GradientTangentParams {
  PairedMap q, k, v, d_out, bias;
  const RowStats* stats;
  Side sink_tangents;  // whose data may be null, as may the next three
  const RowStats* stats_tangent;
  const float *d_lse, *d_lse_tangent;
  Tensor out, remainder, out_tangent, d_out_rows, d_out_tangent_rows;  // with kEstimatesDeltas
  Tensor dq;
  BackwardScratch scratch;
  Side bias_sums;  // (entries, heads or 1, queries, keys), zeroed
  u32* work_counter;
  Side by_queries;
  int query_shift, last_waves;
  Problem problem;
};

template <class Config>
using GradientSide = QuerySide<Config, GradientTangentShared<Config>, GradientTangentParams>;

// All but the deltas.
template <class Config>
JF_INLINE MovingRows softmax_terms(const GradientSide<Config>& side,
                                   const QueryWork<Config>& work) {
  MovingRows terms;
  const RowStats stats[] = {side.softmax_of(work, 0), side.softmax_of(work, 1)};
  static_cast<TermsOfRows&>(terms) = TermsOfRows::of<typename Config::Element>(stats, 0.f);
  JF_UNROLL for (int r = 0; r < 2; ++r)
    terms.lse_tangents[r] = side.of_row(work, side.params.stats_tangent, r, RowStats{}).log_sum;
  return terms;
}

// With the deltas as the outputs give them.
template <class Config>
JF_INLINE MovingRows estimated_terms(const GradientSide<Config>& side,
                                     const QueryWork<Config>& work) {
  const GradientTangentParams& params = side.params;
  using Element = typename Config::Element;
  RowPart<Config::kValueDim, 4, Element> out[2], out_tangent[2], d_out[2], d_out_tangent[2];
  RowPart<Config::kValueDim, 4, Remainder> remainder[2];
  PerRow d_lse, d_lse_tangent;
  JF_UNROLL for (int r = 0; r < 2; ++r) {
    const int row = side.first_query(work) + Fragment<8>::row_of_half(r);
    const auto load = [&](auto& to, const Tensor& x) {
      to[r].load(work.template rows<const Element>(x), row);
    };
    load(out, params.out), load(out_tangent, params.out_tangent), load(d_out, params.d_out_rows);
    if (Config::kMovesOutGradient) load(d_out_tangent, params.d_out_tangent_rows);
    remainder[r].load(work.template rows<const Remainder>(params.remainder), row);
    d_lse[r] = side.of_row(work, params.d_lse, r, 0.f);
    d_lse_tangent[r] = side.of_row(work, params.d_lse_tangent, r, 0.f);
  }
  // A row that sees no key may have any cotangents, and a float16 tangent may have overflowed.
  const auto if_finite = [](float x) { return fabsf(x) < infinity() ? x : 0.f; };
  MovingRows terms = softmax_terms(side, work);
  JF_UNROLL for (int r = 0; r < 2; ++r) {
    float delta = 0.f, tangent = 0.f;
    JF_UNROLL for (int i = 0; i < out[r].kSize; ++i) {
      const u32 fine = refined(__float_as_uint(out[r][i]), remainder[r].half(i));
      delta = fmaf(__uint_as_float(fine), d_out[r][i], delta);
      tangent = fmaf(out_tangent[r][i], d_out[r][i], tangent);
      if (Config::kMovesOutGradient) tangent = fmaf(out[r][i], d_out_tangent[r][i], tangent);
    }
    terms.minus_deltas[r] = if_finite(d_lse[r] - sum_over_row(delta));
    terms.minus_delta_tangents[r] = if_finite(d_lse_tangent[r] - sum_over_row(tangent));
  }
  return terms;
}

template <class Config>
JF_INLINE float sink_excess(const GradientSide<Config>& side, const QueryWork<Config>& work,
                            const MovingRows& terms, int r) {
  return side.sink_weight(work, r) * (side.sink_tangent(work) - terms.lse_tangents[r]);
}

// Of a thread's columns, under the weights. The first should come to 1, and the second to 0.
struct MovingDeltaSums {
  PerRow weight = 0.f, excess = 0.f, delta = 0.f, tangent = 0.f;

  // For tiles that still hold d_probs and d_probs'. Leaves out the gain. A tile is summed apart,
  // since a long row's sum would drop single terms.
  template <class Config, int kCols>
  JF_INLINE void add_products(const MovingGradients<kCols>& tiles) {
    constexpr bool kMovesDProbs = Config::kMovesValue || Config::kMovesOutGradient;
    MovingDeltaSums own = {-0.f, -0.f, -0.f, -0.f};
    JF_UNROLL for (int i = 0; i < tiles.probs.kSize; ++i) {
      const int r = tiles.probs.half(i);
      const float prob = tiles.probs[i];
      float moved = kMovesDProbs ? tiles.d_tangents[i] : -0.f;
      if constexpr (Config::kMovesScores) {
        own.excess[r] += prob * tiles.excess[i], own.delta[r] += prob * tiles.d_scores[i];
        moved += tiles.excess[i] * tiles.d_scores[i];
      }
      own.weight[r] += prob, own.tangent[r] += prob * moved;
    }
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      weight[r] += own.weight[r], excess[r] += own.excess[r];
      delta[r] += own.delta[r], tangent[r] += own.tangent[r];
    }
  }

  // For tiles that hold d_scores and d_scores', whose sums stay small. Call remove() at the end.
  template <int kCols>
  JF_INLINE void add_gradients(const MovingGradients<kCols>& tiles) {
    JF_UNROLL for (int i = 0; i < tiles.probs.kSize; ++i) {
      const int r = tiles.probs.half(i);
      weight[r] += tiles.probs[i], delta[r] += tiles.d_scores[i], tangent[r] += tiles.d_tangents[i];
    }
  }
  template <class Config>
  JF_INLINE void remove(const GradientSide<Config>& side, const QueryWork<Config>& work,
                        const MovingRows& estimates) {
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      excess[r] = -sink_excess(side, work, estimates, r) / 4;  // for each of a row's lanes
      delta[r] -= estimates.minus_deltas[r] * weight[r];
      tangent[r] -=
          estimates.minus_deltas[r] * excess[r] + estimates.minus_delta_tangents[r] * weight[r];
    }
  }

  // Gives `terms` their deltas, and writes them to the scratch.
  template <class Config>
  JF_INLINE void finish(const GradientSide<Config>& side, const QueryWork<Config>& work,
                        MovingRows& terms, float gain) const {
    const GradientTangentParams& params = side.params;
    const int first = side.first_query(work);
    const WarpScratch<Config> scratch(params.scratch, params.problem, work.batch, work.example,
                                      work.head.head, first);
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const float sink = side.sink_weight(work, r), lse_tangent = terms.lse_tangents[r];
      const float of_keys = sum_over_row(weight[r]), total = of_keys + sink;
      const float all_excess = sum_over_row(excess[r]) + sink_excess(side, work, terms, r);
      const float mean = sum_over_row(delta[r]) * gain / total;
      const float moved = (sum_over_row(tangent[r]) * gain - mean * all_excess) / total;
      // A row that sees no key may have any cotangents.
      const auto if_seen = [&](float x) { return of_keys == 0.f ? 0.f : x; };
      terms.minus_deltas[r] = if_seen(side.of_row(work, params.d_lse, r, 0.f) - mean);
      terms.minus_delta_tangents[r] =
          if_seen(side.of_row(work, params.d_lse_tangent, r, 0.f) - moved);
      const bool has_slot = first - scratch.first_row < work.example.sequence.query_rows;
      if (lane_index() % 4 > 0 || !has_slot) continue;
      auto& to = *scratch.tile.terms();
      const int row = scratch.first_row + Fragment<8>::row_of_half(r);
      to.offset[row] = side.softmax_of(work, r).offset(true), to.max[row] = terms.maxes[r];
      to.small_offset[row] = terms.offsets[r];
      if (row == scratch.first_row) to.warp_is_large[row / 16] = terms.has_large_scores;
      to.lse_tangent[row] = if_seen(lse_tangent);
      to.minus_delta[row] = terms.minus_deltas[r];
      to.minus_delta_tangent[row] = terms.minus_delta_tangents[r];
    }
  }
};

}  // namespace jaxflash::sm90
