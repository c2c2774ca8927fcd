// Hopper forward pass: out = softmax(q k^T) v, one tile of queries at a time, in persistent blocks.
//
// Warpgroup 0 loads: one warp claims work and loads keys, one loads values, one loads queries.
// Every other warpgroup owns 64 queries. In each step it starts the next tile's scores together
// with the last tile's probs * v, and computes the softmax while the second product runs. The
// steps run on from one work item into the next, so the tensor cores never drain.
//
//   barriers   filled by     freed by
//   work       key warp      every other warp, after the item's last use
//   q          query warp    each consumer group, after the item's last scores
//   k          key warp      each consumer group, after the tile's scores
//   v          value warp    each consumer group, after the tile's probs * v
//   turns      each consumer group lets the next one start its products
#pragma once

#include "schedule.cuh"
#include "sm90/load.cuh"
#include "softmax.cuh"

namespace jaxflash::sm90 {

struct ForwardWork {
  int batch, head, kv_head, first_query;
  Span key_tiles;  // never empty, and walked downwards
  int query_offset;
  float scale;
  bool is_end;
};

template <class Config>
struct ForwardShared {
  static constexpr int kGroups = Config::kTileQ / 64;
  using QueryTile = PanelTile<Config::kTileQ, Config::kHeadDim>;

  QueryTile q[Config::kQueryStages];
  PanelTile<Config::kTileKv, Config::kHeadDim> k[Config::kStages];
  PanelTile<Config::kTileKv, Config::kValueDim> v[Config::kStages];
  Ring<Config::kQueryStages> q_ring;
  Ring<Config::kStages> k_ring, v_ring;
  WorkQueue<ForwardWork> work;

  JF_INLINE void init() {
    q_ring.init(kGroups);
    k_ring.init(kGroups);
    v_ring.init(kGroups);
    work.ring.init(kGroups * kGroupWarps + 2);
  }
};

template <class Config>
struct ForwardProducer {
  const ForwardParams& params;
  ForwardShared<Config>& shared;

  JF_INLINE ForwardWork describe(WorkItem item) const {
    const Problem& problem = params.problem;
    ForwardWork work = {};
    work.batch = u32(item.head) / problem.heads;
    work.head = u32(item.head) % problem.heads;
    work.scale = problem.scale[work.batch];
    work.query_offset = problem.query_offset[work.batch];
    work.kv_head = u32(work.head) / (u32(problem.heads) / problem.kv_heads);
    // Tiles count from the end, so the partial one is the first: under a causal mask, the cheapest.
    work.first_query = problem.query_length - (item.rank + 1) * Config::kTileQ;
    const typename Config::Mask mask(problem.sequence(work.query_offset));
    const Span queries = {greater(work.first_query, 0), work.first_query + Config::kTileQ};
    work.key_tiles = mask.keys_for(queries).tiles(Config::kTileKv);
    // Queries that see nothing take one wholly masked step, which writes their zeros.
    if (work.key_tiles.empty()) work.key_tiles = {0, 1};
    return work;
  }

  template <class Tiles>
  JF_INLINE void stream(const ForwardWork& work, Tiles& stages, Ring<Config::kStages>& ring,
                        u32& use, const TensorMap& map) const {
    const int batch = work.batch, head = work.kv_head, last = work.key_tiles.begin;
#pragma unroll 1
    for (int tile = work.key_tiles.end - 1; tile >= last; --tile) {
      load_stage(stages, ring, use++, map, {batch, head, tile * Config::kTileKv});
    }
  }

  JF_INLINE void claim_and_load_keys() const {
    prefetch_map(params.k);
    const Problem& problem = params.problem;
    const WorkOrder order = {u32(problem.batch * problem.heads),
                             u32(ceil_div(problem.query_length, Config::kTileQ)), false};
    // With a block for every item, the launch skips zeroing the counter.
    const bool one_each = order.size() <= gridDim.x;
    u32 round = 0, use = 0;
    for (u32 index = one_each ? blockIdx.x : claim(params.work_counter); index < order.size();
         index = one_each ? order.size() : claim(params.work_counter)) {
      const ForwardWork work = describe(order[index]);
      shared.work.push(round++, work);
      stream(work, shared.k, shared.k_ring, use, params.k);
    }
    shared.work.push(round, {.is_end = true});
  }

  JF_INLINE void load_values() const {
    prefetch_map(params.v);
    u32 use = 0;
    shared.work.for_each([&](const ForwardWork& work, u32) {
      stream(work, shared.v, shared.v_ring, use, params.v);
    });
  }

  JF_INLINE void load_queries() const {
    prefetch_map(params.q);
    shared.work.for_each([&](const ForwardWork& work, u32 round) {
      const Corner corner = {work.batch, work.head, work.first_query};
      if (Config::kQueryStages == 1 && round > 0) {
        prefetch<typename ForwardShared<Config>::QueryTile>(params.q, corner);
      }
      load_stage(shared.q, shared.q_ring, round, params.q, corner);
    });
  }
};

template <class Config>
struct ForwardConsumer {
  using Element = typename Config::Element;
  static constexpr int kTileKv = Config::kTileKv;

