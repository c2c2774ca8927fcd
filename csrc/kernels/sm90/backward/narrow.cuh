// The backward step for heads so narrow that each group can own 64 keys and all their channels.
//
// Scores are computed transposed, so that probs and d_scores are left operands in registers:
//   scores^T = k q^T          d_probs^T = v d_out^T
//   dv += probs^T d_out       dk += d_scores^T q
// The groups take turns at the arithmetic between the two lines, so group 0 runs half a step ahead,
// and one's products keep the tensor cores busy meanwhile.
//
// dq sums over both groups' keys, so d_scores goes through shared memory. The groups compute it a
// step late, and so wait neither for each other nor for a fence, which the first turn warp makes.
// Without Config::kFindsDq, dq is left to query_gradient.cuh.
//
// A product of two operands in shared memory takes all its bandwidth, and other accesses wait. So
// with Config::kHoldsTerms, a group makes none between its two runs of products. It reads the terms
// before the first. In the second, it reads dq's turn and stores d_scores under dv's product, and
// adds to dq under dk's.
#pragma once

#include "core/store.cuh"
#include "sm90/backward/dq_share.cuh"
#include "sm90/backward/step.cuh"

namespace jaxflash::sm90 {

template <class Config, bool kIsNeeded = Config::kFindsDq>
struct NarrowExchange : AmongAllWarps<Config>,
                        MatrixTile<typename Config::Element, Config::kTileKv, Config::kTileQ> {};
template <class Config>
struct NarrowExchange<Config, false> : AmongAllWarps<Config> {};

template <class Config>
using NarrowShared = BackwardShared<Config, NarrowExchange<Config>>;

template <class Config>
struct NarrowGroup {
  static constexpr int kTileQ = Config::kTileQ;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  static_assert(Config::kTileKv == 64 * kBackwardGroups<Config>);
  // Past 64 channels the products set the speed, and the groups' arithmetic may overlap a little.
  static constexpr bool kPassesEarly = Config::kFindsDq && kHeadDim > 64;
  // Wider heads have registers for dq only once dv is done with the weights.
  static constexpr bool kEndsDvFirst = Config::kFindsDq && kHeadDim > 2 * kPanelCols;
  static constexpr bool kStoresLate = Config::kHoldsTerms && !kEndsDvFirst;
  static_assert(!(Config::kHoldsTerms && Config::kHasDropout), "which comes before delta");
  using Step = BackwardStep<Config, NarrowShared<Config>, true, kTileQ>;
  using Packed = PackedFragment<typename Config::Element, kTileQ>;
  using Terms = Choose<Config::kHoldsTerms, HeldTerms<kTileQ>, TermsOfColumns<kTileQ>>;

  const BackwardParams& params;
  NarrowShared<Config>& shared;
  const int warp;
  const Turns<kBackwardGroups<Config>> turns = {warp / kGroupWarps};
  u32 count = 0, key_use = 0;  // steps and key tiles before the present ones
  u32 first_step = 0;          // of the present item
  float owed_slope = 0.f;      // of the step before
  Fragment<kHeadDim> dk;
  Fragment<kValueDim> dv;

  JF_INLINE void start() { turns.start(); }
  JF_INLINE void clear() { dk.clear(), dv.clear(), first_step = count; }

  static_assert(Config::kOutStages == 2, "a step waits for the next one's before it frees its own");
  JF_INLINE void await_queries(u32 step) {
    shared.q_ring.wait(step);
    shared.d_out_ring.wait(step);
  }

  JF_INLINE void find_scores(Step& step, Packed& probs, Packed& packed_d_scores) {
    Terms terms = {shared.terms[shared.q_ring.stage(count)]};
    Fragment<kTileQ> scores, d_scores;
    if constexpr (Config::kHoldsTerms)
      terms.start_from_delta(d_scores), terms.hold_offsets(), pin(d_scores);
    start_product<kHeadDim, kOverwrite>(scores,
                                        shared.keys(key_use).summed_along_columns(64 * turns.group),
                                        shared.queries(count).summed_along_columns());
    follow_with_product<kValueDim, Config::kHoldsTerms ? kAdd : kOverwrite>(
        d_scores, shared.v[0].summed_along_columns(64 * turns.group),
        shared.gradients(count).summed_along_columns());
    step.prepare();

    await_products<1>(scores);
    turns.wait();
    if (!Config::kFindsDq) shared.k_ring.release(key_use, step.tile.is_last());
    step.find_probabilities(scores, terms);
    pin(scores);

    await_products<0>(d_scores);
    shared.v_ring.release(0, step.tile.is_last());
    if (kPassesEarly) turns.pass();
    step.find_gradients(d_scores, scores, terms);
    step.gradient.drop(scores);
    probs.pack(scores);
    packed_d_scores.pack(d_scores);
  }

