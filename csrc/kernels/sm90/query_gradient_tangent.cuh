// Second kernel of the backward's tangent on Hopper. With the names of tangent_step.cuh,
//
//   dq' = d_scores' k + d_scores k'
//
// It also adds d_scores' to the tangent of the bias's gradient. See tangents/query_side.cuh for the
// roles.
//
// With Config::kEstimatesDeltas it does delta_tangent.cuh's work too. It starts from the deltas
// that the outputs give, and knows the true ones at the end. An error in delta' has by then added
// as much times probs k to dq', so that product is summed as well, and taken out again.
#pragma once

#include "core/store.cuh"
#include "sm90/tangents/deltas.cuh"

namespace jaxflash::sm90 {

template <class Config>
JF_INLINE MovingRows starting_terms(const GradientSide<Config>& side,
                                    const QueryWork<Config>& work) {
  if constexpr (Config::kEstimatesDeltas) {
    static_assert(Config::kMovesScores && !Config::kHasCap && !Config::kFindsBias);
    return estimated_terms(side, work);
  } else {
    const WarpScratch<Config> scratch(side.params.scratch, side.params.problem, work.batch,
                                      work.example, work.head.head, side.first_query(work));
    return {*scratch.tile.terms(), scratch.first_row};
  }
}

template <class Config>
JF_INLINE void find_dq_tangent(GradientSide<Config>& side, const QueryWork<Config>& work) {
  using Element = typename Config::Element;
  constexpr int kTileKv = Config::kTileKv;
  constexpr bool kEstimates = Config::kEstimatesDeltas;
  const GradientTangentParams& params = side.params;
  const int first = side.first_query(work);
  MovingRows terms = starting_terms(side, work);
  Fragment<Config::kHeadDim> dq = {}, mean_key = {};
  MovingDeltaSums sums;
  MovingGradients<kTileKv> tiles;
  const auto centre = [&](int i) { return terms.lse_tangent(i); };
  side.for_each_tile(work, tiles, terms, centre, [&](const auto& step, int tile) {
    step.to_gradient_tangents(tiles, terms, [&] {
      if constexpr (Config::kFindsBias) {
        using Sum = SharedSum<Config::kAddsVectors>;
        const auto sums = params.bias_sums.matrix<Sum>(work.example.example, work.head.head);
        const Rows<Sum> rows = {const_cast<Sum*>(sums.data), sums.cols,
                                work.example.sequence.band.query_length};
        store_tokens(tiles.d_tangents, rows.from_channel(tile * kTileKv), first,
                     sums.cols - tile * kTileKv);
      }
    });
    PairedWeights<Element, kTileKv, true, typename PairedTiles<Config>::Keys> weights;
    [[maybe_unused]] PackedFragment<Element, kTileKv> probs;
    weights.pack(tiles.d_scores, tiles.d_tangents);
    if constexpr (kEstimates) sums.add_gradients(tiles), probs.pack(tiles.probs), pin(probs);
    const auto& keys = side.shared.keys(side.count);
    if constexpr (kEstimates) pin(mean_key);
    begin_products(dq, weights);
    weights.issue_adding(dq, keys);
    if constexpr (kEstimates)
      issue_product<kTileKv, kAdd>(mean_key, probs, keys.primal().summed_along_rows());
    commit_products();
    await_products<0>(dq, weights);
    if constexpr (kEstimates) pin(mean_key), pin(probs);
    side.shared.k_ring.release(side.count);
  });
  if constexpr (kEstimates) {
    const MovingRows estimates = terms;
    sums.remove(side, work, estimates);
    sums.finish(side, work, terms, 1.f);
    JF_UNROLL for (int i = 0; i < dq.kSize; ++i)
      dq[i] += (terms.minus_delta_tangent(i) - estimates.minus_delta_tangent(i)) * mean_key[i];
  }
  if (Config::kAppliesScale) dq.scale(work.example.scale);
  store_tokens(dq, work.template rows<typename Config::QueryGradient>(params.dq), first);
}

template <class Config>
JF_INLINE void query_gradient_tangent(const GradientTangentParams& params) {
  using Shared = GradientTangentShared<Config>;
  keep_queries<Config, Shared>(params, [&](Shared& shared, int warp) {
    GradientSide<Config> side = {params, shared, warp};
    side.for_each_item([&](const auto& work) { find_dq_tangent(side, work); });
  });
}

}  // namespace jaxflash::sm90
