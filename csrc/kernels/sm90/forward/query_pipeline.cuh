// The loading and converting warps of the Hopper kernels that keep a tile of queries while keys and
// values go by. Each loading warp has its own job, and most work in one lane. But where rows are
// gathered, all four do that together.
#pragma once

#include "sm90/forward/early_keys.cuh"
#include "sm90/forward/query_storage.cuh"

namespace jaxflash::sm90 {

template <class Config, class Shared>
JF_INLINE void convert_all(Shared& shared, int warp) {
  // Values are needed a step after their keys, so one fence serves them and the next keys.
  constexpr bool kHasKeys = Config::kKeyArrivals > 0, kDefers = kHasKeys && Shared::kLoadsValues;
  u32 step = 0;
  shared.work.template for_each<true>([&](const auto& work) {
    const u32 first = step, end = step + uniform(greater(work.steps, 1));
#pragma unroll 1
    for (; step != end; ++step) {
      shared.scales.wait(step);
      if constexpr (kHasKeys) {
        shared.k_ring.template convert<typename Config::Element>(shared.k, step,
                                                                 shared.scales.of(step, 0), warp);
        fence_for_async_reads(), shared.k_ring.announce(step);
      }
      if constexpr (Shared::kLoadsValues) {
        if (kDefers && step != first) shared.v_ring.announce(step - 1);
        shared.v_ring.template convert<typename Config::ValueElement>(
            shared.v, step, shared.scales.of(step, 1), warp);
        if (!kDefers || step + 1 == end) fence_for_async_reads(), shared.v_ring.announce(step);
      }
      shared.scales.release(step);
    }
  });
}

template <class Config, class Shared, class Params>
struct QueryProducer {
  using Work = QueryItem<Config>;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  static constexpr bool kIsBackward = requires(Params params) { params.d_out; };
  static_assert(!Config::kHasDeadQueries || Config::kPackedHeads == 1, "see TokenTile::dead_rows");

  const Params& params;
  Shared& shared;

  JF_INLINE void load_by_roles(int warp) const {
    if constexpr (Shared::kConvertsWhileLoading) {
      static_assert(!Config::Bias::kIsPresent);
      if (warp % 2 == 1) return convert_all<Config>(shared, warp / 2);
    }
    if constexpr (Config::kScalesTokens) {
      static_assert(!Config::Bias::kIsPresent);
      if (warp == 3) return load_scales();
    }
    if constexpr (kMasksAhead<Config>) {
      static_assert(!Config::Bias::kIsPresent && Config::kKeyArrivals == 0 && !Shared::kGathers);
      if (warp == 3) return fill_masks();
    }
    if (!elect_one()) return;
    if (warp == 0) load_keys();
    if (warp == 1) load_values();
    if (warp == 2) claim_and_load_queries();
    if constexpr (Config::kSplitsKeys && !Config::kHasEqualParts && kTileQ == 64 &&
                  !Config::Bias::kIsPresent) {
      if (warp == 3) prefetch_early_keys<Config>(params, shared);
    } else {
      if (warp == 3) load_bias();
    }
  }

  JF_INLINE TokenTile queries_of(const Work& work) const {
    return TokenTile::of_queries(params.problem, work.batch, work.head.head, work.example.sequence,
                                 work.first_query)
        .template packed<kTileQ, Config::kPackedHeads>()
        .template with_dead_rows<kTileQ>(Config::kHasDeadQueries, work.query_words_at());
  }

  JF_INLINE void load_queries(const Work& work, u32 round) const {
    const TokenTile tile = queries_of(work);
    // Where writing the output hides the load, this would only be a second read.
    constexpr bool kIsHidden = requires { requires !Config::kRunsOn; };
    if (Config::kQueryStages == 1 && !kIsHidden && round > 0) {
      prefetch<KeyTile<Config, kTileQ>>(params.q, tile.corner);
      if constexpr (kIsBackward) prefetch<ValueTile<Config, kTileQ>>(params.d_out, tile.corner);
    }
    shared.q_ring.load(shared.q, round, params.q, tile);
    if constexpr (kIsBackward) shared.d_out_ring.load(shared.d_out, round, params.d_out, tile);
  }

  // Returns false for an unused slot.
  template <class Order>
  JF_INLINE bool begin_item(const Order& order, u32 index, u32 round) const {
    Work& work = shared.work.reserve(round);
    if (!work.describe(params, order[index])) return false;
    shared.work.publish(round);
    load_queries(work, round);
    return true;
  }

