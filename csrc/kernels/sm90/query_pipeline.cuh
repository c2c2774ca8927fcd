// Work items, shared memory and loading warps of the Hopper kernels that keep a tile of queries
// while keys and values go by.
#pragma once

#include "schedule.cuh"
#include "score.cuh"
#include "slots.cuh"
#include "sm90/bias.cuh"
#include "sm90/token_ring.cuh"
#include "tile_table.cuh"

namespace jaxflash::sm90 {

// One tile of queries of one head.
template <class Config>
struct QueryWork {
  ExampleValues example;
  HeadValues head;
  float sink;
  int batch, key_entry, value_entry, kv_head, first_query;
  TileWalk<Config::kHasPattern> key_tiles;
  int steps;
  bool is_end;

  // Queries that see nothing take one wholly masked step, which writes their zeros.
  template <class Body>
  JF_INLINE void for_each_key_tile(Body body) const {
    if (steps == 0) return body(0, false);
    key_tiles.for_each([&](int tile, int, bool pattern_is_full) { body(tile, pattern_is_full); });
  }
  JF_INLINE TokenTile keys(const Problem& problem, int entry, int tile) const {
    return TokenTile::of_keys(problem, entry, kv_head, example.sequence, tile * Config::kTileKv);
  }
  // Rows that the sequence does not own are never written, so they need no mask.
  JF_INLINE Span queries() const {
    return Span{first_query, first_query + Config::kTileQ}.overlap(
        {0, example.sequence.query_rows});
  }
};

template <class Config>
struct QueryShared {
  static constexpr int kGroups = Config::kTileQ / 64, kBiasStages = 2;
  using QueryTile = PanelTile<Config::kTileQ, Config::kHeadDim>;

  QueryTile q[Config::kQueryStages];
  PanelTile<Config::kTileKv, Config::kHeadDim> k[Config::kKeyStages];
  PanelTile<Config::kTileKv, Config::kValueDim> v[Config::kValueStages];
  BiasStages<Config, kBiasStages> bias;
  TileNote notes[Config::kKeyStages];
  TokenRing<Config::kQueryStages> q_ring, d_out_ring;
  TokenRing<Config::kKeyStages> k_ring;
  TokenRing<Config::kValueStages> v_ring;
  Ring<kBiasStages> bias_ring;
  WorkQueue<QueryWork<Config>> work;

  JF_INLINE void init() {
    q_ring.init(kGroups);
    d_out_ring.init(kGroups);
    k_ring.init(kGroups);
    v_ring.init(kGroups);
    if (bias.kIsPresent) bias_ring.init(kGroups * kGroupWarps);
    work.init(kGroups * kGroupWarps + 2 + bias.kIsPresent);
  }
};

template <class Config, class Shared, class Params>
struct QueryProducer {
  using Work = QueryWork<Config>;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  static constexpr bool kIsBackward = requires(Params params) { params.d_out; };

  const Params& params;
  Shared& shared;

  // Returns false for an unused slot.
  JF_INLINE bool describe(Work& work, WorkItem item) const {
    const Problem& problem = params.problem;
    const Slots<kQueries, kTileQ> slots = {problem};
    const int batch = u32(item.head) / problem.heads, head = u32(item.head) % problem.heads;
    const int slot = slots.count() - 1 - item.rank;
    const SlotOwner owner = slots.owner(batch, slot);
    if (!slots.is_used(owner)) return false;
    work.batch = batch;
    work.key_entry = problem.key_sharing.entry(batch);
    work.value_entry = problem.value_sharing.entry(batch);
    work.kv_head = u32(head) / (u32(problem.heads) / problem.kv_heads);
    work.first_query = owner.tile * kTileQ - params.query_shift;
    work.example.load(problem, owner.example);
    work.head.template load<Config>(problem, owner.example, head);
    work.sink = problem.sinks.data ? problem.sinks.scalar<float>(owner.example, head) : -infinity();
    const Span tiles = work.example.sequence.band.keys_for(work.queries()).tiles(kTileKv);
    work.key_tiles.start(tiles, params.by_queries, owner.example, head, 1, slot);
    work.steps = work.key_tiles.count();
    return true;
  }

