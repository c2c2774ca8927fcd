// Masks and dropout as bits over a warp's tile. They need no scores, so they are worked out while
// the tensor cores run. With kTransposed, the tile's rows are keys and its columns are queries.
#pragma once

#include "core/tile.cuh"
#include "semantics/dropout.h"
#include "semantics/pattern.h"

namespace jaxflash {

// Where a tile starts within its sequence. With packed heads, `query` counts rows; see Packing.
struct TilePlace {
  int query, key;
};

template <bool kTransposed, int kHeads>
JF_INLINE FragmentBits band_bits(Band band, TilePlace first) {
  if (kTransposed) band = band.transposed(), first = {first.key, first.query};
  FragmentBits bits;
  JF_UNROLL for (int r = 0; r < 2; ++r) {
    const int row = Packing<kHeads>::query(first.query + Fragment<8>::row_of_half(r));
    const Span seen = band.keys_for({row, row + 1});
    bits.rows[r] =
        bits.columns_below(seen.end - first.key) & ~bits.columns_below(seen.begin - first.key);
  }
  return bits;
}

// The segment ids of a tile's columns. Each lane has one for each of a row's four lanes, so that a
// vote gives that lane's bits.
struct ColumnIds {
  int ids[4];

  template <int kCols>
  static JF_INLINE ColumnIds of(Segments segments, int side, int first_col) {
    const int own_col = lesser(lane_index() % 16, kCols / 8 - 1) * 8 + lane_index() / 16;
    const int* const of_run = &segments.id(side, (first_col & -8) + own_col);
    ColumnIds columns;
    JF_UNROLL for (int n = 0; n < 4; ++n)
      columns.ids[n] = load_global(of_run + 2 * n);
    return columns;
  }

