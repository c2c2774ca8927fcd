// The two sweeps of listed_backward.cuh over a query's list. Steps count through both.
//
// Once the keys and their sums outgrow L2, blocks share its lines only if they pass the same keys
// at the same time. Lists rise, so with Config::kFollowsLeader a sweep starts at the tile that the
// leading block has reached, and wraps round.
#pragma once

#include "async/pipeline.cuh"

namespace jaxflash::sm90 {

// The most tiles that any block has counted in a sweep. Only copies of 16 bytes pass L1 by.
struct alignas(16) Lead {
  u32 tiles;
};

// kKeepsCount is for one of the block's groups.
template <class Config, bool kKeepsCount>
struct Sweeps {
  Lead* const leads;  // zeroed, for each sweep
  Lead (&joined)[2];  // in shared memory, as each sweep found it
  const int keys, tiles = ceil_div(keys, Config::kTileKv);
  int first_tiles[2] = {};

  // By the whole block, which may start other copies meanwhile.
  template <class StartCopies>
  JF_INLINE void begin(StartCopies start_copies) {
    if constexpr (!Config::kFollowsLeader) return start_copies();
    start_joining(0), start_joining(1), end_copies();
    start_copies(), end_copies();
    await_copies_but<1>(), meet<Config::kThreads>(0);
    join(0);
  }

  // Once earlier steps' copies have landed. The list is read two steps ahead.
  JF_INLINE void begin_step(int step) {
    if (Config::kFollowsLeader && step + 3 == tiles) start_joining(1);
    if (Config::kFollowsLeader && step + 2 == tiles) join(1);
  }

  JF_INLINE void count_step(int step) const {
    if constexpr (Config::kFollowsLeader) {
      const int sweep = step >= tiles;
      raise_to(&leads[sweep].tiles, joined[sweep].tiles + step - sweep * tiles + 1, counts());
    }
  }

  // From the step's tile to the list's end.
  JF_INLINE int keys_left(int step) const {
    const int tile = step + (step < tiles ? first_tiles[0] : first_tiles[1] - tiles);
    return keys - (tile < tiles || !Config::kFollowsLeader ? tile : tile - tiles) * Config::kTileKv;
  }

 private:
  static JF_INLINE bool counts() { return kKeepsCount && threadIdx.x % kGroupThreads == 0; }

  JF_INLINE void start_joining(int sweep) const {
    if (counts()) start_copy(shared_address(joined + sweep), leads + sweep);
  }
  JF_INLINE void join(int sweep) { first_tiles[sweep] = uniform(joined[sweep].tiles) % tiles; }
};

}  // namespace jaxflash::sm90
