// Loads a tile of keys or values from pages. Dead rows and those past the length arrive as zeros.
//
// In both ways, pages are looked up before the stage is free, which hides the table's latency.
#pragma once

#include "async/token_ring.cuh"

namespace jaxflash {

// One thread has TMA take each run of rows that lies within a page. `tile` counts rows within the
// sequence, and acquire() waits until the stage is free. kAtOnce runs are looked up together.
template <int kRunRows, int kAtOnce, class Tile, int kStages, class Pages, class Acquire>
JF_INLINE void load_runs(Tile (&stages)[kStages], TokenRing<kStages>& ring, u32 use,
                         const TensorMap& map, const Pages& pages, TokenTile tile,
                         Acquire acquire) {
  constexpr int kRows = Tile::kRows, kStep = kAtOnce * kRunRows;
  const Corner from = tile.corner;
  const int kept = lesser(pages.length - from.row, kRows), runs = ceil_div(kept, kRunRows);
  int next[kAtOnce];
  JF_UNROLL for (int n = 0; n < kAtOnce; ++n)
    next[n] = pages.cache_row(from.row + n * kRunRows);
  acquire();
  Barrier& barrier = ring.template landing_of<kRows>(use, tile);
  if (tile.rows_to_keep > 0) barrier.arrive_expecting(sizeof stages[0] / (kRows / kRunRows) * runs);
#pragma unroll 1
  for (int first = 0; first < kept; first += kStep) {
    JF_UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const int row = first + n * kRunRows;
      const Corner corner = {from.batch, from.head, next[n], from.is_read_once};
      if (kStep < kRows) next[n] = pages.cache_row(from.row + row + kStep);
      if (n == 0 || row < kept) start_load(stages[ring.stage(use)], map, corner, barrier, 0, row);
    }
  }
  ring.finish(stages[ring.stage(use)], use, tile);
}

// For runs that are too short for TMA: kWarps gather a tile of kRows. Each takes an equal
// share of them, and eight lanes take each row of a panel. One lookup serves keys and values.
template <int kRows, int kWarps = kGroupWarps>
class RowGather {
 public:
  static constexpr int kWarpRows = kRows / kWarps;
  static_assert(kWarpRows % 4 == 0 && kWarpRows <= 32);

  // Nothing waits for its load until a RowGather is made of it.
  struct Lookup {
    int key, page;  // the key is -1 for a row that is dead or past the length

    Lookup() = default;
    template <class Pages, class Live>
    JF_INLINE Lookup(int warp, const Pages& pages, Live live, int first_key) {
      key = first_key + warp * kWarpRows + fresh_lane_index() % kWarpRows;
      page = pages.table().page_of(key);
      if (!(pages.has(key) && live.has(key))) key = -1;
    }
  };

  template <class Pages>
  JF_INLINE RowGather(int warp, const Pages& pages, Lookup found)
      : first_row_(warp * kWarpRows),
        cache_row_(found.key < 0 ? -1 : pages.table().row(found.key, found.page)) {}

  JF_INLINE bool has_all_rows() const { return __all_sync(kAllLanes, cache_row_ >= 0); }

  // Where the warp's nth row lies in the cache, or -1. All lanes must ask together.
  JF_INLINE int cache_row(int n) const { return __shfl_sync(kAllLanes, cache_row_, n); }

  // A thread's place in one of its rows.
  struct Source {
    const unsigned short* start;
    bool exists;
  };
  static constexpr int kOwnRows = kWarpRows / 4;

  // `cache` counts 16-bit columns.
  JF_INLINE Source source(Rows<const unsigned short> cache, int n, int lane) const {
    const int from = cache_row(4 * n + lane / 8);
    return {cache.at(greater(from, 0), lane % 8 * 8), from >= 0};
  }

  template <bool kIsReadOnce, class Tile>
  JF_INLINE void start_row(Tile& to, Source from, int n, int lane) const {
    constexpr int kCols = Tile::kWidth;
    // The warp's first row is often a multiple of eight, which leaves the swizzle alone.
    const u32 own_col = lane % 8 * 8, row = 4 * n + lane / 8 + (kWarpRows % 8 ? first_row_ : 0);
    const u32 band = row / 8 + (kWarpRows % 8 ? 0 : u32(first_row_) / 8);
    const u32 target = shared_address(to.at(band, row % 8, 0, 2 * own_col));
    JF_UNROLL for (int col = 0; col < kCols; col += kPanelCols) {
      start_copy<16, kIsReadOnce>(
          target + col / kPanelCols * to.kPanelBytes, from.start + col,
          from.exists && (col + kPanelCols <= kCols || col + own_col < kCols));
    }
  }

  template <bool kIsReadOnce, class Tile>
  JF_INLINE void start(Tile& to, Rows<const unsigned short> cache) const {
    const int lane = fresh_lane_index();
#pragma unroll 4
    for (int n = 0; n < kOwnRows; ++n) start_row<kIsReadOnce>(to, source(cache, n, lane), n, lane);
  }

  // The same by TMA, for a warp that has all its rows, in one page. The map's box holds as many.
  template <class Tile>
  JF_INLINE void start_run(Tile& to, const TensorMap& map, Corner from, Barrier& full) const {
    if (elect_one()) {
      full.expect(to.kPanels * kWarpRows * kPanelRowBytes);
      start_load(to, map, from, full, 0, first_row_);
    }
  }

  // The barrier counts the warps. The tensor cores need a fence before they read the tile.
  static JF_INLINE void finish(Barrier& full) { full.await_copies_too(), full.arrive_as_warp(); }

 private:
  int first_row_, cache_row_;
};

}  // namespace jaxflash