  JF_INLINE void load_queries(const Work& work, u32 round) const {
    const auto tile = TokenTile::of_queries(params.problem, work.batch, work.head.head,
                                            work.example.sequence, work.first_query);
    if (Config::kQueryStages == 1 && round > 0) {
      prefetch<typename Shared::QueryTile>(params.q, tile.corner);
      if constexpr (kIsBackward)
        prefetch<PanelTile<kTileQ, Config::kValueDim>>(params.d_out, tile.corner);
    }
    shared.q_ring.load(shared.q, round, params.q, tile);
    if constexpr (kIsBackward) shared.d_out_ring.load(shared.d_out, round, params.d_out, tile);
  }

  JF_INLINE void claim_and_load_queries() const {
    prefetch_map(params.q);
    const Problem& problem = params.problem;
    const WorkOrder order = {u32(problem.batch * problem.heads),
                             Slots<kQueries, kTileQ>{problem}.count()};
    // With a block for every item, the launch skips zeroing the counter.
    const bool one_each = order.size() <= gridDim.x;
    u32 round = 0;
    for (u32 index = one_each ? blockIdx.x : claim(params.work_counter); index < order.size();
         index = one_each ? order.size() : claim(params.work_counter)) {
      if (!describe(shared.work.reserve(round), order[index])) continue;
      shared.work.publish(round);
      load_queries(shared.work[round], round);
      shared.work.await_request(round++);
    }
    shared.work.close(round);
  }

  JF_INLINE void load_keys() const {
    prefetch_map(params.k);
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      int left = greater(work.steps, 1);
      work.for_each_key_tile([&](int tile, bool pattern_is_full) {
        shared.work.request_in_time(left, greater(work.steps, 1));
        const Span keys = {tile * kTileKv, (tile + 1) * kTileKv};
        const bool band_is_full = work.example.sequence.band.is_full(work.queries(), keys);
        const TileNote note = TileNote::of(tile, --left == 0, band_is_full, pattern_is_full);
        TokenTile rows = work.keys(params.problem, work.key_entry, tile);
        // The forward's mask hides whatever keys past the length give.
        if (!kIsBackward) rows.rows_to_keep = kTileKv;
        shared.k_ring.acquire(step);
        shared.notes[shared.k_ring.stage(step)] = note;
        shared.k_ring.start(shared.k, step, params.k, rows);
        shared.k_ring.finish(shared.k, step++, rows);
      });
    });
  }

  JF_INLINE void load_values() const {
    prefetch_map(params.v);
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      work.for_each_key_tile([&](int tile, bool) {
        shared.v_ring.load(shared.v, step++, params.v,
                           work.keys(params.problem, work.value_entry, tile));
      });
    });
  }

  JF_INLINE void load_bias() const {
    if (!shared.bias.kIsPresent) return;
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      work.for_each_key_tile([&](int tile, bool) {
        shared.bias.load(shared.bias_ring, step++,
                         {params.bias, params.problem, work.example.example, work.head.head},
                         {work.first_query, tile * kTileKv});
      });
    });
  }
};

template <class Config, class Shared, class Consumer, class Params>
JF_INLINE void keep_queries(const Params& params) {
  static_assert(Config::kThreads == kGroupThreads * (Shared::kGroups + 1));
  divide_roles<Config, Shared, Config::kHasPattern ? 40 : 24>(
      [&](Shared& shared, int warp) {
        const QueryProducer<Config, Shared, Params> producer = {params, shared};
        if (warp == 0) producer.load_keys();
        if (warp == 1) producer.load_values();
        if (warp == 2) producer.claim_and_load_queries();
        if (warp == 3) producer.load_bias();
      },
      [&](Shared& shared, int warp) { Consumer{params, shared, warp}.run(); });
}

}  // namespace jaxflash::sm90