  const ForwardParams& params;
  ForwardShared<Config>& shared;
  const int warp;  // among the consumers
  const Turns<ForwardShared<Config>::kGroups> turns = {warp / kGroupWarps};

  u32 round = 0;  // work items begun before the present one
  u32 step = 0;   // key tiles begun before the present one
  int tile, last_tile, first_query, query_offset;
  typename Config::Score score;
  OnlineSoftmax softmax;
  Fragment<kTileKv> scores;
  PackedFragment<Element, kTileKv> probs;
  Fragment<Config::kValueDim> out;

  JF_INLINE bool begin_work() {
    const ForwardWork& work = shared.work.wait(round);
    if (uniform(int(work.is_end))) return false;
    tile = uniform(work.key_tiles.end) - 1;
    last_tile = uniform(work.key_tiles.begin);
    first_query = uniform(work.first_query) + 16 * warp;
    query_offset = uniform(work.query_offset);
    score = {uniform(work.scale)};
    shared.q_ring.wait(round);
    return true;
  }

  JF_INLINE void start_scores() {
    const auto& q = shared.q[shared.q_ring.stage(round)];
    const auto& k = shared.k[shared.k_ring.stage(step)];
    start_product<Config::kHeadDim, kOverwrite>(scores, q.summed_along_columns(64 * turns.group),
                                                k.summed_along_columns());
  }

  // Values trail the scores by one step.
  JF_INLINE void start_values() {
    shared.v_ring.wait(step - 1);
    const auto& v = shared.v[shared.v_ring.stage(step - 1)];
    start_product<kTileKv, kAdd>(out, probs, v.summed_along_rows());
  }

  JF_INLINE void start_both() {
    shared.k_ring.wait(step);
    turns.wait();
    start_scores();
    start_values();
    turns.pass();
  }

  template <int kInFlight>
  JF_INLINE void absorb_scores() {
    await_products<kInFlight>(scores);
    shared.k_ring.release(step);
    shared.q_ring.release(round, tile == last_tile);
    const typename Config::Mask mask(params.problem.sequence(query_offset));
    apply_rewrite(scores, score);
    apply_mask<false>(scores, mask, first_query, tile * kTileKv, -infinity());
    softmax.update(scores, score.factor());
    pin(scores);
  }

  JF_INLINE void await_values() {
    await_products<0>(out, probs);
    shared.v_ring.release(step - 1);
  }

  // The two halves of the previous item's epilogue: the first runs under its last product.
  JF_INLINE void write_stats(float (&normalisers)[2]) {
    const ForwardWork& work = shared.work[round - 1];
    const int length = params.problem.query_length;
    RowStats* const stats =
        params.stats + params.problem.head_index(work.batch, work.head) * length;
    softmax.finish({stats, 1, length}, work.first_query + 16 * warp, normalisers);
    softmax = {};
  }

  JF_INLINE void write_output(const float (&normalisers)[2]) {
    const ForwardWork& work = shared.work[round - 1];
    out.scale_rows(normalisers);
    store_tokens(out, params.out.rows<Element>(work.batch, work.head, params.problem.query_length),
                 work.first_query + 16 * warp);
    shared.work.done(round - 1).arrive_as_warp();
  }

  JF_INLINE void run() {
    if (!begin_work()) return;
    turns.start();
    shared.k_ring.wait(step);
    start_scores();
    absorb_scores<0>();
    float normalisers[2];
    while (true) {
      probs.pack(scores);
      out.clear();
#pragma unroll 1
      for (++step; tile > last_tile; ++step) {
        --tile;
        start_both();
        absorb_scores<1>();
        await_values();
        probs.pack(scores);
        // Testing first pays only where the output is much wider than the scores.
        if (Config::kValueDim <= 2 * kTileKv || softmax.shrinks()) out.scale_rows(softmax.shrink);
      }
      ++round;
      if (!begin_work()) break;
      start_both();
      write_stats(normalisers);
      absorb_scores<1>();
      await_values();
      write_output(normalisers);
    }
    start_values();
    write_stats(normalisers);
    await_values();
    write_output(normalisers);
  }
};

template <class Config>
JF_INLINE void forward(const ForwardParams& params) {
  using Shared = ForwardShared<Config>;
  static_assert(sizeof(Shared) <= kSharedLimit);
  static_assert(Config::kThreads == kGroupThreads * (Shared::kGroups + 1));
  Shared& shared = shared_storage<Shared>();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init();
  publish_barriers();

  if (warp < kGroupWarps) {
    Registers<Shared::kGroups>::become_producer();
    if (!elect_one()) return;
    const ForwardProducer<Config> producer = {params, shared};
    if (warp == 0) producer.claim_and_load_keys();
    if (warp == 1) producer.load_values();
    if (warp == 2) producer.load_queries();
  } else {
    Registers<Shared::kGroups>::become_consumer();
    ForwardConsumer<Config>{params, shared, warp - kGroupWarps}.run();
  }
}

}  // namespace jaxflash::sm90
