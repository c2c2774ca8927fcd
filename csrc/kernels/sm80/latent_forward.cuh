// Forward pass for latent attention with at most 16 rows: out = softmax(q k^T) v, where v is the
// first channels of k. Memory bounds it, and wgmma would spend its time on 48 rows of padding.
//
// Teams of four warps take alternate tiles of keys, and join their results at the end. Each warp
// has a quarter of the channels. It finds their part of the scores, adds up its team's parts, and
// sums its own channels of the output. So 8-bit keys are never stored wider.
//
// A tile takes one barrier, which also shows that the next tile has landed and the last is free.
// A remainder lacks the corrections of fine_output.cuh, so it serves only the gradient of sinks.
#pragma once

#include "math/warp_bias.cuh"
#include "sm80/latent/early_keys.cuh"
#include "sm80/latent/key_slice.cuh"
#include "sm80/latent/pace.cuh"
#include "sm80/latent/sweep.cuh"
#include "work/query_work.cuh"
#include "work/share.cuh"

namespace jaxflash::sm80 {

// Described side by side, since each takes several trips to memory.
constexpr int kItemsAtOnce = 4;

template <class Config>
struct LatentWarp {
  using Element = typename Config::Element;
  using Slice = KeySlice<Config>;
  using Work = QueryWork<Config>;
  static constexpr int kTeams = Config::kThreads / 32 / kTeamWarps, kDepth = Config::kKeyStages;
  static constexpr int kKeys = Slice::kKeys, kChannels = Slice::kChannels;
  static constexpr int kWritten = kChannels / kTeams;  // of those, by each team
  static_assert(Config::kTileQ == 16 && !Config::kHasDropout);
  static_assert(kDepth >= 3 && kTeams <= 2);

  struct Result {
    float4 out[kWritten / 8][32];
    float2 stats[16];  // each row's maximum and sum
  };
  struct Team {
    union {
      Slice stages[kDepth][kTeamWarps];
      struct {
        Slice first_stages[kDepth - 1][kTeamWarps];
        typename Slice::CopiedQueries queries;
      } start;
      Result results[kTeamWarps];
    };
    float4 scores[2][kTeamWarps][kKeys / 8][32];  // a warp may be a tile ahead of another
    typename Pace<Config>::Reading reading;
  };
  struct Item {
    Work work;
    PagedRows<const typename Config::Cached, Config::kPageSize> pages;
    Rows<const float> scales;
    bool is_used;

    JF_INLINE void describe(const ForwardParams& params, auto item) {
      if (!(is_used = work.describe(params, item))) return;
      pages = work.template pages<const typename Config::Cached>(params.problem, params.k,
                                                                 work.key_entry);
      if (Config::kScalesTokens) scales = work.token_scales(params.key_scales, work.key_entry);
    }
  };
  struct Shared {
    Team teams[kTeams];
    Item items[kItemsAtOnce];
    Share<Config> share;
  };

  const ForwardParams& params;
  Shared& shared;
  const Item& item;
  Pace<Config>& pace;
  const Work& work = item.work;
  const int team = uniform(warp_index() / kTeamWarps), warp = uniform(warp_index() % kTeamWarps);
  // Otherwise the compiler would find its address anew, and slowly, at each use.
  Team& own =
      *static_cast<Team*>(__cvta_shared_to_generic(uniform(shared_address(shared.teams + team))));
  OnlineSoftmax<Element> softmax;
  Fragment<kChannels> out = {};

  // What every step asks is copied from shared memory.
  const decltype(work.key_tiles) key_tiles = work.key_tiles;
  const Span whole_tiles =
      work.example.sequence.band.keys_for_each(work.queries(work.first_row(), 16))
          .whole_tiles(kKeys);

  JF_INLINE TileVisit skip(TileVisit visit, int tiles) const {
    if (!Config::kHasPattern) visit.tile -= tiles;
    JF_UNROLL for (int n = 0; Config::kHasPattern && n < tiles && key_tiles.has(visit); ++n)
      visit = key_tiles.after(visit);
    return visit;
  }

  // Partial results had better stay in L2, and arithmetic bounds 8-bit keys.
  JF_INLINE bool gains_from_sweeps() const {
    return Config::kTakesShare && !Slice::kIsNarrow && uniform(shared.share.cuts_no_tile);
  }

  // Starts the team's tiles in turn. It looks each one up while the one before it loads.
  struct Loader {
    const LatentWarp& owner;
    TileVisit visit;
    int page;
    const decltype(Item::pages) pages = owner.item.pages;
    const Rows<const float> scales = owner.item.scales;
    const bool may_sweep = owner.gains_from_sweeps();

