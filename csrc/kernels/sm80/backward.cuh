// Portable dk and dv, for one tile of keys. Scores are computed transposed, so that probs and
// d_scores are left operands in registers:
//
//   probs^T = exp(k q^T - lse)      d_scores^T = probs^T * (v d_out^T - delta)
//   dv += probs^T d_out             dk += d_scores^T q
//
// A launch writes as many channels of each as the registers hold, which may be none of one. With
// Config::kFindsDq it finds dq too; see dq_exchange.cuh.
#pragma once

#include "key_work.cuh"
#include "sm80/dq_exchange.cuh"
#include "sm80/stream.cuh"

namespace jaxflash::sm80 {

template <class Config>
struct KeyBlock {
  using Element = typename Config::Element;
  using Keys = GlobalOperand<Element, Config::kHeadDim>;
  using Values = GlobalOperand<Element, Config::kValueDim>;
  static constexpr int kTileQ = Config::kTileQ, kBands = 2 * Config::kTileKv / Config::kThreads;
  static constexpr bool kFindsDk = Config::kKeyChannels > 0, kFindsDv = Config::kValueChannels > 0;

  struct Shared {
    Stages<Config, Keys, Config::kTileKv, 1, Config::kKeptHome> k;
    Stages<Config, Values, Config::kTileKv, 1, kFindsDk ? Config::kKeptHome : kInGlobal> v;
    Stages<Config, Keys, kTileQ, kStages, Config::kStreamedHome> q;
    Stages<Config, Values, kTileQ, kStages, Config::kStreamedHome> d_out;
    DqExchange<Config> exchange;
    RowTerms<kTileQ> terms[kStages];
    KeyWork<Config> work;
    WarpTiles tiles[Config::kThreads / 32];

    JF_INLINE bool describe(const BackwardParams& params) {
      return work.describe(params, work.order(params, resident_blocks())[blockIdx.x]);
    }
  };

  const BackwardParams& params;
  Shared& shared;
  const KeyWork<Config>& work = shared.work;
  Fragment<greater(Config::kKeyChannels, 8)> dk[kBands] = {};
  Fragment<greater(Config::kValueChannels, 8)> dv[kBands] = {};

  static JF_INLINE int warp_row(int band) { return 16 * (warp_index() * kBands + band); }
  JF_INLINE int first_key(int band) const { return work.first_key() + warp_row(band); }

  JF_INLINE QueryTileScratch<Config> scratch(TileVisit visit) const {
    return {params.scratch,
            work.scratch_index(params.problem, work.first_head + visit.head, visit.tile)};
  }

  template <class Source>
  JF_INLINE Source keys(const Tensor& tensor, const Sharing& sharing) const {
    return Source::of_keys(tensor, sharing.entry(work.batch), work.kv_head, work.example.sequence,
                           work.first_key());
  }

  template <class Source>
  JF_INLINE Source queries(const Tensor& tensor, TileVisit visit) const {
    return Source::of_queries(tensor, work.batch, work.first_head + visit.head,
                              work.example.sequence, visit.tile * kTileQ);
  }

  JF_INLINE void load(TileVisit visit, u32 stage) {
    shared.q.start_load(stage, queries<Keys>(params.q, visit));
    shared.d_out.start_load(stage, queries<Values>(params.d_out, visit));
    constexpr int kCopies = sizeof shared.terms[0] / sizeof(uint4);
    static_assert(kCopies <= Config::kThreads);
    if (threadIdx.x >= kCopies) return;
    start_copy(shared_address(shared.terms + stage) + threadIdx.x * sizeof(uint4),
               reinterpret_cast<const uint4*>(scratch(visit).terms()) + threadIdx.x);
  }