  JF_INLINE void claim_and_load_queries() const {
    prefetch_map(params.q);
    follow_last_kernel();
    const WorkOrder order = Work::order(params, gridDim.x);
    u32 round = 0;
    const bool one_each = order.size() <= gridDim.x;
    // A call in a fixed order has no unused slots, so rounds count its waves. Wider heads leave
    // this warp no registers for it.
    const bool is_fixed =
        greater(Config::kHeadDim, Config::kValueDim) <= 128 && !params.work_counter;
    for (u32 index = one_each || is_fixed ? blockIdx.x : claim(params.work_counter);
         index < order.size(); index = one_each   ? order.size()
                                       : is_fixed ? fixed_item(round)
                                                  : claim(params.work_counter)) {
      if (begin_item(order, index, round)) shared.work.await_request(round++);
    }
    shared.work.close(round);
  }

  // Sharing its choice of the index with the loop above makes that spill.
  JF_INLINE void claim_one(u32 round) const {
    if (round == 0) prefetch_map(params.q), follow_last_kernel();
    const WorkOrder order = Work::order(params, gridDim.x);
    for (bool is_first = round == 0;; is_first = false) {
      const u32 index = order.size() > gridDim.x ? claim(params.work_counter)
                        : is_first               ? blockIdx.x
                                                 : ~0u;
      if (index >= order.size()) return shared.work.close(round);
      if (begin_item(order, index, round)) return;
    }
  }

  // No warp is spare, so the first also claims each item, as soon as the last one's loads have
  // started.
  JF_INLINE void gather(int warp) const {
    u32 step = 0;
    for (u32 round = 0;; ++round) {
      if (warp == 0 && elect_one()) claim_one(round);
      __syncwarp();
      const Work& work = shared.work.wait(round);
      if (work.is_end) return;
      UpcomingRows<Config> upcoming(work, warp);
      work.for_each_key_tile([&](TileVisit visit, int left) {
        // Several computing groups leave no registers for looking ahead.
        const auto rows =
            kTileQ == 64 ? upcoming.next()
                         : RowGather<kTileKv>(
                               warp, work.key_pages,
                               {warp, work.key_pages, work.live_keys(0), visit.tile * kTileKv});
        const auto fill = [&](auto& stages, auto& ring, const auto& pages, bool has_note) {
          Barrier& full = ring.acquire(step);
          if (has_note && threadIdx.x == 0) shared.note(step) = work.note(visit, left);
          rows.template start<Config::kStreamsKeys>(stages[ring.stage(step)], pages.cache);
          rows.finish(full);
        };
        fill(shared.k.landing(), shared.k_ring.landing(), work.key_pages, true);
        if constexpr (Shared::kLoadsValues)
          fill(shared.v.landing(), shared.v_ring.landing(), work.value_pages, false);
        if constexpr (Config::kScalesTokens) {
          if (warp == 3) shared.scales.load(step, params, work, visit.tile * kTileKv);
        }
        ++step;
      });
      shared.work.done(round).arrive();
    }
  }

  // Calls acquired() once the stage is free.
  template <bool kOfKeys, class Stages, class Ring, class Acquired>
  JF_INLINE void load_tile(Stages& stages, Ring& ring, u32 step, const Work& work, TileVisit visit,
                           Acquired acquired) const {
    // The forward's mask hides whatever dead keys and those past the length give.
    constexpr bool kZeroes = !kOfKeys || kIsBackward || !Shared::kLoadsValues;
    const TensorMap& map = kOfKeys ? params.k : params.v;
    const auto& pages = kOfKeys ? work.key_pages : work.value_pages;
    const Corner from = {kOfKeys ? work.key_entry : work.value_entry, work.kv_head,
                         visit.tile * kTileKv, Config::kStreamsKeys};
    const bool may_have_dead = kZeroes && Config::kHasDeadKeys &&
                               !(work.whole_tiles.has(visit.tile) && visit.pattern_is_full);
    const auto acquire = [&] { ring.acquire(step), acquired(); };
    if constexpr (Config::kPageSize > 0) {
      const int kept = kZeroes ? lesser(pages.length - from.row, kTileKv) : kTileKv;
      const auto rows =
          TokenTile{from, kept}.with_dead_rows<kTileKv>(may_have_dead, work.key_words_at());
      // One computing group leaves registers for many, and in decoding their latency counts.
      constexpr int kAtOnce = kTileQ == 64 ? lesser(kTileKv / Config::kRunRows, 8) : 1;
      load_runs<Config::kRunRows, kAtOnce>(stages, ring, step, map, pages, rows, acquire);
    } else {
      auto rows =
          TokenTile::of_keys(params.problem, from.batch, from.head, work.example.sequence, from.row)
              .template with_dead_rows<kTileKv>(may_have_dead, work.key_words_at());
      if (!kZeroes) rows.rows_to_keep = kTileKv;
      rows.corner.is_read_once = from.is_read_once;
      acquire();
      ring.start(stages[ring.stage(step)], step, map, rows);
      ring.finish(stages[ring.stage(step)], step, rows);
    }
  }