    JF_INLINE int key() const { return visit.tile * kKeys + lane_index() % kKeys; }
    JF_INLINE void look_up() { page = pages.table().page_of(greater(key(), 0)); }

    JF_INLINE void start_next(Slice (&to)[kTeamWarps]) {
      constexpr bool kHasRuns = Config::kPageSize % kKeys == 0 && !Config::kHasDeadKeys;
      const int own_key = key();
      const bool sweeps = may_sweep && is_time_to_sweep();
      int row = pages.table().row(own_key, page);
      const bool exists = owner.key_tiles.has(visit);
      const bool is_run = kHasRuns && pages.has(visit.tile * kKeys + kKeys - 1);
      visit = owner.skip(visit, kTeams), look_up();
      if (exists && is_run) {
        const int first = row - lane_index() % kKeys;
        Slice::template start_load<true>(to, pages.cache, owner.warp, sweeps,
                                         [&](int n) { return first + n; });
      } else if (exists) {
        if (!pages.has(own_key) || !owner.work.live_keys(0).has(own_key)) row = -1;
        Slice::template start_load<false>(to, pages.cache, owner.warp, sweeps,
                                          [&](int n) { return __shfl_sync(kAllLanes, row, n); });
      }
      if (Config::kScalesTokens && exists) to[owner.warp].start_scales(scales, row);
      end_copies();
    }
  };

  JF_INLINE void meet_team() const { meet<32 * kTeamWarps>(1 + team); }

  // In pairs, so that every warp gets the same bits.
  JF_INLINE void add_up_scores(Fragment<kKeys>& scores, u32 step, bool loads_more) const {
    auto& parts = own.scores[step % 2];
    JF_UNROLL for (int n = 0; n < kKeys / 8; ++n)
      parts[warp][n][lane_index()] = scores.four(4 * n);
    await_copies_but<kDepth - 3>();
    if (loads_more) pace.hold_back(own.reading, step);
    meet_team();
    Fragment<kKeys> others;
    JF_UNROLL for (int n = 0; n < kKeys / 8; ++n) {
      scores.add_four(4 * n, parts[warp ^ 1][n][lane_index()]);
      others.set_four(4 * n, parts[warp ^ 2][n][lane_index()]);
      others.add_four(4 * n, parts[warp ^ 3][n][lane_index()]);
    }
    scores += others;
  }

  JF_INLINE void absorb(Fragment<kKeys>& scores, TileVisit visit, PerRow scale) {
    const TilePlace first = {work.first_row(), visit.tile * kKeys};
    const bool is_full = whole_tiles.has(visit.tile);
    Scorer<Config, false, kKeys> scorer(
        params.problem, scale, TileNote::of(visit.tile, false, is_full, visit.pattern_is_full));
    scorer.prepare(work.example, work.head, first);
    scorer.to_scores(scores, warp_bias<Config, false>(params.problem, work.example.example,
                                                      work.head.head, first));
    softmax.template update<Config::kMaxMayLag>(scores, scorer.factor(),
                                                [&] { out.scale(softmax.shrink); });
  }

  JF_INLINE void attend() {
    auto& stages = own.stages;
    TileVisit visit = skip(key_tiles.first(), team);
    Loader loader = {*this, visit};
    loader.look_up();
    own.start.queries.start_load(work.template rows<const Element>(params.q), work.first_row(),
                                 warp);
    softmax.sum = work.first_sum(params.problem);
    const PerRow scale = work.scales(params.problem, work.first_row());
#pragma unroll 1
    for (int stage = 0; stage < kDepth - 1; ++stage) loader.start_next(stages[stage]);
    // Only for racecheck, which loses track of teams that have met unequally often.
    if (team == 1 && key_tiles.count() % 2) meet_team();
    await_copies_but<kDepth - 2>(), meet_team();
    // Any sooner, the merge's blocks would slow this one's start.
    if (Config::kTakesShare) let_next_kernel_start();
    pace.begin_item(Share<Config>::kItemSteps / kTeams);
    const typename Slice::Queries queries(own.start.queries, warp);
#pragma unroll 1
    for (u32 step = 0; key_tiles.has(visit); ++step, visit = skip(visit, kTeams)) {
      const Slice& keys = stages[step % kDepth][warp];
      Fragment<kKeys> scores = keys.score(queries, warp);
      const auto scales = keys.own_scales();
      const bool loads_more = key_tiles.has(loader.visit);
      add_up_scores(scores, step, loads_more);
      if (loads_more) pace.take_step(own.reading, step);
      loader.start_next(stages[(step + kDepth - 1) % kDepth]);
      scales.apply(scores);
      absorb(scores, visit, scale);
      scales.apply(scores);
      PackedFragment<Element, kKeys> probs;
      probs.pack(scores);
      keys.add_values(out, probs);
    }
    pace.end_item();
    meet_team();
  }

