// The forward's tangent on Hopper, from the forward's statistics. A prime marks a tangent:
//
//   probs = exp(q k^T - lse)      scores' = q' k^T + q k'^T      lse' = sum(probs * scores')
//   out' = (probs * (scores' - lse')) v + probs v'
//
// lse' is known only at the end, so a running mean stands in for it. When that moves, out' moves by
// as much times probs v, which is therefore summed too. See tangents/query_side.cuh for the roles.
//
// That sum is the output. So with Config::kIsForward, the kernel takes the forward's place: it runs
// a softmax of its own, and writes the output and the statistics as well.
#pragma once

#include "core/store.cuh"
#include "sm90/tangents/query_side.cuh"

namespace jaxflash::sm90 {

struct TangentParams {
  PairedMap q, k, v, bias;
  RowStats* stats;
  Side sink_tangents;  // whose data may be null
  Tensor out, out_tangent;
  RowStats* stats_tangent;
  u32* work_counter;
  Side by_queries;
  int query_shift, last_waves;
  Problem problem;
};

template <class Config>
using TangentSide = QuerySide<Config, TangentShared<Config>, TangentParams>;

// What turns scores into weights. It also starts `lse` with the sink, as the first key.
template <class Config>
JF_INLINE auto start_softmax(const TangentSide<Config>& side, const QueryWork<Config>& work,
                             RunningMean& lse) {
  using Element = typename Config::Element;
  Choose<Config::kIsForward, RunningSoftmax<Element>, TermsOfRows> softmax;
  if constexpr (Config::kIsForward) {
    softmax.max = fmaxf(work.sink, kLowest);
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = side.first_query(work) + Fragment<8>::row_of_half(r);
      const bool has_sink = row < work.example.sequence.band.query_length;
      lse.weight[r] = has_sink ? fast_exp2((work.sink - softmax.max[r]) * kLog2E) : 0.f;
    }
  } else {
    const RowStats stats[] = {side.softmax_of(work, 0), side.softmax_of(work, 1)};
    softmax = TermsOfRows::of<Element>(stats, 0.f);
    JF_UNROLL for (int r = 0; r < 2; ++r)
      lse.weight[r] = side.sink_weight(work, r);
  }
  JF_UNROLL for (int r = 0; r < 2; ++r)
    lse.mean[r] = lse.weight[r] == 0.f ? 0.f : side.sink_tangent(work);
  return softmax;
}

template <class Config>
JF_INLINE void find_tangent(TangentSide<Config>& side, const QueryWork<Config>& work) {
  using Element = typename Config::Element;
  constexpr int kTileKv = Config::kTileKv;
  static_assert(Config::kMovesScores || !Config::kIsForward);
  const TangentParams& params = side.params;
  auto& shared = side.shared;
  RunningMean lse;
  auto softmax = start_softmax(side, work, lse);
  Fragment<Config::kValueDim> out = {}, tangent = {};
  MovingScores<kTileKv> tiles;
  const auto centre = [&](int i) {
    const int r = Fragment<8>::half(i);
    if constexpr (Config::kIsForward) {
      return lse.mean_after(r, softmax.shrink[r]);
    } else {
      return lse.mean[r];
    }
  };
  side.for_each_tile(work, tiles, softmax, centre, [&](const auto& step, int) {
    PackedFragment<Element, kTileKv> probs, moved;
    PerRow jump = -0.f;
    if constexpr (Config::kIsForward) {
      if (softmax.has_risen)
        out.scale(softmax.shrink), tangent.scale(softmax.shrink), jump = lse.shrink(softmax.shrink);
    }
    if constexpr (Config::kMovesScores) {
      const PerRow rise = lse.centre(tiles.probs, tiles.excess);
      step.drop(tiles.excess);
      moved.pack(tiles.excess);
      JF_UNROLL for (int i = 0; i < out.kSize; ++i)
        tangent[i] = fmaf(-(rise[out.half(i)] + jump[out.half(i)]), out[i], tangent[i]);
    }
    step.drop(tiles.probs);
    probs.pack(tiles.probs);
    shared.v_ring.wait(side.count);
    const auto& v = shared.values(side.count);
    if constexpr (Config::kMovesScores) pin(out), pin(moved);
    begin_products(tangent, probs);
    if constexpr (Config::kMovesScores) {
      issue_product<kTileKv, kAdd>(out, probs, v.primal().summed_along_rows());
      issue_product<kTileKv, kAdd>(tangent, moved, v.primal().summed_along_rows());
    }
    if constexpr (Config::kMovesValue)
      issue_product<kTileKv, kAdd>(tangent, probs, v.tangent().summed_along_rows());
    commit_products();
    await_products<0>(tangent, probs);
    if constexpr (Config::kMovesScores) pin(out), pin(moved);
    shared.v_ring.release(side.count);
  });

  const int first = side.first_query(work);
  const float gain = Config::kHasDropout ? params.problem.numbers.dropout_gain : 1.f;
  PerRow factors = gain;
  if constexpr (Config::kIsForward) {
    const Normalisers normalisers =
        softmax.template finish<false, false>(side.rows_of(work, params.stats), first, work.sink,
                                              work.example.sequence.band.query_length);
    JF_UNROLL for (int r = 0; r < 2; ++r)
      factors[r] *= normalisers.factors[r];
    out.scale(factors);
    store_tokens(out, work.template rows<Element>(params.out), first);
  }
  tangent.scale(factors);
  store_tokens(tangent, work.template rows<Element>(params.out_tangent), first);
  const auto rows = side.rows_of(work, params.stats_tangent);
  JF_UNROLL for (int r = 0; r < 2; ++r) {
    const int row = first + Fragment<8>::row_of_half(r);
    if (lane_index() % 4 == 0 && rows.has(row)) *rows.at(row, 0) = {0.f, lse.mean[r]};
  }
}

template <class Config>
JF_INLINE void tangent(const TangentParams& params) {
  using Shared = TangentShared<Config>;
  keep_queries<Config, Shared>(params, [&](Shared& shared, int warp) {
    TangentSide<Config> side = {params, shared, warp};
    side.for_each_item([&](const auto& work) { find_tangent(side, work); });
  });
}

}  // namespace jaxflash::sm90
