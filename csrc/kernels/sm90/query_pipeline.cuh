// Work items, shared memory and loading warps of the Hopper kernels that keep a tile of queries
// while keys and values go by.
#pragma once

#include "query_work.cuh"
#include "sm90/bias.cuh"
#include "sm90/token_ring.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct QueryItem : QueryWork<Config> {
  int steps;
  bool is_end;

  // Queries that see nothing take one wholly masked step, which writes their zeros.
  template <class Body>
  JF_INLINE void for_each_key_tile(Body body) const {
    if (steps == 0) return body(0, false);
    this->key_tiles.for_each(
        [&](int tile, int, bool pattern_is_full) { body(tile, pattern_is_full); });
  }
  JF_INLINE TokenTile keys(const Problem& problem, int entry, int tile) const {
    return TokenTile::of_keys(problem, entry, this->kv_head, this->example.sequence,
                              tile * Config::kTileKv);
  }
};

template <class Config>
struct QueryShared {
  static constexpr int kGroups = Config::kTileQ / 64, kBiasStages = 2;

  KeyTile<Config, Config::kTileQ> q[Config::kQueryStages];
  KeyTile<Config, Config::kTileKv> k[Config::kKeyStages];
  ValueTile<Config, Config::kTileKv> v[Config::kValueStages];
  BiasStages<Config, kBiasStages> bias;
  TileNote notes[Config::kKeyStages];
  TokenRing<Config::kQueryStages> q_ring, d_out_ring;
  TokenRing<Config::kKeyStages> k_ring;
  TokenRing<Config::kValueStages> v_ring;
  Ring<kBiasStages> bias_ring;
  WorkQueue<QueryItem<Config>> work;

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
  using Work = QueryItem<Config>;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  static constexpr bool kIsBackward = requires(Params params) { params.d_out; };

  const Params& params;
  Shared& shared;

  JF_INLINE void load_queries(const Work& work, u32 round) const {
    const auto tile = TokenTile::of_queries(params.problem, work.batch, work.head.head,
                                            work.example.sequence, work.first_query);
    if (Config::kQueryStages == 1 && round > 0) {
      prefetch<KeyTile<Config, kTileQ>>(params.q, tile.corner);
      if constexpr (kIsBackward) prefetch<ValueTile<Config, kTileQ>>(params.d_out, tile.corner);
    }
    shared.q_ring.load(shared.q, round, params.q, tile);
    if constexpr (kIsBackward) shared.d_out_ring.load(shared.d_out, round, params.d_out, tile);
  }

  JF_INLINE void claim_and_load_queries() const {
    prefetch_map(params.q);
    const WorkOrder order = Work::order(params.problem, gridDim.x);
    // With a block for every item, the launch skips zeroing the counter.
    const bool one_each = order.size() <= gridDim.x;
    u32 round = 0;
    for (u32 index = one_each ? blockIdx.x : claim(params.work_counter); index < order.size();
         index = one_each ? order.size() : claim(params.work_counter)) {
      Work& work = shared.work.reserve(round);
      if (!work.describe(params, order[index])) continue;
      work.steps = work.key_tiles.count();
      shared.work.publish(round);
      load_queries(work, round);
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
        const bool band_is_full =
            work.example.sequence.band.is_full(work.queries(work.first_query, kTileQ), keys);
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
