// dq on Hopper as a pass of its own, which sums in registers:
//
//   probs = exp(q k^T - lse)      d_scores = probs * (d_out v^T - delta)      dq += d_scores k
//
// It repeats two of backward.cuh's products, but needs no float32 sums in global memory and gives
// the same bits on every run. Warpgroup 0 loads; see query_pipeline.cuh. Each other one owns 64
// queries, and one's arithmetic runs under the other's products.
//
//   barriers   filled by     freed by
//   work       query warp    every other warp, after the item's last use
//   q, d_out   query warp    each consumer warp, after its last product with them
//   k, note    key warp      each consumer warp, after the tile's dq
//   v          value warp    each consumer warp, after the tile's d_out * v
//   bias       bias warp     each consumer warp, after adding it
//   turns      each consumer group lets the other start its arithmetic
#pragma once

#include "core/store.cuh"
#include "math/gradient_step.cuh"
#include "sm90/forward/query_pipeline.cuh"
#include "work/backward_scratch.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct QueryGradientShared : QueryShared<Config> {
  ValueTile<Config, Config::kTileQ> d_out[Config::kQueryStages];
};

template <class Config>
struct QueryGradientConsumer {
  using Element = typename Config::Element;
  static constexpr int kTileKv = Config::kTileKv;

  const QueryGradientParams& params;
  QueryGradientShared<Config>& shared;
  const int warp;
  const Turns<Config::kTileQ / 64> turns = {warp / kGroupWarps};
  u32 round = 0, step = 0;
  Fragment<Config::kHeadDim> dq;
  float d_slope;

  // Returns whether this was the queries' last step.
  JF_INLINE bool add_keys(const QueryWork<Config>& work, const TermsOfRows& terms) {
    const u32 query_stage = shared.q_ring.stage(round), first_row = 64 * turns.group;
    const auto& k = shared.keys(step);
    Fragment<kTileKv> scores, d_scores;
    PackedFragment<Element, kTileKv> packed;

    shared.k_ring.wait(step);
    const TileNote note = {uniform(shared.note(step).bits)};
    GradientStep<Config, false, kTileKv> gradient(params.problem, work.example.scale, note);
    start_product<Config::kHeadDim, kOverwrite>(
        scores, shared.q[query_stage].summed_along_columns(first_row), k.summed_along_columns());
    shared.d_out_ring.wait(round);
    shared.v_ring.wait(step);
    start_product<Config::kValueDim, kOverwrite>(
        d_scores, shared.d_out[query_stage].summed_along_columns(first_row),
        shared.values(step).summed_along_columns());
    gradient.prepare(work.example, work.head,
                     {work.first_query + 16 * warp, note.tile() * kTileKv});

    await_products<1>(scores);
    turns.wait();
    shared.q_ring.release(round, note.is_last());
    gradient.to_probabilities(
        scores, shared.bias.template read<false, kTileKv>(shared.bias_ring, step, {16 * warp, 0}),
        terms, [&] { shared.bias.release(shared.bias_ring, step); });
    pin(scores);

    await_products<0>(d_scores);
    shared.v_ring.release(step);
    shared.d_out_ring.release(round, note.is_last());
    gradient.to_product_gradients(d_scores, scores, terms, [&](float sum) { d_slope += sum; });
    packed.pack(d_scores);
    start_product<kTileKv, kAdd>(dq, packed, k.summed_along_rows());
    turns.pass();
    await_products<0>(dq, packed);
    shared.k_ring.release(step++);
    return note.is_last();
  }

  JF_INLINE void run() {
    turns.start();
    for (; !uniform(int(shared.work.wait(round).is_end)); ++round) {
      const auto& work = shared.work[round];
      const int first_query = work.first_query + 16 * warp;
      const WarpScratch<Config> scratch(params.scratch, params.problem, work.batch, work.example,
                                        work.head.head, first_query);
      const TermsOfRows terms = scratch.terms();
      dq.clear();
      d_slope = 0.f;
      if constexpr (Config::kTileQ > kTileKv) {
        shared.k_ring.wait(step);
        if (work.lets_skip({uniform(shared.note(step).bits)}, turns.group))
          shared.skip(step++, turns);
      }
      shared.q_ring.wait(round);
#pragma unroll 1
      while (!add_keys(work, terms)) {
      }
      if (Config::kFindsSlopes) scratch.write_slope_sum(d_slope);
      if (Config::kAppliesScale) dq.scale(work.example.scale);
      store_tokens(dq, work.template rows<typename Config::QueryGradient>(params.dq), first_query);
      shared.work.done(round).arrive();
    }
  }
};

template <class Config>
JF_INLINE void query_gradient(const QueryGradientParams& params) {
  keep_queries<Config, QueryGradientShared<Config>>(params, [&](auto& shared, int warp) {
    QueryGradientConsumer<Config>{params, shared, warp}.run();
  });
}

}  // namespace jaxflash::sm90
