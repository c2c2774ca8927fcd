// First kernel of the backward's tangent on Hopper: finds each query tile's MovingTerms, in a sweep
// of its own. See tangents/deltas.cuh for the sums, and tangents/query_side.cuh for the roles.
#pragma once

#include "sm90/tangents/deltas.cuh"

namespace jaxflash::sm90 {

template <class Config>
JF_INLINE void find_deltas(GradientSide<Config>& side, const QueryWork<Config>& work) {
  MovingRows terms = softmax_terms(side, work);
  MovingDeltaSums sums;
  MovingGradients<Config::kTileKv> tiles;
  const auto centre = [&](int i) { return terms.lse_tangent(i); };
  side.for_each_tile(work, tiles, terms, centre, [&](const auto& step, int) {
    step.drop_d_probs(tiles);
    sums.add_products<Config>(tiles);
  });
  sums.finish(side, work, terms,
              Config::kHasDropout ? side.params.problem.numbers.dropout_gain : 1.f);
}

template <class Config>
JF_INLINE void delta_tangent(const GradientTangentParams& params) {
  using Shared = GradientTangentShared<Config>;
  keep_queries<Config, Shared>(params, [&](Shared& shared, int warp) {
    GradientSide<Config> side = {params, shared, warp};
    side.for_each_item([&](const auto& work) { find_deltas(side, work); });
  });
}

}  // namespace jaxflash::sm90
