// Portable dq, for one tile of queries:
//
//   probs = exp(q k^T - lse)      d_scores = probs * (d_out v^T - delta)      dq += d_scores k
//
// A launch writes Config::kChannels of its channels, as many as the registers hold.
#pragma once

#include "core/store.cuh"
#include "math/gradient_step.cuh"
#include "math/row_rounding.cuh"
#include "math/warp_bias.cuh"
#include "sm80/query_stream.cuh"
#include "work/backward_scratch.cuh"

namespace jaxflash::sm80 {

template <class Config>
JF_INLINE void query_gradient(const QueryGradientParams& params) {
  using Element = typename Config::Element;
  using Stream = QueryStream<Config>;
  using Queries = typename Stream::template Queries<Config::kHeadDim>;
  using Values = typename Stream::template Queries<Config::kValueDim>;
  constexpr int kTileKv = Config::kTileKv, kBands = Stream::kBands;
  constexpr int kFirst = Config::kFirstChannel;
  // The other types round more finely. Keys in global memory leave no registers for it.
  constexpr bool kKeepsRests = kIsSame<Element, Bfloat16> && Config::kStreamedHome == kInShared;
  struct Shared {
    Stages<Config, Queries, Config::kTileQ, 1, Config::kKeptHome> q;
    Stages<Config, Values, Config::kTileQ, 1, Config::kKeptHome> d_out;
    Stream keys;
  };
  Shared& shared = shared_storage<Config, Shared>();
  if (!describe(shared.keys, params)) return;
  const QueryWork<Config>& work = shared.keys.work;
  const auto q = keep(shared.q, shared.keys.template queries<Config::kHeadDim>(params.q));
  const auto d_out =
      keep(shared.d_out, shared.keys.template queries<Config::kValueDim>(params.d_out));
  const auto scratch = [&](int band) {
    return WarpScratch<Config>(params.scratch, params.problem, work.batch, work.example,
                               work.head.head, shared.keys.first_row(band));
  };

  TermsOfRows terms[kBands];
  JF_UNROLL for (int band = 0; band < kBands; ++band)
    terms[band] = scratch(band).terms();
  Fragment<Config::kChannels> dq[kBands] = {};
  float d_slope[kBands] = {};
  shared.keys.for_each([&](TileNote note, const auto& k, const auto& v, auto) {
    Fragment<kTileKv> scores[kBands], d_scores[kBands];
    Weights<Element, kTileKv, kBands> packed;
    multiply<Element, Config::kHeadDim>(scores, q, k);
    multiply<Element, Config::kValueDim>(d_scores, d_out, v);
    bool is_peaked = false;
    JF_UNROLL for (int band = 0; band < kBands; ++band) {
      const TilePlace first = {shared.keys.first_row(band), note.tile() * kTileKv};
      GradientStep<Config, false, kTileKv> step(params.problem, work.example.scale, note);
      step.prepare(work.example, work.head, first);
      step.to_probabilities(
          scores[band],
          warp_bias<Config, false>(params.problem, work.example.example, work.head.head, first),
          terms[band]);
      step.to_product_gradients(d_scores[band], scores[band], terms[band],
                                [&total = d_slope[band]](float sum) { total += sum; });
      is_peaked |= kKeepsRests && has_peak(scores[band]);
    }
    if constexpr (kKeepsRests) {
      if (is_peaked) {
        JF_UNROLL for (int band = 0; band < kBands; ++band) {
          packed.pack(band, d_scores[band]);
          packed.pack(band, rounding_rests(d_scores[band], packed.in_registers[band]));
        }
        packed.template add_to<kFirst>(dq, k);
      }
    }
    JF_UNROLL for (int band = 0; band < kBands; ++band)
      packed.pack(band, d_scores[band]);
    packed.template add_to<kFirst>(dq, k);
  });

  const auto rows = work.template rows<typename Config::QueryGradient>(params.dq);
  JF_UNROLL for (int band = 0; band < kBands; ++band) {
    if (Config::kFindsSlopes) scratch(band).write_slope_sum(d_slope[band]);
    if (Config::kAppliesScale) dq[band].scale(work.example.scale);
    store_tokens(dq[band], rows.from_channel(kFirst), shared.keys.first_row(band));
  }
}

}  // namespace jaxflash::sm80
