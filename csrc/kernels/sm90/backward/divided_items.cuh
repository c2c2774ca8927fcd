// Long items can leave much of the card idle at the end of the backward kernel: the last ones, if
// all have one length, and under a causal mask the first ones, if they are a block's whole share.
// So those are divided by queries into runs. Each warp stores its part of dk and dv, and the one
// that is last to do so adds them up, in a fixed order.
#pragma once

#include "core/tile.cuh"

namespace jaxflash::sm90 {

struct Run {
  static constexpr int kWhole = -1;
  int item;  // among the divided ones, or kWhole
  int number;

  JF_INLINE bool is_whole() const { return item == kWhole; }
};

// Says which item a block has claimed, and which run of it.
template <int kRuns>
struct DividedOrder {
  const DividedItems& divided;
  u32 all;

  JF_INLINE u32 items() const { return kRuns == 1 ? 0 : min(u32(divided.items), all); }
  JF_INLINE u32 size() const { return all + items() * (kRuns - 1); }
  JF_INLINE u32 within_whole(u32 count) const { return min(count, all - items()); }

  JF_INLINE Run run(u32 index) const {
    const u32 own = index - within_whole(divided.claimed_after);
    if (own >= items() * kRuns) return {Run::kWhole, 0};
    return {int(own / kRuns), int(own % kRuns)};
  }
  JF_INLINE u32 item(u32 index, Run run) const {
    if (kRuns == 1) return index;
    const u32 first = within_whole(divided.first);
    if (!run.is_whole()) return first + run.item;
    if (index >= within_whole(divided.claimed_after)) index -= items() * kRuns;
    return index < first ? index : index + items();
  }
};

// These two give the place of the next part.
template <int kCols>
JF_INLINE float4* store_part(float4* to, const Fragment<kCols>& part) {
  JF_UNROLL for (int i = 0; i < part.kSize; i += 4)
    __stcg(to + 8 * i, part.four(i));
  return to + 8 * part.kSize;
}

template <int kCols>
JF_INLINE const float4* add_part(Fragment<kCols>& total, const float4* from) {
  JF_UNROLL for (int i = 0; i < total.kSize; i += 4)
    total.add_four(i, __ldcg(from + 8 * i));
  return from + 8 * total.kSize;
}

// Returns whether this warp now holds the sums over all runs.
template <int kRuns, class... Sums>
JF_INLINE bool join_runs(const DividedItems& divided, Run run, int warp, Sums&... sums) {
  constexpr int kOfPart = 8 * (Sums::kSize + ...);
  const int place = run.item * divided.kWarps + warp;
  float4* const parts =
      reinterpret_cast<float4*>(divided.parts) + place * kRuns * kOfPart + fresh_lane_index();
  float4* to = parts + run.number * kOfPart;
  ((to = store_part(to, sums)), ...);
  __syncwarp();
  u32 earlier = 0;
  if (fresh_lane_index() == 0) earlier = increment_ordered(divided.arrivals + place);
  __syncwarp();
  if (uniform(earlier) + 1 < kRuns) return false;
  (sums.clear(), ...);
#pragma unroll 1
  for (int number = 0; number < kRuns; ++number) {
    const float4* from = parts + number * kOfPart;
    ((from = add_part(sums, from)), ...);
  }
  return true;
}

}  // namespace jaxflash::sm90
