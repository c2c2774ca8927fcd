// What both shapes of the Hopper backward kernel share: work items, shared memory and the loads.
#pragma once

#include "backward_scratch.cuh"
#include "schedule.cuh"
#include "sm90/dq_turns.cuh"
#include "sm90/load.cuh"

namespace jaxflash::sm90 {

constexpr int kBackwardGroups = 2, kBackwardWarps = kBackwardGroups * kGroupWarps;

// One tile of keys, against the query heads that share it.
struct BackwardWork {
  int batch, kv_head, first_key;
  Span heads;
  Span query_tiles;  // walked downwards, so that all key tiles of a head start at the same one
  int query_offset;
  float scale;
  u32 key_use;  // key tiles loaded before this one: none is, for keys that no query sees
  bool is_end;

  template <class Body>
  JF_INLINE void for_each_query_tile(Body body) const {
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
      for (int tile = query_tiles.end - 1; tile >= query_tiles.begin; --tile) {
        body(QueryTile{batch, head, tile});
      }
    }
  }
};

template <class Config, class Exchange>
struct BackwardShared {
  using KeyTile = PanelTile<Config::kTileKv, Config::kHeadDim>;
  using ValueTile = PanelTile<Config::kTileKv, Config::kValueDim>;

  KeyTile k[1];
  ValueTile v[1];
  PanelTile<Config::kTileQ, Config::kHeadDim> q[Config::kStages];
  PanelTile<Config::kTileQ, Config::kValueDim> d_out[Config::kOutStages];
  // What the two groups compute for each other. While one still reads a step's, the other may
  // write the next step's.
  Exchange exchange[2];
  RowTerms<Config::kTileQ> terms[Config::kStages];
  Ring<1> k_ring, v_ring;
  Ring<Config::kStages> q_ring;
  Ring<Config::kOutStages> d_out_ring;
  Barrier exchanged[2];
  DqTurns dq_turns;
  WorkQueue<BackwardWork> work;

  JF_INLINE void init() {
    k_ring.init(kBackwardGroups);
    v_ring.init(kBackwardGroups);
    q_ring.init(kBackwardGroups);
    d_out_ring.init(kBackwardGroups);
    exchanged[0].init(kBackwardWarps);
    exchanged[1].init(kBackwardWarps);
    dq_turns.init(kBackwardWarps);
    work.ring.init(kBackwardWarps + 1 + Config::kReproducible);
  }

  JF_INLINE void send_exchange(u32 step) {
    fence_for_async_reads();
    exchanged[step % 2].arrive_as_warp();
  }
  JF_INLINE void await_exchange(u32 step) { exchanged[step % 2].wait(step / 2 % 2); }
};

template <class Config, class Shared>
struct BackwardProducer {
  const BackwardParams& params;
  Shared& shared;

  JF_INLINE BackwardWork describe(WorkItem item) const {
    const Problem& problem = params.problem;
    const u32 parts = problem.kv_heads * params.group_splits, part = item.head % parts;
    const u32 part_heads = problem.heads / parts;
    BackwardWork work = {};
    work.batch = item.head / parts;
    work.scale = problem.scale[work.batch];
    work.query_offset = problem.query_offset[work.batch];
    work.kv_head = part / params.group_splits;
    work.heads = {int(part * part_heads), int((part + 1) * part_heads)};
    work.first_key = item.rank * Config::kTileKv;
    const typename Config::Mask mask(problem.sequence(work.query_offset));
    const Span keys = {work.first_key, work.first_key + Config::kTileKv};
    work.query_tiles = mask.queries_for(keys).tiles(Config::kTileQ);
    return work;
  }

  JF_INLINE void load_step(u32 step, QueryTile place) const {
    const Corner corner = {place.batch, place.head, place.tile * Config::kTileQ};
    const auto scratch = place.in<Config>(params.scratch, params.problem);
    const u32 stage = shared.q_ring.stage(step);
    Barrier& full = shared.q_ring.acquire(step);
    full.arrive_expecting(sizeof shared.q[0] + sizeof shared.terms[0]);
    start_load(shared.q[stage], params.q, corner, full);
    start_load(shared.terms[stage], scratch.terms(), full);
    load_stage(shared.d_out, shared.d_out_ring, step, params.d_out, corner);
  }

  JF_INLINE void claim_and_load_queries() const {
    prefetch_map(params.q);
    prefetch_map(params.d_out);
    const Problem& problem = params.problem;
    const WorkOrder order = {u32(problem.batch * problem.kv_heads * params.group_splits),
                             u32(ceil_div(problem.key_length, Config::kTileKv)),
                             Config::kReproducible};
    u32 round = 0, step = 0, key_use = 0;
    for (u32 index; (index = claim(params.scratch.work_counter)) < order.size(); ++round) {
      BackwardWork work = describe(order[index]);
      work.key_use = key_use;
      key_use += !work.query_tiles.empty();
      shared.work.push(round, work);
      shared.work[round].for_each_query_tile([&](QueryTile place) { load_step(step++, place); });
    }
    shared.work.push(round, {.is_end = true});
  }

  JF_INLINE void load_keys_and_values() const {
    prefetch_map(params.k);
    prefetch_map(params.v);
    shared.work.for_each([&](const BackwardWork& work, u32) {
      if (work.query_tiles.empty()) return;
      const Corner corner = {work.batch, work.kv_head, work.first_key};
      if (work.key_use > 0) {
        prefetch<typename Shared::ValueTile>(params.v, corner);
        prefetch<typename Shared::KeyTile>(params.k, corner);
      }
      load_stage(shared.v, shared.v_ring, work.key_use, params.v, corner);
      load_stage(shared.k, shared.k_ring, work.key_use, params.k, corner);
    });
  }

  JF_INLINE void take_dq_turns() const {
    u32 step = 0;
    shared.work.for_each([&](const BackwardWork& work, u32) {
      work.for_each_query_tile([&](QueryTile place) {
        const typename Config::Mask mask(params.problem.sequence(work.query_offset));
        const int first_query = place.tile * Config::kTileQ;
        const Span keys = mask.keys_for({first_query, first_query + Config::kTileQ});
        const u32 turn = u32(work.first_key) / Config::kTileKv - u32(keys.begin) / Config::kTileKv;
        shared.dq_turns.take(step++, place.in<Config>(params.scratch, params.problem).turn(), turn);
      });
    });
    shared.dq_turns.take(step, nullptr, 0);
  }
};

// Where a consumer is: the products of one tile of keys and one tile of queries.
template <class Config>
struct BackwardStep {
  u32 count;     // steps before this one
  bool is_last;  // for these keys
  int first_query, first_key;
  QueryTileScratch<Config> scratch;
  typename Config::Mask mask;
  typename Config::Score score;
};

}  // namespace jaxflash::sm90
