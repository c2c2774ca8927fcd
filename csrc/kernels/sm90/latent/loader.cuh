// The loading group of latent_forward.cuh. Three warps gather keys, from pages of any size, and the
// fourth claims work.
#pragma once

#include "sm90/forward/query_pipeline.cuh"
#include "sm90/latent/storage.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct LatentLoader {
  using Work = QueryItem<Config>;
  using Stage = LatentStage<Config>;
  using Producer = QueryProducer<Config, LatentShared<Config>, ForwardParams>;
  static constexpr int kWarps = LatentShared<Config>::kGatheringWarps;
  using Gather = RowGather<Stage::kKeys, kWarps>;
  static_assert(Gather::kWarpRows == 16);

  const ForwardParams& params;
  LatentShared<Config>& shared;
  const int warp;

  JF_INLINE void run() const {
    if (warp < kWarps) return gather();
    if (!elect_one()) return;
    if constexpr (Config::kTakesShare) {
      take_share();
    } else {
      Producer{params, shared}.claim_and_load_queries();
    }
  }

 private:
  JF_INLINE void take_share() const {
    const ShareItems<Config> items = {shared.share, params.problem};
    u32 round = 0;
#pragma unroll 1
    for (u32 n = shared.share.first; n < shared.share.end; ++n) {
      if (Producer{params, shared}.begin_item(items, n, round)) shared.work.await_request(round++);
    }
    shared.work.close(round);
  }

  JF_INLINE void gather() const {
    u32 use = 0;
    shared.work.template for_each<true>([&](const Work& work) {
      UpcomingRows<Config, kWarps> upcoming(work, warp);
      if (elect_one()) load_queries(work, use);
      __syncwarp(), ++use;
      work.for_each_key_tile([&](TileVisit visit, int left) {
        if (warp == 0 && elect_one()) shared.work.request_in_time(left, greater(work.steps, 1));
        const Gather rows = upcoming.next();
        const TileNote note = work.note(visit, left);
        const u32 slot = shared.ring.stage(use);
        copy_tile(work, rows, use);
        if constexpr (Config::kScalesTokens) copy_scales(work, rows, slot);
        if (threadIdx.x == kGroupThreads) shared.notes[slot] = note;
        shared.ring.full[slot].arrive_as_warp(), ++use;
        if (Config::kPrefetchesHalves && left > 1) prefetch_half(work, visit.tile - 1);
      });
    });
  }

  // Their held channels, by one lane of each warp.
  JF_INLINE void load_queries(const Work& work, u32 use) const {
    Barrier& full = shared.ring.acquire(use);
    if (warp > 0) return full.arrive();
    auto& to = shared.stages[shared.ring.stage(use)].queries;
    const TokenTile from = Producer{params, shared}.queries_of(work);
    shared.ring.start(to, use, params.q, from, shared.kFirstHeld);
    shared.ring.finish(to, use, from);
  }

  // The products wait for these copies, so all else is done before the stage is free.
  JF_INLINE void copy_tile(const Work& work, Gather rows, u32 use) const {
    auto& to = shared.stages[shared.ring.stage(use)].landing();
    if (Config::kLoadsRuns && rows.has_all_rows()) {
      const Corner from = {work.key_entry, work.kv_head, rows.cache_row(0), Config::kStreamsKeys};
      return rows.start_run(to, params.k, from, shared.ring.acquire(use));
    }
    const int lane = fresh_lane_index();
    typename Gather::Source sources[rows.kOwnRows];
    JF_UNROLL for (int n = 0; n < rows.kOwnRows; ++n) {
      sources[n] = rows.source(work.key_pages.cache, n, lane);
      asm volatile("" : "+l"(sources[n].start));
    }
    Barrier& full = shared.ring.acquire(use);
    JF_UNROLL for (int n = 0; n < rows.kOwnRows; ++n)
      rows.template start_row<Config::kStreamsKeys>(to, sources[n], n, lane);
    full.await_copies_too();
  }

  // Three stages hide too little of memory's latency. So two blocks that share their keys each
  // bring half of the next tile into L2.
  JF_INLINE void prefetch_half(const Work& work, int tile) const {
    constexpr int kRows = Gather::kWarpRows / 2;
    const int key = tile * Stage::kKeys + warp * Gather::kWarpRows + blockIdx.x % 2 * kRows;
    const auto& pages = work.key_pages;
    if (elect_one())
      prefetch(pages.cache.at(pages.table().row(key), 0), kRows * Config::kHeadDim * 2);
    __syncwarp();
  }

  JF_INLINE void copy_scales(const Work& work, Gather rows, u32 slot) const {
    const int lane = fresh_lane_index(), from = rows.cache_row(lane);
    if (lane < Gather::kWarpRows) {
      const auto scales = work.token_scales(params.key_scales, work.key_entry);
      start_copy<4>(shared_address(&shared.scales[slot][Gather::kWarpRows * warp + lane]),
                    scales.at(greater(from, 0), 0), from >= 0);
    }
    shared.ring.full[slot].await_copies_too();
  }
};

}  // namespace jaxflash::sm90
