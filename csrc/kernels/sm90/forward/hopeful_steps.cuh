// Steps of forward.cuh that do not look for a larger maximum before the exponentials. The sums of
// the weights show whether there was one, and the softmax then starts again from the scores.
//
// That costs more than looking. So a warp does look after a step that raised its maximum. It also
// looks for a sink among a sequence's first keys, which start or cut an item's last tile.
//
// Warps may differ in all this, but those of a group must meet the same products and waits.
#pragma once

#include "sm90/forward/group.cuh"

namespace jaxflash::sm90 {

template <class Config, class Consumer>
struct HopefulSteps {
  using Group = ForwardGroup<Config>;
  using Softmax = decltype(Group::softmax);
  using Exponent = typename Softmax::Exponent;
  using TileScorer = Scorer<Config, false, Config::kTileKv>;
  // Of each thread's, found while the product with the values still runs.
  static constexpr int kEarlyWeights = Group::kChannels > 96 ? Config::kTileKv * 3 / 16 : 0;
  static constexpr int kSinkKeys = 16;

  Consumer& consumer;
  Group& group = consumer.group;
  bool is_calm;  // the maximum may lag, and nothing suggests that it will rise

  JF_INLINE void begin_item() { is_calm = max_may_lag(); }

  // Up to the first that has more to do at its end, so that the others take few branches.
  JF_INLINE void take_some() {
    auto& softmax = group.softmax;
#pragma unroll 1
    for (;; ++group.step) {
      consumer.start_both();
      const TileScorer unprepared(group.params.problem, group.scale, group.note);
      const PerRow factor = unprepared.factor();
      Exponent exponent(factor, softmax.max);
      const bool is_last = group.note.is_last();
      bool hopes = is_calm && !(is_last && group.note.is_partial());
      const bool has_more_to_do = !hopes | is_last | !unprepared.has_scores_already();
      group.template await_scores<1>();
      if (kEarlyWeights == 0) consumer.await_values();
      if (has_more_to_do) {
        auto scorer = group.template prepared_scorer<Config::kTileKv>();
        group.to_scores(scorer, group.scores);
        if (hopes && is_last)
          hopes = max_may_stay(group.scores.template part<kSinkKeys>(0), factor);
        if (!hopes) {
          is_calm = max_may_stay(group.scores, factor);
          if (!is_calm) exponent = raise_max(factor);
        }
      }
      const PerRow sums = weigh(exponent);
      softmax.track_peaks(group.scores, factor);
      const bool fits =
          __all_sync(kAllLanes, softmax.is_within_slack(sums) & softmax.knows_peaks());
      const bool settles = group.fine.count_step();
      if (hopes & fits & !settles & !is_last) {
        softmax.add(sums);
        continue;
      }
      if (hopes & !fits) {
        softmax.exponentiate(group.scores, raise_max(factor));
        group.probs.pack(group.scores);
        is_calm = false;
      } else {
        softmax.add(sums);
      }
      // Rows often meet their first keys in a partial tile, which says nothing about the next.
      if (!is_calm) group.shrink_output(), is_calm = max_may_lag() && group.note.is_partial();
      if (settles) group.fine.settle(group.out, group.settled);
      return;
    }
  }

 private:
  JF_INLINE bool max_may_lag() const {
    const auto may_lag = [&](int r) { return group.softmax.may_lag(r, Softmax::kSlackOfSums); };
    return __all_sync(kAllLanes, may_lag(0) & may_lag(1));
  }

  template <int kCols>
  JF_INLINE bool max_may_stay(const Fragment<kCols>& scores, PerRow factor) {
    return __all_sync(kAllLanes, group.softmax.template max_may_stay<true>(scores, factor));
  }

  JF_INLINE Exponent raise_max(PerRow factor) {
    return group.softmax.template raise_max<TileScorer::kHasNoOptions>(group.scores, factor);
  }

  // Fills probs, once the last product with values is done, and leaves the scores as they are.
  JF_INLINE PerRow weigh(Exponent exponent) {
    auto weights = group.scores;
    const PerRow sums = group.softmax.powers(weights, exponent, [&](int i, PerRow so_far) {
      if (i == 0 || i != kEarlyWeights) return;
      // Never true, but without it ptxas would wait before all the exponentials.
      const bool is_denormal = (__float_as_uint(so_far[0]) | __float_as_uint(so_far[1])) == 1;
      group.shared.v_ring.release(0, is_denormal);
      consumer.await_values();
    });
    group.probs.pack(weights);
    return sums;
  }
};

}  // namespace jaxflash::sm90
