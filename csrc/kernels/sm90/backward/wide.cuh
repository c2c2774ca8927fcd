// The backward step for heads so wide that one group cannot hold 64 keys' dk and dv.
//
// Each group computes the scores of half the keys:
//   scores = q k^T            d_probs = d_out v^T
// They divide dk and dv as panel_group.cuh says, and with Config::kFindsDq, dq as dq_share.cuh
// says. Otherwise query_gradient.cuh finds that.
#pragma once

#include "sm90/backward/dq_share.cuh"
#include "sm90/backward/panel_group.cuh"

namespace jaxflash::sm90 {

template <class Config, int kGroup>
struct WideGroup : PanelGroup<Config, kGroup> {
  static constexpr int kOwnKeys = Config::kTileKv / 2;
  static_assert(Config::kTileQ == 64 && !Config::kFindsSlopes);

  // Returns whether this was the keys' last step.
  JF_INLINE bool run(const BackwardWork<Config>& work) {
    auto& shared = this->shared;
    shared.q_ring.wait(this->count);
    BackwardStep<Config, PanelShared<Config>, false, kOwnKeys> step = {
        this->params, shared, work, this->count, this->warp, {this->warp_row, kGroup * kOwnKeys}};
    const TermsOfRows terms(shared.terms[shared.q_ring.stage(this->count)], this->warp_row);
    Fragment<kOwnKeys> probs, d_scores;
    this->share_probabilities(step, terms, probs, d_scores);
    step.find_gradients(d_scores, probs, terms);
    this->share_gradients(step, d_scores);
    if constexpr (Config::kFindsDq) {
      add_shared_and_dq(step.tile.is_last());
    } else {
      this->add_shared([] {});
    }
    return step.tile.is_last();
  }

  // dq's product goes first, so that dv's hide its additions.
  JF_INLINE void add_shared_and_dq(bool is_last) {
    constexpr int kOthers = decltype(this->dv)::kCount;
    auto& shared = this->shared;
    const u32 step = this->count;
    DqShare<Config> share = {this->params.scratch, this->warp};
    shared.turns.wait(step);
    const Turn turn = shared.turns[step];
    const bool writes = !Config::kSumsDq || turn.is_last;
    float4* const sums = share.first.sums(turn);
    const auto d_scores = [&](int query) {
      return shared.exchange_of(step).d_scores.summed_along_columns(query);
    };
    const auto add = [&] {
      await_products<kOthers>(share);
      shared.k_ring.release(0, is_last);
      if (!writes) share.add(turn, sums), shared.turns.end(step);
    };
    this->add_shared(add, [&] { share.start(d_scores, shared.k[0]); });
    if (writes) share.write(turn, shared.turns, step), shared.turns.end(step);
  }
};

struct WideStep : PanelStep {
  template <class Config, int kGroup>
  using Group = WideGroup<Config, kGroup>;
};

}  // namespace jaxflash::sm90
