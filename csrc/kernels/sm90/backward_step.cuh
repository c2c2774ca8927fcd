// What both shapes of the Hopper backward kernel do alike with one tile of keys and one of queries.
#pragma once

#include "sm90/backward_pipeline.cuh"

namespace jaxflash::sm90 {

// A warp has 16 x kCols scores, which start at `within` in the tile.
template <class Config, class Shared, bool kTransposed, int kCols>
struct BackwardStep {
  const BackwardParams& params;
  Shared& shared;
  const BackwardWork<Config>& work;
  const u32 count;  // steps before this one; the caller has waited for its queries
  const int warp;
  const TilePlace within;

  // Once a warp has sent its exchange, the others may free the stage that holds this.
  const StepNote& note = shared.notes[shared.q_ring.stage(count)];
  const int head = note.head.head;
  const TileNote tile = {uniform(note.tile.bits)};
  const QueryTileScratch<Config> scratch = {params.scratch, note.scratch_index};
  Scorer<Config, kTransposed, kCols> scorer = {params.problem, work.example.scale, tile};
  float d_slope;

  JF_INLINE int first_query() const { return tile.tile() * Config::kTileQ; }

  JF_INLINE void prepare() {
    scorer.prepare(work.example, note.head,
                   {first_query() + within.query, work.first_key() + within.key});
  }

  template <class Terms>
  JF_INLINE void find_probabilities(Fragment<kCols>& products, const Terms& terms) {
    scorer.to_scores(
        products, shared.bias.template read<kTransposed, kCols>(shared.bias_ring, count, within));
    shared.bias.release(shared.bias_ring, count);
    to_probabilities(products, scorer.factor(), terms);
  }

  template <class Terms>
  JF_INLINE void find_gradients(Fragment<kCols>& d_probs, const Fragment<kCols>& probs,
                                const Terms& terms) {
    scorer.to_score_gradients(d_probs, probs, terms, params.array_sums,
                              params.problem.head_index(work.batch, head));
    if constexpr (Config::kFindsSlopes) d_slope = scorer.slope_gradient(d_probs);
    scorer.to_product_gradients(d_probs);
  }

  JF_INLINE void begin_turn() const {
    if (Config::kOrdersDq) shared.turns.begin(count);
  }

  // The fragment's rows are channels and its columns are queries.
  template <int kQueries>
  JF_INLINE void add_dq(Fragment<kQueries>& dq, int first_channel, int first) const {
    if constexpr (Config::kSumsDq) {
      if (Config::kHeadDim % kPanelCols == 0 || first_channel < Config::kHeadDim)
        scratch.add(dq, first_channel, first);
    } else {
      Fragment<kQueries> scaled = dq;
      if (Config::kAppliesScale) scaled.scale(work.example.scale);
      const auto rows = params.dq.rows<typename Config::QueryGradient>(work.batch, head, 0,
                                                                       params.problem.query_rows);
      store_channels<Config::kHeadDim>(scaled, rows, first_query() + first, first_channel);
    }
  }

  JF_INLINE void end_turn() const {
    static_assert(Config::kSlopeSums == kBackwardWarps);
    if (Config::kFindsSlopes) scratch.add_slope_sum(d_slope, warp);
    if (Config::kOrdersDq) shared.turns.end(count);
  }
};

}  // namespace jaxflash::sm90
