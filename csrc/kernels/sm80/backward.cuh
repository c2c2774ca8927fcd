// Portable backward pass. A block keeps a tile of keys and values, and their gradients in
// registers, while the queries of every head that shares them go by:
//
//   probs^T = exp(k q^T - lse)      d_scores^T = probs^T * (v d_out^T - delta)
//   dv += probs^T d_out             dk += d_scores^T q             dq^T += k^T d_scores^T
//
// The warps divide each product in its own way, so probs and d_scores go through shared memory. dq
// is added to float32 sums in global memory, unless it is left to query_gradient.cuh.
#pragma once

#include "math/gradient_step.cuh"
#include "math/warp_bias.cuh"
#include "sm80/key_products.cuh"
#include "sm80/stream.cuh"
#include "work/key_work.cuh"
#include "work/query_sums.cuh"

namespace jaxflash::sm80 {

template <class Config>
struct KeyBlock {
  using Element = typename Config::Element;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  using Keys = GlobalOperand<Element, kHeadDim, LiveKeys<Config>>;
  using Values = GlobalOperand<Element, kValueDim, LiveKeys<Config>>;
  using Queries = GlobalOperand<Element, kHeadDim, LiveQueries<Config>>;
  using DOuts = GlobalOperand<Element, kValueDim, LiveQueries<Config>>;
  using Scores = BlockScores<Config>;

  struct Shared {
    ScoreExchange<Config> probs, d_scores;
    Stages<Config, Keys, kTileKv, 1, Config::kKeptHome> k;
    Stages<Config, Values, kTileKv, 1, Config::kKeptHome> v;
    Stages<Config, Queries, kTileQ, kStages, Config::kStreamedHome> q;
    Stages<Config, DOuts, kTileQ, kStages, Config::kStreamedHome> d_out;
    RowTerms<kTileQ> terms[kStages];
    KeyWork<Config> work;
    Keys keys;
    Values values;
    WarpTiles tiles[Config::kThreads / 32];

    JF_INLINE bool describe(const BackwardParams& params) {
      if (!work.describe(params, work.order(params, resident_blocks())[blockIdx.x])) return false;
      const Problem& problem = params.problem;
      const auto live = work.live_keys(work.example.sequence.key_start + work.first_key());
      keys = Keys::of_keys(params.k, problem.key_sharing.entry(work.batch), work.kv_head,
                           work.example.sequence, work.first_key(), live);
      values = Values::of_keys(params.v, problem.value_sharing.entry(work.batch), work.kv_head,
                               work.example.sequence, work.first_key(), live);
      return true;
    }
  };

  const BackwardParams& params;
  Shared& shared;
  const KeyWork<Config>& work = shared.work;
  KeySums<Config> sums = {};

  JF_INLINE QueryTileScratch<Config> scratch(TileVisit visit) const {
    return {params.scratch,
            work.scratch_index(params.problem, work.first_head + visit.head, visit.tile)};
  }

  template <class Source>
  JF_INLINE Source queries(const Tensor& tensor, TileVisit visit) const {
    const int first = visit.tile * kTileQ;
    return Source::of_queries(tensor, work.batch, work.first_head + visit.head,
                              work.example.sequence, first,
                              work.live_queries(work.example.sequence.query_start + first));
  }

  JF_INLINE void load(TileVisit visit, u32 stage) {
    shared.q.start_load(stage, queries<Queries>(params.q, visit));
    shared.d_out.start_load(stage, queries<DOuts>(params.d_out, visit));
    constexpr int kCopies = sizeof shared.terms[0] / sizeof(uint4);
    static_assert(kCopies <= Config::kThreads);
    if (threadIdx.x >= kCopies) return;
    start_copy(shared_address(shared.terms + stage) + threadIdx.x * sizeof(uint4),
               reinterpret_cast<const uint4*>(scratch(visit).terms()) + threadIdx.x);
  }

