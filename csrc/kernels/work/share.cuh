// Split-KV with one share of the work for each block, or for each of a few that differ by heads.
//
// All tiles' steps lie end to end, and are cut into equal shares. If the tiles are nearly equal and
// nearly fill the shares, each counts as long as the longest, and none is cut. Every block of the
// forward and of merge_parts.cuh finds its own share, so no launch has to list them.
//
// A tile whose first part is in share s has the partial results from 2s on.
#pragma once

#include "work/whole_pieces.cuh"

namespace jaxflash {

// It lies in shared memory.
template <class Config>
class Share {
  static constexpr int kWarps = Config::kThreads / 32;

 public:
  // What starting an item and writing its results cost. It is less than any share.
  static constexpr int kItemSteps = ceil_div(192, Config::kTileKv);

  u32 first, end;  // among WholePieces
  // Of the first tile: the key tiles and the parts that earlier shares have, and all its parts.
  int earlier_tiles, earlier_parts, parts;
  bool cuts_no_tile;  // nor does any other share

  // By the whole block. A barrier must follow.
  JF_INLINE void find(const Problem& problem, const SplitScratch& split, int number) {
    const WholePieces<Config> wholes = {problem};
    if (threadIdx.x == 0)
      first = end = wholes.size(), earlier_tiles = 0, kept_tiles_ = 0, number_ = number;
    Totals own = {};
    wholes.for_each_own(
        [&](WholePiece whole, u32) { own += {steps_of(whole), 1, steps_of(whole)}; });
    const auto [before, all] = add_up(own, lesser(ceil_div(int(wholes.size()), 32), kWarps));

    const u64 if_cut = max((all.steps + split.shares - 1) / split.shares, u64(split.least_tiles));
    const u64 if_whole = u64(ceil_div(int(all.tiles), split.shares)) * all.longest;
    const bool is_level = if_whole <= if_cut + if_cut / 32 + kItemSteps;
    if (threadIdx.x == 0) cuts_no_tile = is_level;
    const u64 size = is_level ? if_whole : if_cut, low = number * size, high = low + size;
    u64 stop = is_level ? u64(before.tiles) * all.longest : before.steps;
    wholes.for_each_own([&](WholePiece whole, u32 n) {
      const u64 begin = stop, keys = begin + kItemSteps;
      stop += is_level ? all.longest : steps_of(whole);
      if (begin <= low && low < stop) first = n;
      if (keys < low && low < stop) {
        earlier_tiles = low - keys, earlier_parts = (low - keys - 1) / size + 1;
        parts = earlier_parts + (stop - low - 1) / size + 1;
      }
      if (begin < high && high <= stop) end = n + (keys < high);
      if (keys < high && high < stop) kept_tiles_ = high - keys;
    });
  }

  JF_INLINE int first_partial() const { return 2 * (number_ - earlier_parts); }

  // The share's part of a tile from `first` to `end`.
  JF_INLINE Piece part_of(const Problem& problem, u32 n) const {
    Piece piece = WholePieces<Config>{problem}[n].piece;
    if (n + 1 == end && kept_tiles_ > 0)
      piece.key_tiles.end = piece.key_tiles.begin + kept_tiles_, piece.partial = 2 * number_;
    if (n == first && earlier_tiles > 0) {
      piece.key_tiles.begin += earlier_tiles, piece.is_first = false;
      piece.partial = first_partial() + earlier_parts;
    }
    return piece;
  }

 private:
  struct Totals {
    u64 steps;
    u32 tiles, longest;

    JF_INLINE void operator+=(Totals more) {
      steps += more.steps, tiles += more.tiles, longest = max(longest, more.longest);
    }
  };
  struct Sums {
    Totals before, all;  // the first lacks `longest`
  };

  static JF_INLINE u32 steps_of(const WholePiece& whole) {
    return kItemSteps + greater(whole.piece.key_tiles.size(), 1);
  }

  // Only the first `warps` have tiles.
  JF_INLINE Sums add_up(Totals own, int warps) {
    const int warp = warp_index();
    const Totals running = {running_sum(own.steps), running_sum(own.tiles),
                            __reduce_max_sync(kAllLanes, own.longest)};
    if (lane_index() == 31) of_warps_[warp] = running;
    __syncthreads();
    Sums sums = {{running.steps - own.steps, running.tiles - own.tiles}};
#pragma unroll 4
    for (int n = 0; n < warps; ++n) {
      if (n < warp) sums.before += of_warps_[n];
      sums.all += of_warps_[n];
    }
    return sums;
  }

  int number_;
  int kept_tiles_;  // of the last tile, if later shares have the others; or else 0
  Totals of_warps_[kWarps];
};

// A forward's block takes one run of packed heads of its share.
template <class Config>
struct ShareItems {
  const Share<Config>& share;
  const Problem& problem;

  static JF_INLINE u32 packs(const Problem& problem) {
    return u32(problem.heads) / Config::kPackedHeads;
  }
  static JF_INLINE int number(const Problem& problem) { return blockIdx.x / packs(problem); }

  JF_INLINE PieceItem operator[](u32 n) const {
    return {share.part_of(problem, n), int(blockIdx.x % packs(problem))};
  }
};

}  // namespace jaxflash