  // Two teams each write half of the channels, and so trade their sums for the other half.
  JF_INLINE void join_and_write() {
    Fragment<kWritten> kept = out.template part<kWritten>(0);
    if constexpr (kTeams == 2) {
      const Fragment<kWritten> upper = out.template part<kWritten>(1);
      Result& to = own.results[warp];
      JF_UNROLL for (int i = 0; i < kept.kSize; i += 4) {
        to.out[i / 4][lane_index()] = team ? kept.four(i) : upper.four(i);
        kept.set_four(i, team ? upper.four(i) : kept.four(i));
      }
      JF_UNROLL for (int r = 0; r < 2; ++r) {
        const float2 stats = {softmax.max[r], sum_over_row(softmax.sum[r])};
        if (lane_index() % 4 == 0) to.stats[out.row_of_half(r)] = stats;
      }
      __syncthreads();
      add_other_team(kept);
    }
    Slice::finish_values(kept);
    const PerRow factors = work.finish(params, softmax, work.first_row()).factors;
    work.write(params, kept, factors, work.first_row(), warp * kChannels + team * kWritten);
  }

  JF_INLINE void add_other_team(Fragment<kWritten>& kept) {
    const Result& other = shared.teams[1 - team].results[warp];
    const PerRow own_max = softmax.max;
    PerRow of_own, of_other;
    softmax = {};
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = out.row_of_half(r);
      // In one order, since both teams write the statistics.
      for (const Team& each : shared.teams)
        softmax.join(r, each.results[warp].stats[row].x, each.results[warp].stats[row].y, 0.f);
      of_own[r] = fast_exp2((own_max[r] - softmax.max[r]) * kLog2E);
      of_other[r] = fast_exp2((other.stats[row].x - softmax.max[r]) * kLog2E);
    }
    Fragment<kWritten> more;
    JF_UNROLL for (int i = 0; i < more.kSize; i += 4)
      more.set_four(i, other.out[i / 4][lane_index()]);
    kept.scale(of_own), more.scale(of_other);
    kept += more;
  }
};

template <class Config, class Order, class BeforeFirst>
JF_INLINE void take_latent_items(const ForwardParams& params, Pace<Config> pace, Order order,
                                 u32 first, u32 end, BeforeFirst before_first) {
  using Warp = LatentWarp<Config>;
  auto& shared = shared_storage<Config, typename Warp::Shared>();
#pragma unroll 1
  for (u32 n = 0; first + n < end; ++n) {
    const u32 own = first + n + threadIdx.x;
    if (n % kItemsAtOnce == 0 && threadIdx.x < kItemsAtOnce && own < end)
      shared.items[threadIdx.x].describe(params, order[own]);
    __syncthreads();
    if (n == 0) before_first();
    if (const auto& item = shared.items[n % kItemsAtOnce]; item.is_used) {
      Warp warp = {params, shared, item, pace};
      warp.attend();
      warp.join_and_write();
    }
    __syncthreads();
  }
}

template <class Config>
JF_INLINE void latent_forward(const ForwardParams& params) {
  const Problem& problem = params.problem;
  if constexpr (Config::kTakesShare) {
    auto& share = shared_storage<Config, typename LatentWarp<Config>::Shared>().share;
    await_last_kernel();
    EarlyKeys<Config> early(params);
    early.fetch_more();
    const Pace<Config> pace(params, threadIdx.x % (32 * kTeamWarps) == 0);
    share.find(problem, params.split, ShareItems<Config>::number(problem));
    __syncthreads();
    early.fetch_more();
    take_latent_items<Config>(params, pace, ShareItems<Config>{share, problem}, share.first,
                              share.end, [&] { early.fetch_more(); });
  } else {
    const WorkOrder order = QueryWork<Config>::order(params, gridDim.x);
    take_latent_items<Config>(params, {params, false}, order, blockIdx.x,
                              min(blockIdx.x + 1, order.size()), DoNothing{});
  }
}

}  // namespace jaxflash::sm80