  template <class Q, class DOut>
  JF_INLINE void share_scores(const Q& q, const DOut& d_out, TileVisit visit, TileNote note,
                              u32 stage) {
    const TermsOfColumns<kTileQ> terms = {shared.terms[stage], Scores::first_col()};
    HeadValues head;
    head.load<Config>(params.problem, work.example.example, work.first_head + visit.head);
    Scores own(shared.k.operand(0, shared.keys), q, shared.v.operand(0, shared.values), d_out,
               shared.probs, shared.d_scores);
    JF_UNROLL for (int band = 0; band < Scores::kBands; ++band) {
      auto &probs = own.scores.bands[band], &gradients = own.d_probs.bands[band];
      const int row = Scores::first_row(band), col = Scores::first_col();
      const TilePlace first = {visit.tile * kTileQ + col, work.first_key() + row};
      GradientStep<Config, true, Scores::kOwnCols> step(params.problem, work.example.scale, note);
      step.prepare(work.example, head, first);
      step.to_probabilities(
          probs, warp_bias<Config, true>(params.problem, work.example.example, head.head, first),
          terms);
      step.to_product_gradients(
          gradients, probs, terms,
          [&](float sum) { scratch(visit).add_slope_sum(sum, warp_index()); }, params.array_sums,
          params.problem.head_index(work.batch, head.head));
      step.drop(probs);
      shared.probs.store(probs, row, col);
      shared.d_scores.store(gradients, row, col);
    }
  }

  JF_INLINE void add_dq(TileVisit visit) const {
    if constexpr (Config::kFindsDq) {
      Share<Config, kHeadDim, kTileQ> dq = {};
      dq.template add<kLeftAlongRows, kRightAlongRows, kTileKv>(shared.k.operand(0, shared.keys),
                                                                shared.d_scores);
      if (!dq.is_used()) return;
      JF_UNROLL for (int band = 0; band < dq.kBands; ++band) {
        if (dq.kIsEven || dq.first_row(band) < kHeadDim)
          QuerySums<Config>{scratch(visit)}.add(dq.bands[band], dq.first_row(band), dq.first_col());
      }
    }
  }

  // Starting loads, the exponentials and adding to dq all leave the tensor cores idle. So the
  // block's halves, which share them, take those in different orders.
  template <class LoadNext>
  JF_INLINE void add_queries(TileVisit visit, TileNote note, u32 stage, LoadNext load_next) {
    const auto q = shared.q.operand(stage, queries<Queries>(params.q, visit));
    const auto d_out = shared.d_out.operand(stage, queries<DOuts>(params.d_out, visit));
    const bool is_second = uniform(int(is_in_second_half<Config>()));
    const bool loads_last = is_second && Scores::kJoinsHalves,
               adds_last = is_second && !Scores::kJoinsHalves;
    if (!is_second) load_next();
    if (Scores::is_used()) share_scores(q, d_out, visit, note, stage);
    if (adds_last) load_next();
    __syncthreads();
    if (loads_last) load_next();
    if (!adds_last) add_dq(visit);
    sums.add(shared.probs, d_out, shared.d_scores, q);
    if (adds_last) add_dq(visit);
  }

  JF_INLINE void run() {
    static_assert((kTileQ & kTileQ - 1) == 0 && (kTileKv & kTileKv - 1) == 0, "or scores overhang");
    shared.k.start_load(0, shared.keys);
    shared.v.start_load(0, shared.values);
    WarpTiles& own = shared.tiles[warp_index()];
    if (lane_index() == 0) {
      const int first = work.first_key() + Scores::first_row(0);
      own = WarpTiles::of(work.example.sequence.band.transposed(),
                          {first, first + 16 * Scores::kBands}, kTileQ);
      own.seen = work.query_tiles.tiles;  // each warp has its share of the later products
    }
    stream<true>(
        work.query_tiles, own, [&](TileVisit visit, u32 stage) { load(visit, stage); }, [](u32) {},
        [&](TileVisit visit, TileNote note, u32 stage, auto load_next) {
          add_queries(visit, note, stage, load_next);
        });
    sums.write(work.rows(params.dv), params.problem.numbers.dropout_gain, work.rows(params.dk),
               work.example.scale, work.first_key());
  }
};

template <class Config>
JF_INLINE void backward(const BackwardParams& params) {
  auto& shared = shared_storage<Config, typename KeyBlock<Config>::Shared>();
  if (describe(shared, params)) KeyBlock<Config>{params, shared}.run();
}

}  // namespace jaxflash::sm80