  // Returns whether this was the keys' last step.
  JF_INLINE bool run(const BackwardWork<Config>& work) {
    const bool is_first = count == first_step;
    if (is_first) await_queries(count);
    Step step = {params, shared, work, count, warp, {0, 16 * warp}};
    Packed probs, d_scores;
    find_scores(step, probs, d_scores);
    const auto issue_dv = [&](auto before) {
      issue_product<kTileQ, kAdd>(dv, probs, shared.gradients(count).summed_along_rows(), before);
    };
    const auto issue_dk = [&](auto before) {
      issue_product<kTileQ, kAdd>(dk, d_scores, shared.queries(count).summed_along_rows(), before);
    };
    const auto end_step = [&] {
      if (!step.tile.is_last()) await_queries(count + 1);
      await_products<0>(dv, dk, d_scores);
      if (!kEndsDvFirst) pin(probs);
      shared.d_out_ring.release(count);
      shared.q_ring.release(count);
    };

    if constexpr (Config::kFindsDq) {
      const auto store = [&] { shared.exchange_of(count).store(d_scores, 16 * warp, 0); };
      const auto exchange = [&] {
        store();
        shared.announce_exchange(count);
      };
      const auto acquire = [&] {
        // With a third buffer, the turns show that the other group is done with this one.
        if (Config::kExchanges == 2) shared.exchange_ring.acquire(count);
      };
      if (kEndsDvFirst) begin_products(dv, probs), issue_dv(DoNothing{}), commit_products();
      if (!kStoresLate) acquire(), exchange();
      // Never true, but without it ptxas puts the packing off until dq needs those registers.
      if (kStoresLate && gridDim.y == 0) store();
      if (!kPassesEarly) turns.pass();
      if (kEndsDvFirst) await_products<0>(dv, probs);
      const auto issue_others = [&](auto read_turn, auto before_last) {
        if (kStoresLate) acquire();
        if (!kEndsDvFirst) pin(dv), pin(probs);
        begin_products(dk, d_scores);
        if (!kEndsDvFirst) {
          issue_dv([&](int number, int) {
            if (kStoresLate && number == 2) read_turn(), exchange();
          });
        }
        issue_dk([&](int number, int count) {
          if (number == count - 1) before_last();
        });
      };
      add_late_dq(key_use - is_first, is_first, issue_others, end_step);
      owed_slope = step.d_slope;
    } else {
      begin_products(dv, dk, probs, d_scores);
      issue_dv(DoNothing{}), commit_products();
      turns.pass();
      issue_dk(DoNothing{}), commit_products();
      end_step();
    }
    ++count;
    return step.tile.is_last();
  }

  JF_INLINE bool join(Run run) {
    return join_runs<Config::kItemRuns>(params.scratch.divided, run, warp, dk, dv);
  }

  template <class T>
  JF_INLINE void write(Rows<T> dk_rows, Rows<T> dv_rows, int first_key, float scale, float gain) {
    if (Config::kHasDropout) dv.scale(gain);
    store_tokens_by_fours(dv, dv_rows, first_key + 16 * warp);
    dk.scale(scale);
    store_tokens_by_fours(dk, dk_rows, first_key + 16 * warp);
  }

  JF_INLINE void end_item() {
    if (Config::kKeyStages == 1) add_last_dq();  // or the next keys could not load
  }

  JF_INLINE void finish() {
    if (Config::kKeyStages > 1) add_last_dq();
  }

 private:
  JF_INLINE bool owes_dq() const { return count != (Config::kKeyStages == 1 ? first_step : 0); }

  JF_INLINE void add_last_dq() {
    if constexpr (Config::kFindsDq) {
      if (owes_dq()) add_late_dq(key_use - 1, true, DoNothing{}, DoNothing{});
    }
  }

  // That of the step before, with the keys that it had. Its product goes first, so that the others
  // hide its additions. A branch around it would serialise them all, so it always runs.
  template <class Others, class End>
  JF_INLINE void add_late_dq(u32 keys, bool frees_keys, Others issue_others, End end_others) {
    constexpr bool kIsAlone = kIsSame<Others, DoNothing>;
    const bool is_owed = kIsAlone || owes_dq();
    static_assert(Config::kSlopeSums == kBackwardWarps<Config>);
    const u32 step = count - 1;
    DqShare<Config> share = {params.scratch, warp};
    if (is_owed) meet<kGroupThreads + 32>(exchange_barrier(step, turns.group));
    const auto start = [&] {
      share.start([&](int query) { return shared.exchange_of(step).summed_along_rows(query); },
                  shared.keys(keys));
    };
    Turn turn;
    Additions to;
    const auto read_turn = [&] {
      turn = is_owed || !Config::kFindsSlopes ? shared.turns[step] : Turn{};
      to = share.additions(turn, is_owed);
      asm volatile("" : "+l"(to.sums));  // so the additions can start as soon as the product ends
    };
    if (!Config::kFindsSlopes) start();
    if (kIsAlone || !kStoresLate) read_turn();
    if (Config::kFindsSlopes) start();  // which spills in the other order
    if constexpr (kIsAlone) {
      await_products<0>(share), share.add(to);
    } else if constexpr (kTileQ > 64) {
      issue_others(read_turn, [] {}), await_earlier_products(share), share.add(to);
    } else {  // half before the last instruction, which keeps the tensor cores busy longer
      issue_others(read_turn,
                   [&] { await_earlier_products(share), share.add(to, 0, 2), begin_products(); });
      commit_products(), share.add(to, 1, 2);
    }
    const bool writes = share.writes(turn);
    if (is_owed) {
      if (Config::kExchanges == 2) shared.exchange_ring.release(step);
      shared.k_ring.release(keys, frees_keys);
      if (Config::kFindsSlopes)
        QueryTileScratch<Config>{params.scratch, turn.scratch_index}.add_slope_sum(owed_slope,
                                                                                   warp);
      if (!writes) shared.turns.end(step);
    }
    end_others();  // which frees registers for loading all the sums at once
    if (is_owed && writes) share.write(turn, shared.turns, step), shared.turns.end(step);
  }
};

struct NarrowStep {
  static constexpr bool kGroupsDiffer = false, kLeavesFence = true;
  template <class Config>
  using Shared = NarrowShared<Config>;
  template <class Config, int>
  using Group = NarrowGroup<Config>;
};

}  // namespace jaxflash::sm90