  JF_INLINE uint4 equal_to(int id) const {
    const auto vote = [&](int n) { return __ballot_sync(kAllLanes, ids[n] == id); };
    return {vote(0), vote(1), vote(2), vote(3)};
  }
  JF_INLINE u32 own_equal_to(int id) const {
    u32 own = 0;
    JF_UNROLL for (int n = 0; n < 4; ++n) {
      const u32 votes = __ballot_sync(kAllLanes, ids[n] == id);
      if (lane_index() % 4 == n) own = votes;
    }
    return own;
  }
};

// A warp's rows have few different ids. It calls find(id) once for each, and then found(n, result)
// for this lane's rows that have that id.
template <int kRows, class Find, class Found>
JF_INLINE void for_each_id(const int (&ids)[kRows], Find find, Found found) {
  int id = ids[0], last = ids[0];
  JF_UNROLL for (int n = 1; n < kRows; ++n)
    id = lesser(id, ids[n]), last = greater(last, ids[n]);
  id = __reduce_min_sync(kAllLanes, id), last = __reduce_max_sync(kAllLanes, last);
#pragma unroll 1
  while (true) {
    const auto result = find(id);
    int next = last;
    JF_UNROLL for (int n = 0; n < kRows; ++n) {
      if (ids[n] == id) found(n, result);
      if (ids[n] > id) next = lesser(next, ids[n]);
    }
    if (id == last) return;
    id = __reduce_min_sync(kAllLanes, next);
  }
}

template <bool kTransposed, int kHeads, int kCols>
JF_INLINE FragmentBits segment_bits(Segments segments, int first_row, int first_col) {
  constexpr int kOfRows = kTransposed ? Segments::kKeys : Segments::kQueries;
  constexpr int kOfCols = kTransposed ? Segments::kQueries : Segments::kKeys;
  const ColumnIds columns = ColumnIds::of<kCols>(segments, kOfCols, first_col);
  int ids[2];
  JF_UNROLL for (int r = 0; r < 2; ++r) {
    const int row = Packing<kHeads>::query(first_row + Fragment<8>::row_of_half(r));
    ids[r] = load_global(&segments.id(kOfRows, row));
  }
  FragmentBits bits = {};
  for_each_id(
      ids, [&](int id) { return columns.own_equal_to(id); },
      [&](int r, u32 own) { bits.rows[r] = own; });
  return bits;
}

// Unless heads are packed, the tile starts at a multiple of its size on both axes. Joining
// positions with | shows the compiler that a pattern's loads and divisions serve many elements.
template <bool kTransposed, int kHeads, int kCols, class Pattern>
JF_INLINE FragmentBits bits_of_each_score(const Pattern& pattern, int first_row, int first_col) {
  constexpr int kRun = Pattern::kParts == 1 && kCols % 32 == 0 ? 32 : 16;
  using Run = Fragment<kRun>;
  FragmentBits bits = {};
  // Unrolled, a pattern of many parts would outgrow the registers.
#pragma unroll(Pattern::kParts == 1 ? kCols / kRun : 1)
  for (int done = 0; done < kCols; done += kRun) {
    FragmentBits own = {};
    JF_UNROLL for (int i = 0; i < Run::kSize; ++i) {
      const int row = kHeads == 1 ? first_row & -16 | Run::row(i)
                                  : Packing<kHeads>::query(first_row + Run::row(i));
      const int col = (first_col + done) & -kRun | Run::col(i);
      own.set(i, pattern.visible(kTransposed ? col : row, kTransposed ? row : col));
    }
    JF_UNROLL for (int r = 0; r < 2; ++r)
      bits.rows[r] |= own.rows[r] << done / 8;
  }
  return bits;
}

template <bool kTransposed, int kHeads, int kCols, class Pattern>
JF_INLINE FragmentBits pattern_bits(const Pattern& pattern, TilePlace first) {
  const int first_row = kTransposed ? first.key : first.query;
  const int first_col = kTransposed ? first.query : first.key;
  if constexpr (requires { pattern.id(0, 0); }) {
    return segment_bits<kTransposed, kHeads, kCols>(pattern, first_row, first_col);
  } else {
    return bits_of_each_score<kTransposed, kHeads, kCols>(pattern, first_row, first_col);
  }
}

// Turns both 16-bit draws in a word into 1 if it keeps its score, and 0 if not.
JF_INLINE u32 keeps_pair(u32 draws, int threshold) {
  const u32 below = greater(threshold - 1, 0) * 0x10001u, at = lesser(threshold, 0xffff) * 0x10001u;
  return __vminu2(__vmaxu2(draws, below), at) - (threshold - 1) * 0x10001u;
}

// Here `first.query` includes the query offset.
template <bool kTransposed, int kCols>
JF_INLINE FragmentBits dropout_bits(Dropout dropout, TilePlace first) {
  static_assert(kCols % 16 == 0);
  using Tile = Fragment<kCols>;
  FragmentBits bits = {};
  if constexpr (!kTransposed) {
    JF_UNROLL for (int n = 0; n < kCols / 16; ++n) {
      const u32 four = dropout.four_of(first.key + Tile::col(0)) + 4 * n;
      JF_UNROLL for (int r = 0; r < 2; ++r) {
        const auto draws = dropout.draw(first.query + Tile::row_of_half(r), four);
        bits.rows[r] += keeps_pair(draws.left, dropout.threshold) << 2 * n;
        bits.rows[r] += keeps_pair(draws.right, dropout.threshold) << (2 * n + 1);
      }
    }
    // A shuffle that moves nothing stops ptxas from putting the work off until the bits are used.
    for (u32& own : bits.rows) own = __shfl_sync(kAllLanes, own, lane_index());
  } else {
    // Two lanes hold one four of keys for two queries. Each draws for one query, and they swap.
    const int is_second = Tile::row(0) % 2;
    const u32 four = dropout.four_of(first.key + Tile::row(0));
    JF_UNROLL for (int n = 0; n < kCols / 8; ++n) {
      const auto draws = dropout.draw(first.query + Tile::col(4 * n) + is_second, four);
      bits.rows[0] += keeps_pair(draws.left, dropout.threshold) << n;
      bits.rows[1] += keeps_pair(draws.right, dropout.threshold) << n;
    }
    for (u32& own : bits.rows) {
      own = __byte_perm(own, __shfl_xor_sync(kAllLanes, own, 4), is_second ? 0x3276 : 0x5410);
    }
  }
  return bits;
}

// The same where `first.key` need not be a multiple of 16. If it is not, a thread's keys share no
// draws, and this takes four times as many.
template <bool kTransposed, int kCols>
JF_INLINE FragmentBits dropout_bits_anywhere(Dropout dropout, TilePlace first) {
  if (uniform(first.key) % 16 == 0) return dropout_bits<kTransposed, kCols>(dropout, first);
  using Tile = Fragment<kCols>;
  FragmentBits bits = {};
  JF_UNROLL for (int r = 0; r < 2; ++r) {
#pragma unroll 1
    for (int n = 0; n < kCols / 4; ++n) {
      const int i = n / 2 * 4 + n % 2, row = Tile::row_of_half(r), col = Tile::col(i);
      const int key = first.key + (kTransposed ? row : col);
      const u32 kept = dropout.kept(first.query + (kTransposed ? col : row), dropout.four_of(key));
      bits.rows[r] |= (kept >> dropout.place_in_four(key) & 1) << (n / 2 + n % 2 * 16);
    }
  }
  return bits;
}

}  // namespace jaxflash
