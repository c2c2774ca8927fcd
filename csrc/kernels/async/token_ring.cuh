// Loads tiles of tokens so that dead rows (see live.h) and those past a length arrive as zeros.
//
// Such rows may hold anything, and 0 * NaN would reach a product. TMA clips only at the end of the
// array, so a tile that has them lands on a barrier of its own, and a second copy then overwrites
// them. (A tensor map with overlapping axes could clip them, but TMA faults unless the map's base
// and extent are backed by memory.)
#pragma once

#include "async/load.cuh"

namespace jaxflash {

__device__ uint4 zero_rows[256 * kPanelRowBytes / sizeof(uint4)];

struct TokenTile {
  Corner corner;
  int rows_to_keep;    // counted from the tile's start; may be more than it has
  int spare_rows = 0;  // that the map's box leaves out
  bool has_dead_rows = false;
  const u32* const* live_words = nullptr;  // in shared memory, which spares registers

  // `may_have_some` is false for a tile that the mask does not cut. Otherwise the tile must not be
  // packed, nor start before its array.
  template <int kRows>
  JF_INLINE TokenTile with_dead_rows(bool may_have_some, const u32* const* words) const {
    TokenTile tile = *this;
    tile.live_words = words;
    if (!may_have_some) return tile;
    u32 any = 0;
    JF_UNROLL for (int row = 0; row < kRows; row += 32)
      any |= tile.dead_rows<kRows>(row);
    tile.has_dead_rows = any;
    return tile;
  }

  // A bit for each of 32 rows, as far as the tile reaches.
  template <int kRows>
  JF_INLINE u32 dead_rows(int first) const {
    const u32* const words = *live_words + u32(corner.row + first) / 32;
    const u32 dead = ~__funnelshift_r(load_global(words), load_global(words + 1), corner.row);
    return kRows % 32 && kRows - first < 32 ? dead & (1u << kRows % 32) - 1 : dead;
  }

  template <int kRows>
  JF_INLINE bool is_whole() const {
    return rows_to_keep >= kRows && !has_dead_rows;
  }

  // `first` counts within the sequence.
  static JF_INLINE TokenTile of_queries(const Problem& problem, int batch, int head,
                                        const Sequence& sequence, int first) {
    return of({batch, head, sequence.query_start + first},
              sequence.query_start + sequence.band.query_length, problem.query_rows);
  }
  // With packed heads, the map has its heads and rows the other way round.
  template <int kRows, int kHeads>
  JF_INLINE TokenTile packed() const {
    if (kHeads == 1) return *this;
    return {{corner.batch, corner.row, corner.head},
            lesser(rows_to_keep, kRows / kHeads) * kHeads,
            kRows % kHeads};
  }
  static JF_INLINE TokenTile of_keys(const Problem& problem, int batch, int head,
                                     const Sequence& sequence, int first) {
    return of({batch, head, sequence.key_start + first},
              sequence.key_start + sequence.band.key_length, problem.key_rows);
  }

 private:
  static JF_INLINE TokenTile of(Corner corner, int end, int array_end) {
    return {corner, end == array_end ? kMaxLength : greater(end - corner.row, 0)};
  }
};

template <int kStages>
struct TokenRing : Ring<kStages> {
  Barrier landed;
  u32 landings;

  JF_INLINE void init(int readers, int writers = 1) {
    Ring<kStages>::init(readers, writers);
    landed.init(1);
    landings = 0;
  }

  template <int kRows>
  JF_INLINE Barrier& landing_of(u32 use, TokenTile from) {
    return from.is_whole<kRows>() ? this->full[this->stage(use)] : landed;
  }

  // The caller has acquired the stage, and must call finish() before it starts another.
  template <class Tile, int kRows = Tile::kRows>
  JF_INLINE void start(Tile& tile, u32 use, const TensorMap& map, TokenTile from,
                       int first_col = 0) {
    if (from.rows_to_keep == 0) return;
    Barrier& barrier = landing_of<kRows>(use, from);
    barrier.arrive_expecting(sizeof tile.panels / kRows * (kRows - from.spare_rows));
    start_load(tile, map, from.corner, barrier, first_col);
  }

  template <class Tile, int kRows = Tile::kRows>
  JF_INLINE void finish(Tile& tile, u32 use, TokenTile from) {
    static_assert(kRows * kPanelRowBytes <= sizeof zero_rows);
    if (from.is_whole<kRows>()) return;
    if (from.rows_to_keep > 0) landed.wait(landings++ % 2);
    Barrier& full = this->full[this->stage(use)];
    const auto zero = [&](int first, int rows) {
      for (auto& panel : tile.panels)
        start_load(panel + first * kPanelRowBytes, zero_rows, rows * kPanelRowBytes, full);
    };
    constexpr int kRowBytes = sizeof tile.panels / kRows;
#pragma unroll 1
    for (int row = 0; from.has_dead_rows && row < lesser(kRows, from.rows_to_keep); row += 32) {
      const u32 kept =
          __funnelshift_lc(~0u, 0, from.rows_to_keep - row);  // so none is zeroed twice
#pragma unroll 1
      for (u32 dead = from.dead_rows<kRows>(row) & kept; dead;) {
        const u32 later = dead & dead + (dead & -dead);  // the carry clears the first run
        full.expect(__popc(dead ^ later) * kRowBytes);
        zero(row + __ffs(dead) - 1, __popc(dead ^ later));
        dead = later;
      }
    }
    if (from.has_dead_rows && from.rows_to_keep >= kRows) return full.arrive();
    full.arrive_expecting((kRows - from.rows_to_keep) * kRowBytes);
    zero(from.rows_to_keep, kRows - from.rows_to_keep);
  }

  template <class Tile>
  JF_INLINE void load(Tile (&stages)[kStages], u32 use, const TensorMap& map, TokenTile from) {
    this->acquire(use);
    start(stages[this->stage(use)], use, map, from);
    finish(stages[this->stage(use)], use, from);
  }
};

}  // namespace jaxflash
