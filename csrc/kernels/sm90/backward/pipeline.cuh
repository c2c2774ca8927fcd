// The Hopper backward kernel's work items, shared memory and loading warps.
#pragma once

#include "async/token_ring.cuh"
#include "sm90/backward/divided_items.cuh"
#include "sm90/backward/sum_turns.cuh"
#include "sm90/bias.cuh"
#include "sm90/wgmma.cuh"
#include "work/key_work.cuh"

namespace jaxflash::sm90 {

// Two groups compute, or one where two blocks share a multiprocessor.
template <class Config>
constexpr int kBackwardGroups = Config::kThreads / kGroupThreads - 1;
template <class Config>
constexpr int kBackwardWarps = kBackwardGroups<Config> * kGroupWarps;

template <class Config>
struct BackwardWork : KeyWork<Config> {
  Run run;
  int steps;
  int start;  // a spread walk goes down from below this tile, and then from the top
  bool is_end;

  // Returns false for a later run of an item that a window leaves too short to divide.
  JF_INLINE bool narrow_to_run() {
    constexpr int kLeastSteps = 16;
    Span& tiles = this->query_tiles.tiles;
    if (tiles.size() * this->query_tiles.heads < kLeastSteps) {
      run.item = Run::kWhole;
      return run.number == 0;
    }
    tiles = tiles.part(run.number, Config::kItemRuns);
    return true;
  }

  // Blocks that went through long rows side by side would all add to the same few lines of L2.
  // Spread too widely, what they use at once would not fit it.
  JF_INLINE void spread_start() {
    constexpr u32 kSpreadKeys = 4096;
    const Span tiles = this->query_tiles.tiles;
    const u32 offset = this->first_key() % kSpreadKeys / Config::kTileQ / this->query_tiles.heads;
    start = tiles.end - offset % greater(tiles.size(), 1);
  }

  template <class Body>
  JF_INLINE void for_each_step(Body body) const {
    const auto& walk = this->query_tiles;
    if constexpr (Config::kSpreadsStarts) {
#pragma unroll 1
      for (int part = 0; part < 2; ++part)
        walk.for_each(part ? Span{start, walk.tiles.end} : Span{walk.tiles.begin, start}, body);
    } else if constexpr (Config::kWalksUp) {
      static_assert(!Config::kHasPattern && !Config::kOrdersDq);
#pragma unroll 1
      for (int tile = walk.tiles.begin; tile < walk.tiles.end; ++tile)
        walk.for_each({tile, tile + 1}, body);
    } else {
      walk.for_each(walk.tiles, body);
    }
  }
};

// The named barrier at which a narrow group waits for a step's turn and exchange. Unlike one in
// shared memory, it is not slowed by products. It follows those of Turns.
JF_INLINE int exchange_barrier(u32 step, int group) { return 3 + step % 2 * 2 + group; }

// One tile of queries of one head.
struct StepNote {
  TileNote tile;
  u32 scratch_index;
  HeadValues head;
};

// The arrivals at the barriers of an exchange that all computing warps write and read.
template <class Config>
struct AmongAllWarps {
  static constexpr int kWriters = kBackwardWarps<Config>, kReadingWarps = kWriters;
};

template <class Config, class Exchange>
struct BackwardShared {
  static constexpr int kStages = 2;

  KeyTile<Config, Config::kTileKv> k[Config::kKeyStages];
  ValueTile<Config, Config::kTileKv> v[1];
  KeyTile<Config, Config::kTileQ> q[kStages];
  ValueTile<Config, Config::kTileQ> d_out[Config::kOutStages];
  // What the two groups compute for each other. While one still reads a step's, the other may
  // write the next step's.
  Exchange exchange[Config::kExchanges];
  BiasStages<Config, 1> bias;
  RowTerms<Config::kTileQ> terms[kStages];
  StepNote notes[kStages];
  TokenRing<Config::kKeyStages> k_ring;
  TokenRing<1> v_ring;
  TokenRing<kStages> q_ring;
  TokenRing<Config::kOutStages> d_out_ring;
  Ring<1> bias_ring;
  Ring<Config::kExchanges> exchange_ring;
  SumTurns<Config> turns;
  WorkQueue<BackwardWork<Config>> work;

