// The backward step for heads so wide that one group cannot hold 64 keys' dk and dv, in calls that
// relay.cuh does not take.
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
    const bool is_last = share_scores(work);
    this->add_shared([] {});
    return is_last;
  }

 protected:
  JF_INLINE bool share_scores(const BackwardWork<Config>& work) {
    auto& shared = this->shared;
    shared.q_ring.wait(this->count);
    BackwardStep<Config, PanelShared<Config>, false, kOwnKeys> step = {
        this->params, shared, work, this->count, this->warp, {this->warp_row, kGroup * kOwnKeys}};
    const TermsOfRows terms(shared.terms[shared.q_ring.stage(this->count)], this->warp_row);
    Fragment<kOwnKeys> probs, d_scores;
    this->share_probabilities(step, terms, probs, d_scores);
    step.find_gradients(d_scores, probs, terms);
    this->share_gradients(step, d_scores);
    return step.tile.is_last();
  }
};

// Adding to dq takes longer than dv's and dk's products. So the additions of its third panel wait
// until the groups meet in the next step, when shared memory is idle.
template <class Config, int kGroup>
struct WideGroupWithDq : WideGroup<Config, kGroup> {
  static constexpr Turn kNothingOwed = {0, false, true};  // as a last turn writes at once

  DqShare<Config> share = {this->params.scratch, this->warp};
  Turn owed = kNothingOwed;

  JF_INLINE bool run(const BackwardWork<Config>& work) {
    const bool is_last = this->share_scores(work);
    add_owed();
    add_shared_and_dq(is_last);
    return is_last;
  }

  JF_INLINE void end_item() { add_owed(), owed = kNothingOwed; }

 private:
  JF_INLINE void add_owed() {
    share.third.add(share.of_third(share.additions(owed)));
    this->shared.turns.end(this->count - 1, !share.writes(owed));
  }

  // The first two panels' product goes first, and its additions are spread over all that follow.
  JF_INLINE void add_shared_and_dq(bool is_last) {
    static_assert(DqShare<Config>::kHasThird);
    constexpr int kLead = 3;  // instructions of dv, which run while it waits for that product
    constexpr int kParts = 4 * (decltype(this->dv)::kCount + decltype(this->dk)::kCount) - kLead;
    auto& shared = this->shared;
    const u32 step = this->count++;
    shared.turns.wait(step);
    const Turn turn = shared.turns[step];
    const Additions to = share.additions(turn);
    const auto& exchange = shared.exchange_of(step);
    const auto d_scores = [&](int query) { return exchange.d_scores.summed_along_columns(query); };

    shared.exchange_ring.wait(step);
    begin_products(this->dv, this->dk);
    share.first.issue(d_scores, shared.k[0]);
    commit_products();
    int part = -kLead;
    const auto add = [&](int, int) {
      if (part == 0) await_earlier_products(share.first.dq);
      if (part >= 0 && part < kParts) share.first.add(to, part, kParts), begin_products();
      ++part;
    };
    this->dv.template issue<64>(shared.gradients(step), exchange.probs, add);
    this->dk.template issue<64>(shared.queries(step), exchange.d_scores, add);
    share.third.issue(d_scores, shared.k[0]);
    commit_products();

    await_products<0>(this->dv, this->dk, share.third.dq);
    shared.k_ring.release(0, is_last);
    owed = turn;
    shared.d_out_ring.release(step);
    shared.q_ring.release(step);
    if (share.writes(turn)) share.write(turn, shared.turns, step), shared.turns.end(step);
  }
};

struct WideStep : PanelStep {
  template <class Config, int kGroup>
  using Group =
      Choose<Config::kFindsDq, WideGroupWithDq<Config, kGroup>, WideGroup<Config, kGroup>>;
};

}  // namespace jaxflash::sm90
