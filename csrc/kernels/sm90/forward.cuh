// Hopper forward pass: out = softmax(q k^T) v, one tile of queries at a time, in persistent blocks.
//
// Warpgroup 0 loads; see query_pipeline.cuh. Every other warpgroup owns 64 queries. In each step
// it starts the next tile's scores together with the last tile's probs * v, and computes the
// softmax while the second product runs. The steps run on from one work item into the next, so the
// tensor cores never drain.
//
//   barriers   filled by     freed by
//   work       query warp    every other warp, after the item's last use
//   q          query warp    each consumer group, after the item's last scores
//   k, note    key warp      each consumer group, after the tile's scores
//   v          value warp    each consumer group, after the tile's probs * v
//   bias       bias warp     each consumer warp, after adding it
//   turns      each consumer group lets the next one start its products
#pragma once

#include "sm90/query_pipeline.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct ForwardConsumer {
  using Element = typename Config::Element;
  static constexpr int kTileKv = Config::kTileKv;

  const ForwardParams& params;
  QueryShared<Config>& shared;
  const int warp;  // among the consumers
  const Turns<QueryShared<Config>::kGroups> turns = {warp / kGroupWarps};

  u32 round = 0;  // work items begun before the present one
  u32 step = 0;   // key tiles begun before the present one
  TileNote note;
  float scale;
  OnlineSoftmax softmax;
  Fragment<kTileKv> scores;
  PackedFragment<Element, kTileKv> probs;
  Fragment<Config::kValueDim> out;

  JF_INLINE bool begin_work() {
    const auto& work = shared.work.wait(round);
    if (uniform(int(work.is_end))) return false;
    scale = work.example.scale;
    shared.q_ring.wait(round);
    return true;
  }

  JF_INLINE void await_keys() {
    shared.k_ring.wait(step);
    note = {uniform(shared.notes[shared.k_ring.stage(step)].bits)};
  }

  JF_INLINE void start_scores() {
    const auto& q = shared.q[shared.q_ring.stage(round)];
    const auto& k = shared.k[shared.k_ring.stage(step)];
    start_product<Config::kHeadDim, kOverwrite>(scores, q.summed_along_columns(64 * turns.group),
                                                k.summed_along_columns());
  }

  // Values trail the scores by one step.
  JF_INLINE void start_values() {
    shared.v_ring.wait(step - 1);
    const auto& v = shared.v[shared.v_ring.stage(step - 1)];
    start_product<kTileKv, kAdd>(out, probs, v.summed_along_rows());
  }

  JF_INLINE void start_both() {
    await_keys();
    turns.wait();
    start_scores();
    start_values();
    turns.pass();
  }

  template <int kInFlight>
  JF_INLINE void absorb_scores() {
    const auto& work = shared.work[round];
    Scorer<Config, false, kTileKv> scorer(params.problem, scale, note);
    scorer.prepare(work.example, work.head, {work.first_query + 16 * warp, note.tile() * kTileKv});
    await_products<kInFlight>(scores);
    shared.k_ring.release(step);
    shared.q_ring.release(round, note.is_last());
    scorer.to_scores(
        scores, shared.bias.template read<false, kTileKv>(shared.bias_ring, step, {16 * warp, 0}));
    shared.bias.release(shared.bias_ring, step);
    softmax.update<Element>(scores, scorer.factor());
    scorer.drop(scores);
    pin(scores);
  }

  JF_INLINE void await_values() {
    await_products<0>(out, probs);
    shared.v_ring.release(step - 1);
  }

  // The two halves of the previous item's epilogue: the first runs under its last product.
  JF_INLINE void write_stats(float (&normalisers)[2]) {
    const auto& work = shared.work[round - 1];
    work.finish(params.problem, softmax, params.stats, work.first_query + 16 * warp, normalisers);
    softmax = {};
  }

  JF_INLINE void write_output(const float (&normalisers)[2]) {
    const auto& work = shared.work[round - 1];
    out.scale_rows(normalisers);
    store_tokens(out, work.template rows<typename Element::Stored>(params.out),
                 work.first_query + 16 * warp);
    shared.work.done(round - 1).arrive_as_warp();
  }

  JF_INLINE void run() {
    if (!begin_work()) return;
    turns.start();
    await_keys();
    start_scores();
    absorb_scores<0>();
    float normalisers[2];
    while (true) {
      probs.pack(scores);
      out.clear();
#pragma unroll 1
      for (++step; !note.is_last(); ++step) {
        start_both();
        absorb_scores<1>();
        await_values();
        probs.pack(scores);
        // Testing first pays only where the output is much wider than the scores.
        if (Config::kValueDim <= 2 * kTileKv || softmax.shrinks()) out.scale_rows(softmax.shrink);
      }
      ++round;
      if (!begin_work()) break;
      start_both();
      write_stats(normalisers);
      absorb_scores<1>();
      await_values();
      write_output(normalisers);
    }
    start_values();
    write_stats(normalisers);
    await_values();
    write_output(normalisers);
  }
};

template <class Config>
JF_INLINE void forward(const ForwardParams& params) {
  keep_queries<Config, QueryShared<Config>, ForwardConsumer<Config>>(params);
}

}  // namespace jaxflash::sm90
