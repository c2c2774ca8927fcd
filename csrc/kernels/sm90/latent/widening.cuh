// 8-bit keys in latent_forward.cuh. Shared memory has no room for them apart, so each panel lands
// on the first of the two that it becomes, and the summing groups widen it in place.
#pragma once

#include "sm90/latent/storage.cuh"

namespace jaxflash::sm90 {

// A warp takes four rows of a panel at a time. Eight lanes take half of each of two rows, which lie
// in different banks both before and after.
template <class Config, class Halfway>
JF_INLINE void widen_keys(LatentShared<Config>& shared, u32 use, int warp, Halfway halfway) {
  constexpr int kWarps = LatentShared<Config>::kSummingWarps, kFours = Config::kTileKv / 4;
  const u32 slot = shared.ring.stage(use);
  using Narrow = typename LatentStage<Config>::Landing;
  Narrow& narrow = shared.stages[slot].landing();
  constexpr int kBlocks = kFours * Narrow::kPanels, kEach = ceil_div(kBlocks, kWarps);
  constexpr int kWholeBlocks = kFours * (Narrow::kWidth / kPanelCols);
  static_assert(kFours % 2 == 0 && kWarps % 2 == 0, "so a thread's rows have one swizzle");

  const int lane = fresh_lane_index(), is_second = lane / 4 % 2, row = lane / 8 ^ is_second;
  const int in_band = warp % 2 * 4 + row, before = warp % 2 * 4 * kPanelRowBytes;
  const int from = narrow.swizzled(in_band, lane % 8 * 16) - before;
  const int to =
      narrow.swizzled(in_band, lane % 4 * 32) - before + is_second * Narrow::kPanelBytes / 2;
  const auto block = [&](int n) { return u32(n * kWarps + warp); };
  const auto start = [&](int n) {
    return narrow.panels[block(n) / kFours] + block(n) % kFours * 4 * kPanelRowBytes;
  };
  const auto is_below = [&](int n, int count) {
    return (n + 1) * kWarps <= count || block(n) < count;
  };

  shared.ring.wait(use);
  uint4 pieces[2];
  float scales[2] = {};
  JF_UNROLL for (int n = -1; n < kEach; ++n) {
    if (const int next = n + 1; next < kEach && is_below(next, kBlocks)) {
      pieces[next % 2] = *reinterpret_cast<const uint4*>(start(next) + from);
      if (Config::kScalesTokens)
        scales[next % 2] = shared.scales[slot][block(next) % kFours * 4 + row];
    }
    __syncwarp();
    if (n == (kEach - 1) / 2) halfway();
    if (n >= 0 && (is_below(n, kWholeBlocks) || (is_below(n, kBlocks) && !is_second)))
      put_widened<Config, typename Config::Element>(start(n), to, pieces[n % 2], scales[n % 2]);
  }
  shared.widened[slot].arrive_as_warp();
}

}  // namespace jaxflash::sm90