  JF_INLINE void load_keys() const {
    prefetch_map(params.k);
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      work.for_each_key_tile([&](TileVisit visit, int left) {
        shared.work.request_in_time(left, greater(work.steps, 1));
        const TileNote note = work.note(visit, left);
        load_tile<true>(shared.k.landing(), shared.k_ring.landing(), step, work, visit,
                        [&] { shared.note(step) = note; });
        if constexpr (Shared::kConvertsWhileLoading)
          load_tile<false>(shared.v.landing(), shared.v_ring.landing(), step, work, visit, [] {});
        ++step;
      });
    });
  }

  JF_INLINE void load_values() const {
    if constexpr (Shared::kLoadsValues) {
      prefetch_map(params.v);
      u32 step = 0;
      shared.work.for_each([&](const Work& work) {
        work.for_each_key_tile([&](TileVisit visit, int) {
          load_tile<false>(shared.v.landing(), shared.v_ring.landing(), step++, work, visit, [] {});
        });
      });
    }
  }

  JF_INLINE void load_scales() const {
    u32 step = 0;
    shared.work.template for_each<true>([&](const Work& work) {
      work.for_each_key_tile([&](TileVisit visit, int) {
        shared.scales.load(step++, params, work, visit.tile * kTileKv);
      });
    });
  }

  JF_INLINE void fill_masks() const {
    u32 step = 0;
    shared.work.template for_each<true>([&](const Work& work) {
      work.for_each_key_tile([&](TileVisit visit, int) {
        Barrier& full = shared.k_ring.acquire(step);
        if (!visit.pattern_is_full) {
          const PatternOperands operands = {params.problem.patterns, work.example.pattern_entry};
          shared.masks.fill(
              shared.k_ring.stage(step),
              pattern_of<Config>(params.problem, operands, work.example.example, 0, {}),
              {work.first_row(), visit.tile * kTileKv});
        }
        full.arrive(), ++step;
      });
    });
  }

  JF_INLINE void load_bias() const {
    if (!shared.bias.kIsPresent) return;
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      work.for_each_key_tile([&](TileVisit visit, int) {
        shared.bias.load(shared.bias_ring, step++,
                         {params.bias, params.problem, work.example.example, work.head.head},
                         {work.first_row(), visit.tile * kTileKv});
      });
    });
  }
};

template <class Config, class Shared, class Params, class Consume>
JF_INLINE void keep_queries(const Params& params, Consume consume) {
  static_assert(Config::kThreads ==
                kGroupThreads * (1 + Config::kConvertingWarps / kGroupWarps + Shared::kGroups));
  const auto produce = [&](Shared& shared, int warp) {
    const QueryProducer<Config, Shared, Params> producer = {params, shared};
    static_assert(!Shared::kGathers ||
                  !(Config::Bias::kIsPresent || Shared::kConvertsWhileLoading));
    if constexpr (Shared::kGathers) {
      producer.gather(warp);
    } else {
      producer.load_by_roles(warp);
    }
  };
  constexpr int kRegisters = Config::kLoaderRegisters;
  if constexpr (Config::kConvertingWarps >= kGroupWarps) {
    // These spill with fewer.
    constexpr bool kIsBusy = Config::kHeadDim > 256 || Config::kScalesTokens ||
                             (Shared::kGathers && Config::kHasPattern);
    constexpr int kForConverters = kIsBusy ? 32 : 24;
    divide_roles<Config, Shared, kRegisters, kForConverters,
                 Config::kConvertingWarps / kGroupWarps>(
        produce, consume, [](Shared& shared, int warp) { convert_all<Config>(shared, warp); });
  } else {
    divide_roles<Config, Shared, kRegisters>(produce, consume);
  }
}

}  // namespace jaxflash::sm90
