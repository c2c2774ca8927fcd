// The backward step where one tile holds every key, as in cross-attention to a short prompt. Each
// group owns 64 queries and sees their whole rows, so it needs neither the forward's output nor a
// sum in global memory:
//
//   delta = sum(probs * d_probs)      dq = d_scores k
//
// The groups divide dk and dv as panel_group.cuh says.
#pragma once

#include "core/store.cuh"
#include "math/row_rounding.cuh"
#include "sm90/backward/panel_group.cuh"

namespace jaxflash::sm90 {

template <class Config, int kGroup>
struct FewKeysGroup : PanelGroup<Config, kGroup> {
  static constexpr int kTileKv = Config::kTileKv, kHeadDim = Config::kHeadDim;
  static_assert(Config::kTileQ == 64 * kBackwardGroups<Config> && Config::kFindsDq &&
                !Config::kSumsDq);
  static_assert(!Config::kHasDropout && !Config::kFindsSlopes);

  // Returns whether this was the keys' last step.
  JF_INLINE bool run(const BackwardWork<Config>& work) {
    auto& shared = this->shared;
    const u32 count = this->count;
    shared.q_ring.wait(count);
    BackwardStep<Config, PanelShared<Config>, false, kTileKv> step = {
        this->params, shared, work, count, this->warp, {16 * this->warp, 0}};
    TermsOfRows terms(shared.terms[shared.q_ring.stage(count)], step.within.query);
    Fragment<kTileKv> probs, d_scores;
    this->share_probabilities(step, terms, probs, d_scores);

    const float sink = sink_of(this->params.problem, work.example.example, step.head);
    step.gradient.subtract_delta(terms, probs, d_scores, sink);
    step.find_gradients(d_scores, probs, terms);
    keep_row_sums<typename Config::Element>(d_scores, probs);
    auto packed = this->share_gradients(step, d_scores);

    Fragment<kHeadDim> dq;
    start_product<kTileKv, kOverwrite>(dq, packed, shared.k[0].summed_along_rows());
    shared.turns.wait(count);
    await_products<0>(dq, packed);
    shared.k_ring.release(0, step.tile.is_last());
    this->add_shared([&] {
      const DqTarget<Config>& target = shared.turns.target(count);
      if (Config::kAppliesScale) dq.scale(target.scale);
      store_tokens(dq, target.rows, target.first_query + step.within.query);
      shared.turns.end(count);
    });
    return step.tile.is_last();
  }

  // Each group has one panel.
  JF_INLINE bool join(Run run) {
    return join_runs<Config::kItemRuns>(this->params.scratch.divided, run, this->warp,
                                        kGroup == 0 ? this->dv.panels[0] : this->dk.panels[0]);
  }
};

struct FewKeysStep : PanelStep {
  template <class Config, int kGroup>
  using Group = FewKeysGroup<Config, kGroup>;
};

}  // namespace jaxflash::sm90
