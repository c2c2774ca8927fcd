// What the portable kernels' blocks do alike. Each takes one work item and keeps a tile of one
// axis, of which every warp owns some bands of 16 rows. The other axis goes by in two stages.
#pragma once

#include "math/score.cuh"
#include "sm80/mma.cuh"
#include "work/tile_table.cuh"

namespace jaxflash::sm80 {

constexpr int kStages = 2;

// A guess, which only shapes the order of work.
JF_INLINE u32 resident_blocks() {
  u32 multiprocessors;
  asm("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
  return 2 * multiprocessors;
}

// One thread describes the block's item in shared memory, which spares the others the registers.
// Returns false for an unused slot.
template <class Shared, class Params>
JF_INLINE bool describe(Shared& shared, const Params& params) {
  return __syncthreads_or(threadIdx.x == 0 && shared.describe(params));
}

// Which tiles the band lets a warp's rows see, and which it lets them see whole.
struct alignas(16) WarpTiles {
  Span seen, whole;

  // `band` has the warp's rows as its queries.
  static JF_INLINE WarpTiles of(Band band, Span rows, int tile) {
    if (rows.empty()) return {};
    return {band.keys_for(rows).tiles(tile), band.keys_for_each(rows).whole_tiles(tile)};
  }
};

// Calls load(visit, stage) for each tile of the walk, and a step later compute(visit, note, stage,
// load_next) if this warp sees any of it. convert(stage) comes between the two. `own` lies in
// shared memory, like all that every step looks up.
//
// With kLoadsLate, the next loads start only when compute() calls load_next(), so that their
// addresses can be found among its products. That must not branch, so the last tile loads twice.
template <bool kLoadsLate = false, class Walk, class Load, class Convert, class Compute>
JF_INLINE void stream(const Walk& walk, const WarpTiles& own, Load load, Convert convert,
                      Compute compute) {
  TileVisit next = walk.first();
  if (walk.has(next)) load(next, 0), convert(0);
  await_copies();
#pragma unroll 1
  for (u32 stage = 0; walk.has(next); stage ^= 1) {
    const TileVisit visit = next;
    const WarpTiles tiles = own;
    next = walk.after(visit);
    if (!kLoadsLate && walk.has(next)) load(next, stage ^ 1);
    const auto load_next = [&] {
      if (kLoadsLate) load(walk.has(next) ? next : visit, stage ^ 1);
    };
    const bool band_is_full = tiles.whole.has(visit.tile);
    if (tiles.seen.has(visit.tile)) {
      compute(visit, TileNote::of(visit.tile, false, band_is_full, visit.pattern_is_full), stage,
              load_next);
    } else {
      load_next();
    }
    if (walk.has(next)) convert(stage ^ 1);
    await_copies();
  }
}

}  // namespace jaxflash::sm80
