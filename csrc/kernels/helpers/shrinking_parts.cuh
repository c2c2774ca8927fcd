// How split_keys.cuh divides keys. Each thread has a divider for its own run of query tiles, and
// shows it one tile after the other:
//   next(whole)     gives the number of that tile's parts
//   tiles_of(part)  then gives the key tiles of each
#pragma once

#include "helpers/block_sums.cuh"
#include "work/whole_pieces.cuh"

namespace jaxflash {

// Early parts are large and late ones small, so that there are few, and blocks still end together.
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

}  // namespace jaxflash