  JF_INLINE void init() {
    k_ring.init(kBackwardWarps<Config>);
    v_ring.init(kBackwardWarps<Config>);
    q_ring.init(kBackwardWarps<Config> + Config::kFindsDq);
    d_out_ring.init(kBackwardWarps<Config>);
    exchange_ring.init(Exchange::kReadingWarps, Exchange::kWriters);
    if (bias.kIsPresent) bias_ring.init(kBackwardWarps<Config>);
    if (Config::kFindsDq) turns.init(kBackwardWarps<Config>);
    work.init(kBackwardWarps<Config> + 1 + Config::kFindsDq);
  }

  JF_INLINE const auto& keys(u32 use) const { return k[k_ring.stage(use)]; }
  JF_INLINE const auto& queries(u32 step) const { return q[q_ring.stage(step)]; }
  JF_INLINE const auto& gradients(u32 step) const { return d_out[d_out_ring.stage(step)]; }
  JF_INLINE Exchange& exchange_of(u32 step) { return exchange[exchange_ring.stage(step)]; }
  JF_INLINE void announce_exchange(u32 step) {
    exchange_ring.full[exchange_ring.stage(step)].arrive_as_warp();
  }
};

template <class Config, class Shared, class Params = BackwardParams>
struct BackwardProducer {
  using Work = BackwardWork<Config>;
  using Scratch = QueryTileScratch<Config>;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  const Params& params;
  Shared& shared;

  JF_INLINE void load_keys_and_values(const Work& work, u32 use) const {
    const auto tile = [&](const Sharing& sharing) {
      return TokenTile::of_keys(params.problem, sharing.entry(work.batch), work.kv_head,
                                work.example.sequence, work.first_key())
          .template with_dead_rows<kTileKv>(Config::kHasDeadKeys, work.key_words_at());
    };
    const TokenTile keys = tile(params.problem.key_sharing);
    const TokenTile values = tile(params.problem.value_sharing);
    if (use > 0) {
      prefetch<ValueTile<Config, kTileKv>>(params.v, values.corner);
      prefetch<KeyTile<Config, kTileKv>>(params.k, keys.corner);
    }
    // In the order in which their stages become free.
    if (Config::kKeyStages > 1) shared.k_ring.load(shared.k, use, params.k, keys);
    shared.v_ring.load(shared.v, use, params.v, values);
    if (Config::kKeyStages == 1) shared.k_ring.load(shared.k, use, params.k, keys);
  }

  JF_INLINE WorkItem item_at(const WorkOrder& order, u32 index) const {
    const bool is_ranked = params.ranked && params.problem.batch * order.tiles <= kMostRanked;
    return is_ranked ? params.ranked[index] : order[index];
  }

  JF_INLINE void claim_and_load_keys() const {
    prefetch_map(params.k);
    prefetch_map(params.v);
    follow_last_kernel();
    const WorkOrder order = Work::order(params, gridDim.x);
    constexpr int kRuns = Config::kItemRuns;
    const DividedOrder<kRuns> claims = {params.scratch.divided, order.size()};
    u32 round = 0, key_use = 0;
    for (u32 index; (index = claim(params.scratch.work_counter)) < claims.size();) {
      Work& work = shared.work.reserve(round);
      work.run = claims.run(index);
      if (!work.describe(params, item_at(order, claims.item(index, work.run)))) continue;
      if (kRuns > 1 && !work.run.is_whole() && !work.narrow_to_run()) continue;
      work.steps = work.query_tiles.count();
      if (Config::kSpreadsStarts) work.spread_start();
      shared.work.publish(round);
      if (work.steps > 0) load_keys_and_values(work, key_use++);
      shared.work.await_request(round++);
    }
    shared.work.close(round);
  }

