// Last kernel of the backward's tangent on Hopper. A block keeps a tile of keys and values with
// their tangents, while the queries of every head that shares them go by. With the names of
// tangent_step.cuh,
//
//   dk' = d_scores'^T q + d_scores^T q'      dv' = probs'^T d_out + probs^T d_out'
//
// Warpgroup 0 loads; see backward/pipeline.cuh. Two warpgroups own 64 keys each.
//
//   barriers   filled by    freed by
//   work       key warp     every other warp, after the item's last use
//   k, v       key warp     each consumer warp, after its last product with them
//   q, terms   query warp   each consumer warp, after the step's dk'
//   d_out      query warp   likewise
//   bias       query warp   each consumer warp, after adding it and its tangent
//   turns      each consumer group lets the other start its exponentials
#pragma once

#include "core/store.cuh"
#include "sm90/backward/pipeline.cuh"
#include "sm90/tangents/pairs.cuh"

namespace jaxflash::sm90 {

using BackwardTangentParams = BackwardParamsOf<PairedMap>;

template <class Config>
struct KeyTangentShared {
  using Tiles = PairedTiles<Config>;
  static constexpr int kStages = Config::kOutStages;

  typename Tiles::Keys k[Config::kKeyStages];
  typename Tiles::Values v[1];
  typename Tiles::Queries q[kStages];
  typename Tiles::DOuts d_out[kStages];
  BiasStages<Config, 1, Tiles::kBiasParts> bias;
  MovingTerms<Config::kTileQ> terms[kStages];
  StepNote notes[kStages];
  TokenRing<Config::kKeyStages> k_ring;
  TokenRing<1> v_ring;
  TokenRing<kStages> q_ring, d_out_ring;
  Ring<1> bias_ring;
  WorkQueue<BackwardWork<Config>> work;

  JF_INLINE void init() {
    k_ring.init(kBackwardWarps<Config>), v_ring.init(kBackwardWarps<Config>);
    q_ring.init(kBackwardWarps<Config>), d_out_ring.init(kBackwardWarps<Config>);
    if (bias.kIsPresent) bias_ring.init(kBackwardWarps<Config>);
    work.init(kBackwardWarps<Config> + 1);
  }
};

template <class Config>
struct KeyTangentConsumer {
  using Element = typename Config::Element;
  using Tiles = PairedTiles<Config>;
  static constexpr int kTileQ = Config::kTileQ;

  const BackwardTangentParams& params;
  KeyTangentShared<Config>& shared;
  const int warp;
  const Turns<kBackwardGroups<Config>> turns = {warp / kGroupWarps};
  u32 count = 0, key_use = 0;  // steps and key tiles before the present ones
  Fragment<Config::kHeadDim> dk;
  Fragment<Config::kValueDim> dv;

  // Returns whether this was the keys' last step.
  JF_INLINE bool add_queries(const KeyWork<Config>& work) {
    const u32 stage = shared.q_ring.stage(count), first_row = 64 * turns.group;
    MovingGradients<kTileQ> tiles;
    shared.q_ring.wait(count);
    shared.d_out_ring.wait(count);
    const TileNote note = {uniform(shared.notes[stage].tile.bits)};
    TangentStep<Config, true, kTileQ> step(params.problem, work.example.scale, note);
    begin_products();
    issue_pair<Config::kHeadDim, true>(tiles.probs, tiles.excess,
                                       shared.k[shared.k_ring.stage(key_use)], first_row,
                                       shared.q[stage]);
    issue_pair<Config::kValueDim, Config::kMovesScores>(
        tiles.d_scores, tiles.d_tangents, shared.v[0], first_row, shared.d_out[stage]);
    commit_products();
    step.prepare(work.example, shared.notes[stage].head,
                 {note.tile() * kTileQ, work.first_key() + 16 * warp});
    await_pairs<Config>(tiles);
    shared.k_ring.release(key_use, note.is_last()), shared.v_ring.release(key_use, note.is_last());

    turns.wait();
    const MovingColumns<kTileQ> terms = shared.terms[stage];
    find_scores(step, tiles, shared, count, {0, 16 * warp}, terms,
                [&](int i) { return terms.lse_tangent(i); });
    turns.pass();
    step.to_gradient_tangents(tiles, terms);
    PairedWeights<Element, kTileQ, true, typename Tiles::Queries> of_queries;
    of_queries.pack(tiles.d_scores, tiles.d_tangents);
    step.drop(tiles.probs);
    JF_UNROLL for (int i = 0; Config::kMovesScores && i < tiles.probs.kSize; ++i)
      tiles.excess[i] *= tiles.probs[i];
    PairedWeights<Element, kTileQ, Config::kMovesScores, typename Tiles::DOuts> of_d_outs;
    of_d_outs.pack(tiles.probs, tiles.excess);

    begin_products(of_queries, of_d_outs, dk, dv);
    of_d_outs.issue_adding(dv, shared.d_out[stage]);
    of_queries.issue_adding(dk, shared.q[stage]);
    commit_products();
    await_products<0>(dk, dv, of_queries, of_d_outs);
    shared.d_out_ring.release(count), shared.q_ring.release(count++);
    return note.is_last();
  }

  JF_INLINE void run() {
    turns.start();
    for (u32 round = 0; !uniform(int(shared.work.wait(round).is_end)); ++round) {
      const auto& work = shared.work[round];
      dk.clear(), dv.clear();
      if (uniform(work.steps) > 0) {
        shared.k_ring.wait(key_use), shared.v_ring.wait(key_use);
#pragma unroll 1
        while (!add_queries(work)) {
        }
        ++key_use;
      }
      if (Config::kHasDropout) dv.scale(params.problem.numbers.dropout_gain);
      store_tokens(dv, work.rows(params.dv), work.first_key() + 16 * warp);
      dk.scale(work.example.scale);
      store_tokens(dk, work.rows(params.dk), work.first_key() + 16 * warp);
      shared.work.done(round).arrive();
    }
  }
};

template <class Config>
JF_INLINE void backward_tangent(const BackwardTangentParams& params) {
  using Shared = KeyTangentShared<Config>;
  divide_roles<Config, Shared, Config::kLoaderRegisters>(
      [&](Shared& shared, int warp) {
        if (!elect_one()) return;
        const BackwardProducer<Config, Shared, BackwardTangentParams> producer = {params, shared};
        if (warp == 3) producer.load_queries();
        if (warp == 2) producer.claim_and_load_keys();
      },
      [&](Shared& shared, int warp) { KeyTangentConsumer<Config>{params, shared, warp}.run(); });
}

}  // namespace jaxflash::sm90
