// The Hopper forward kernel's work items, shared memory and loading warps.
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
struct ForwardWork {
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
struct ForwardShared {
  static constexpr int kGroups = Config::kTileQ / 64, kStages = 2;
  using QueryTile = PanelTile<Config::kTileQ, Config::kHeadDim>;

  QueryTile q[Config::kQueryStages];
  PanelTile<Config::kTileKv, Config::kHeadDim> k[kStages];
  PanelTile<Config::kTileKv, Config::kValueDim> v[kStages];
  BiasStages<Config, kStages> bias;
  TileNote notes[kStages];
  TokenRing<Config::kQueryStages> q_ring;
  TokenRing<kStages> v_ring;
  Ring<kStages> k_ring, bias_ring;  // the mask hides whatever keys past the length give
  WorkQueue<ForwardWork<Config>> work;

  JF_INLINE void init() {
    q_ring.init(kGroups);
    k_ring.init(kGroups);
    v_ring.init(kGroups);
    if (bias.kIsPresent) bias_ring.init(kGroups * kGroupWarps);
    work.init(kGroups * kGroupWarps + 2 + bias.kIsPresent);
  }
};

template <class Config>
struct ForwardProducer {
  using Work = ForwardWork<Config>;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  const ForwardParams& params;
  ForwardShared<Config>& shared;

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
      prefetch<typename ForwardShared<Config>::QueryTile>(params.q, tile.corner);
    }
    shared.q_ring.load(shared.q, round, params.q, tile);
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
        const Corner corner = work.keys(params.problem, work.key_entry, tile).corner;
        Barrier& full = shared.k_ring.acquire(step);
        const u32 stage = shared.k_ring.stage(step++);
        shared.notes[stage] = note;
        full.arrive_expecting(sizeof shared.k[0]);
        start_load(shared.k[stage], params.k, corner, full);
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

}  // namespace jaxflash::sm90