  JF_INLINE void load_step(const Work& work, u32 step, int head, TileNote tile) const {
    const Problem& problem = params.problem;
    const int first_query = tile.tile() * kTileQ;
    const auto rows =
        TokenTile::of_queries(problem, work.batch, head, work.example.sequence, first_query)
            .template with_dead_rows<kTileQ>(Config::kHasDeadQueries && tile.is_partial(),
                                             work.query_words_at());
    StepNote note = {tile, work.scratch_index(problem, head, tile.tile())};
    note.head.load<Config>(problem, work.example.example, head);
    const u32 stage = shared.q_ring.stage(step);
    Barrier& full = shared.q_ring.acquire(step);
    shared.notes[stage] = note;
    full.expect(sizeof shared.terms[0]);
    start_load(&shared.terms[stage], Scratch{params.scratch, note.scratch_index}.terms(),
               sizeof shared.terms[0], full);
    shared.q_ring.start(shared.q[stage], step, params.q, rows);
    if (Config::kOutStages == 1) prefetch<ValueTile<Config, kTileQ>>(params.d_out, rows.corner);
    shared.d_out_ring.acquire(step);
    auto& d_out = shared.d_out[shared.d_out_ring.stage(step)];
    shared.d_out_ring.start(d_out, step, params.d_out, rows);
    shared.q_ring.finish(shared.q[stage], step, rows);
    shared.d_out_ring.finish(d_out, step, rows);
    shared.bias.load(shared.bias_ring, step, {params.bias, problem, work.example.example, head},
                     {first_query, work.first_key()});
  }

  JF_INLINE void load_queries() const {
    prefetch_map(params.q);
    prefetch_map(params.d_out);
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      int left = work.steps;
      if (left == 0) return shared.work.request_in_time(0, 0);
      work.for_each_step([&](int tile, int member, bool pattern_is_full) {
        shared.work.request_in_time(left, work.steps);
        const Span keys = {work.first_key(), work.first_key() + kTileKv};
        const bool band_is_full = work.example.sequence.band.is_full(work.queries(tile), keys);
        load_step(work, step++, work.first_head + member,
                  TileNote::of(tile, --left == 0, band_is_full, pattern_is_full));
      });
    });
  }

  JF_INLINE void take_turns() const {
    u32 step = 0, fetches = 0;
    shared.work.for_each([&](const Work& work) {
      for (const u32 end = step + work.steps; step != end; ++step) {
        shared.q_ring.wait(step);
        const StepNote note = shared.notes[shared.q_ring.stage(step)];
        const Visitors visitors = shared.terms[shared.q_ring.stage(step)].visitors;
        shared.q_ring.release_for_warp(step);
        DqTarget<Config>& target = shared.turns.reserve(step);
        Turn turn = shared.turns.take(params.scratch, note.scratch_index, visitors, work.key_tile);
        if (turn.is_last) {
          const Sequence& sequence = work.example.sequence;
          target = {params.dq.template rows<typename Config::QueryGradient>(
                        work.batch, note.head.head, sequence.query_start, sequence.query_rows),
                    note.tile.tile() * kTileQ, work.example.scale};
        }
        turn.fetches = fetches;
        shared.turns.grant(step, turn);
        if constexpr (Config::Step::kLeavesFence) {  // which would cost a tenth of a step
          shared.exchange_ring.wait(step), fence_for_async_reads();
          JF_UNROLL for (int group = 0; group < kBackwardGroups<Config>; ++group)
            arrive<kGroupThreads + 32>(exchange_barrier(step, group));
        }
        if (Config::kFetchesSums && turn.is_last && !turn.is_first)
          shared.turns.fetch_sums(params.scratch, turn), ++fetches;
      }
    });
    shared.turns.close(step);
  }
};

}  // namespace jaxflash::sm90