  template <class K, class V>
  JF_INLINE void add_queries(const K& k, const V& v, TileVisit visit, TileNote note, u32 stage) {
    const auto q = shared.q.operand(stage, queries<Keys>(params.q, visit));
    const auto d_out = shared.d_out.operand(stage, queries<Values>(params.d_out, visit));
    const TermsOfColumns<kTileQ> terms = {shared.terms[stage]};
    HeadValues head;
    head.load<Config>(params.problem, work.example.example, work.first_head + visit.head);

    Fragment<kTileQ> scores[kBands], d_scores[kBands];
    PackedFragment<Element, kTileQ> probs[kBands], packed_d_scores[kBands];
    multiply<Element, Config::kHeadDim>(scores, k, q);
    if constexpr (kFindsDk) multiply<Element, Config::kValueDim>(d_scores, v, d_out);
    JF_UNROLL for (int band = 0; band < kBands; ++band) {
      const BandScorer<Config, true, kTileQ> scorer(params.problem, work.example, head, note,
                                                    {visit.tile * kTileQ, first_key(band)},
                                                    scores[band]);
      to_probabilities(scores[band], scorer.factor(), terms);
      if constexpr (kFindsDk) {
        scorer.to_score_gradients(d_scores[band], scores[band], terms);
        if constexpr (Config::kFindsSlopes)
          scratch(visit).add_slope_sum(scorer.slope_gradient(d_scores[band]), warp_index());
        scorer.to_product_gradients(d_scores[band]);
        packed_d_scores[band].pack(d_scores[band]);
      }
      if constexpr (Config::kFindsDq)
        shared.exchange.store(stage, packed_d_scores[band], warp_row(band));
      scorer.drop(scores[band]);
      probs[band].pack(scores[band]);
    }
    if constexpr (kFindsDv) add_weighted<Element, Config::kFirstValueChannel>(dv, probs, d_out);
    if constexpr (kFindsDk) add_weighted<Element, Config::kFirstKeyChannel>(dk, packed_d_scores, q);
  }

  template <class Sums>
  JF_INLINE void write(Sums (&sums)[kBands], const Tensor& to, int first_channel, float factor) {
    JF_UNROLL for (int band = 0; band < kBands; ++band) {
      sums[band].scale(factor);
      store_tokens(sums[band], work.rows(to).from_channel(first_channel), first_key(band));
    }
  }

  JF_INLINE void run() {
    const Problem& problem = params.problem;
    const auto k = keep(shared.k, keys<Keys>(params.k, problem.key_sharing));
    const auto v = keep(shared.v, keys<Values>(params.v, problem.value_sharing));
    WarpTiles& own = shared.tiles[warp_index()];
    if (lane_index() == 0) {
      own = WarpTiles::of(work.example.sequence.band.transposed(),
                          {first_key(0), first_key(kBands)}, kTileQ);
      if (Config::kFindsDq) own.seen = work.query_tiles.tiles;  // dq reads every warp's d_scores
    }
    stream(
        work.query_tiles, own, [&](TileVisit visit, u32 stage) { load(visit, stage); },
        [&](TileVisit visit, TileNote note, u32 stage) {
          if constexpr (Config::kFindsDq) {
            if (threadIdx.x == 0) shared.exchange.scratch_indices[stage] = scratch(visit).index;
          }
          add_queries(k, v, visit, note, stage);
        },
        [&](u32 stage) {
          if constexpr (Config::kFindsDq)
            shared.exchange.add_dq(stage, shared.k.operand(0, {}), params.scratch);
        });
    if (kFindsDk) write(dk, params.dk, Config::kFirstKeyChannel, work.example.scale);
    if (kFindsDv) write(dv, params.dv, Config::kFirstValueChannel, problem.dropout_gain);
  }
};

template <class Config>
JF_INLINE void backward(const BackwardParams& params) {
  auto& shared = shared_storage<Config, typename KeyBlock<Config>::Shared>();
  if (!describe(shared, params)) return;
  KeyBlock<Config>{params, shared}.run();
}

}  // namespace jaxflash::sm80
