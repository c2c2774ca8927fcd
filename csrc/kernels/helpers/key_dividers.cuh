// The two ways in which split_keys.cuh divides keys. Each thread has a divider for its own run of
// query tiles, and shows it one tile after the other:
//   next(whole)     gives the number of that tile's parts
//   tiles_of(part)  then gives the key tiles of each
#pragma once

#include "work/pieces.cuh"

namespace jaxflash {

// Sums over the threads before this one, and over all.
template <int kCount, int kThreads>
struct BlockSums {
  u64 before[kCount], total[kCount];

  JF_INLINE explicit BlockSums(const u64 (&own)[kCount]) {
    __shared__ u64 of_warp[kThreads / 32][kCount];
    JF_UNROLL for (int i = 0; i < kCount; ++i) {
      const u64 running = running_sum(own[i]);
      if (lane_index() == 31) of_warp[warp_index()][i] = running;
      before[i] = running - own[i], total[i] = 0;
    }
    __syncthreads();
    JF_UNROLL for (int warp = 0; warp < kThreads / 32; ++warp) {
      JF_UNROLL for (int i = 0; i < kCount; ++i) {
        if (warp < warp_index()) before[i] += of_warp[warp][i];
        total[i] += of_warp[warp][i];
      }
    }
  }
};

// A tile of queries with all its keys.
struct WholePiece {
  Piece piece;
  Span queries;  // that the sequence owns
  int query_start, query_length;
};

// For blocks that claim pieces. Early parts are large and late ones small, so that there are few,
// and the blocks still end together.
template <class Config>
class ShrinkingParts {
 public:
  // By the whole block. for_each(body) calls body(whole) for the thread's tiles.
  template <class ForEach>
  JF_INLINE ShrinkingParts(const SplitKeysParams& params, ForEach for_each)
      : params_(params), packs_(params.problem.heads / Config::kPackedHeads) {
    if (!params.first_share) return;
    u64 steps[1] = {};
    for_each([&](WholePiece whole) { steps[0] += u64(whole.piece.key_tiles.size()) * packs_; });
    const BlockSums<1, Config::kThreads> sums(steps);
    all_steps_ = sums.total[0], steps_left_ = sums.total[0] - sums.before[0];
  }

  // Rounding the size up and the count down keeps within KeySplits.most_partials.
  JF_INLINE int next(const WholePiece& whole) {
    const int tiles = whole.piece.key_tiles.size();
    float size = params_.split.least_tiles;
    if (params_.first_share) {
      size = fmaxf(size, fmaxf(float(steps_left_) / params_.first_share,
                               float(all_steps_) / params_.least_share));
      steps_left_ -= u64(tiles) * packs_;
    }
    const int most = whole.query_length > params_.most_queries ? 1 : params_.split.most_parts;
    const int parts = lesser(greater(tiles / __float2uint_ru(size), 1), most);
    each_ = tiles / parts, longer_parts_ = tiles % parts;
    return parts;
  }
  JF_INLINE int tiles_of(int part) const { return each_ + (part < longer_parts_); }

 private:
  const SplitKeysParams& params_;
  int packs_, each_, longer_parts_;
  u64 all_steps_, steps_left_;  // over all heads
};

// For blocks that each take one share. All tiles' steps lie end to end, and are cut into equal
// shares, so no share has more than two partial results. If the tiles are nearly equal and nearly
// fill the shares, each counts as long as the longest, and none is cut.
template <class Config>
class EqualShares {
  // What starting an item and writing its results cost.
  static constexpr int kItemSteps = ceil_div(128, Config::kTileKv);

 public:
  template <class ForEach>
  JF_INLINE EqualShares(const SplitKeysParams& params, ForEach for_each) : params_(params) {
    __shared__ u32 longest;
    if (threadIdx.x == 0) longest = 0;
    __syncthreads();
    enum { kTiles, kSteps, kSums };
    u64 own[kSums] = {};
    u32 own_longest = 0;
    for_each([&](WholePiece whole) {
      const u32 steps = kItemSteps + real_steps(whole);
      ++own[kTiles], own[kSteps] += steps, own_longest = max(own_longest, steps);
    });
    own_longest = __reduce_max_sync(kAllLanes, own_longest);
    if (lane_index() == 0) atomicMax(&longest, own_longest);
    const BlockSums<kSums, Config::kThreads> sums(own);

    const u64 if_cut = max((sums.total[kSteps] + params.shares - 1) / params.shares,
                           u64(params.split.least_tiles));
    const u64 if_whole = u64(ceil_div(int(sums.total[kTiles]), params.shares)) * longest;
    level_ = if_whole <= if_cut + if_cut / 32 + kItemSteps ? longest : 0;
    size_ = level_ ? if_whole : if_cut;
    end_ = level_ ? sums.before[kTiles] * level_ : sums.before[kSteps];
    all_steps_ = level_ ? sums.total[kTiles] * level_ : sums.total[kSteps];
  }

  JF_INLINE int next(const WholePiece& whole) {
    tiles_ = whole.piece.key_tiles.size(), begin_ = end_;
    end_ += level_ ? level_ : kItemSteps + real_steps(whole);
    first_share_ = (begin_ + kItemSteps) / size_;
    return (end_ - 1) / size_ - first_share_ + 1;
  }
  JF_INLINE int tiles_of(int part) const {
    const u64 first = begin_ + kItemSteps, from = (first_share_ + part) * size_;
    return min(from + size_, first + tiles_) - max(from, first);
  }

  // For the shares that start within the last tile, whose first piece this is.
  JF_INLINE void note_starts(int piece) const {
    for (int share = (begin_ + size_ - 1) / size_; share * size_ < end_; ++share)
      params_.split.share_starts[share] = piece + greater(share - first_share_, 0);
  }
  // By the whole block, for the others, and for the end of the last.
  JF_INLINE void note_ends(int pieces) const {
    for (int share = threadIdx.x; share <= params_.shares; share += blockDim.x) {
      if (share * size_ >= all_steps_) params_.split.share_starts[share] = pieces;
    }
  }

 private:
  static JF_INLINE int real_steps(const WholePiece& whole) {
    return greater(whole.piece.key_tiles.size(), 1);
  }

  const SplitKeysParams& params_;
  u64 size_, all_steps_, begin_, end_;
  u32 level_;  // the steps that every tile counts as, or 0
  int tiles_, first_share_;
};

}  // namespace jaxflash
