// What Hopper's kernels for wide heads share. No block can hold a tile's operands or its results,
// so attention becomes two kinds of plain product, each of 128 rows:
//
//   scores = rows * columns^T        results += weights * tokens, for a slice of the channels
//
// The weights pass from one to the other through global memory. At 2 bytes for each 2 * head size
// FLOP, that costs far less than finding them again for each slice.
//
// In warpgroup 0, one warp claims work, one loads the left operands and one the right ones, 64
// columns to a stage. Two warpgroups compute, with 64 rows each.
//
//   barriers   filled by       freed by
//   work       claiming warp   every other warp, after the item's last use
//   left       left warp       each consumer warp, after the stage's product
//   right      right warp      likewise
#pragma once

#include "async/token_ring.cuh"
#include "sm90/wgmma.cuh"
#include "work/schedule.cuh"

namespace jaxflash::sm90::sliced {

constexpr int kRows = 128, kDepth = 64, kWarps = 2 * kGroupWarps;

// One term of 64 queries' weights for 64 keys, in global memory as in shared.
template <class Config>
using WeightBlock = MatrixTile<typename Config::Element::Term, kDepth, kDepth>;
constexpr int kBlockBytes = 2 * kDepth * kDepth;

// How a result's channels are divided, so that the registers hold a slice.
template <class Config, int kChannelCount>
struct Slices {
  static constexpr int kChannels = kChannelCount;
  static constexpr int kCount = ceil_div(kChannels, Config::kSliceChannels);
  static constexpr int kWidth = 8 * ceil_div(kChannels, 8 * kCount);
  using Tokens = PanelTile<kDepth, kWidth>;

  static JF_INLINE int width(int slice) {
    return kChannels % kWidth ? lesser(kChannels - slice * kWidth, kWidth) : kWidth;
  }
};

// A right stage has room for kCols tokens by 64 channels, or for the other way round.
template <int kCols, class Work>
struct Stages {
  static constexpr int kCount = kCols > kRows ? 4 : 6;

  PanelTile<kRows, kDepth> left[kCount];
  PanelTile<kCols, kDepth> right[kCount];
  Ring<kCount> left_ring;
  TokenRing<kCount> right_ring;
  WorkQueue<Work> work;

  JF_INLINE void init() { left_ring.init(kWarps), right_ring.init(kWarps), work.init(kWarps + 2); }

  template <class Tile>
  JF_INLINE Tile& left_as(u32 use) {
    return reinterpret_cast<Tile&>(left[left_ring.stage(use)]);
  }
  template <class Tile>
  JF_INLINE Tile& right_as(u32 use) {
    static_assert(sizeof(Tile) <= sizeof right[0]);
    return reinterpret_cast<Tile&>(right[right_ring.stage(use)]);
  }
};

// Either loading warp. Each float32 term is a stage of its own.
template <class Config, class Shared>
struct Loader {
  static constexpr int kTerms = Config::Element::kTerms;
  Shared& shared;
  u32 use = 0;

  // One side of a product of scores. What dead tokens give is hidden, so they need not be zeros.
  template <bool kIsLeft, int kTokens, int kChannels>
  JF_INLINE void load_tokens(const TensorMap& map, Corner corner) {
    using Tile = PanelTile<kTokens, kDepth>;
#pragma unroll 1
    for (int col = 0; col < kChannels; col += kDepth) {
      for_each_pair([&](TermPair terms) {
        const u32 stage = shared.left_ring.stage(use);
        Tile& to =
            *static_cast<Tile*>(kIsLeft ? (void*)(shared.left + stage) : shared.right + stage);
        Barrier& full = kIsLeft ? shared.left_ring.acquire(use) : shared.right_ring.acquire(use);
        full.arrive_expecting(sizeof to);
        JF_UNROLL for (int row = 0; row < kTokens; row += kDepth) {
          start_load(to, map, {corner.batch, corner.head, corner.row + row}, full,
                     (kIsLeft ? terms.left : terms.right) * kChannels + col, row);
        }
      });
    }
  }

  // A block for each group. Both distances are in blocks.
  JF_INLINE void load_weights(const char* first, int to_second, int to_next_term) {
    for_each_pair([&](TermPair terms) {
      auto& to = shared.template left_as<WeightBlock<Config>[2]>(use);
      Barrier& full = shared.left_ring.acquire(use);
      full.arrive_expecting(sizeof to);
      JF_UNROLL for (int group = 0; group < 2; ++group) {
        const int block = terms.left * to_next_term + group * to_second;
        start_load(to + group, first + block * kBlockBytes, kBlockBytes, full);
      }
    });
  }

  // The 64 tokens that they weigh.
  template <class Result>
  JF_INLINE void load_slice(const TensorMap& map, TokenTile rows, int slice) {
    for_each_pair([&](TermPair terms) {
      auto& to = shared.template right_as<typename Result::Tokens>(use);
      shared.right_ring.acquire(use);
      shared.right_ring.start(to, use, map, rows,
                              terms.right * Result::kChannels + slice * Result::kWidth);
      shared.right_ring.finish(to, use, rows);
    });
  }

 private:
  template <class Body>
  JF_INLINE void for_each_pair(Body body) {
#pragma unroll 1
    for (int n = 0; n < TermPair::count(kTerms); ++n, ++use) body(TermPair::of(n, kTerms));
  }
};

// A computing warp.
template <class Config, class Shared>
struct Multiplier {
  using Element = typename Config::Element;
  Shared& shared;
  const int warp;
  u32 use = 0;

  JF_INLINE int group() const { return warp / kGroupWarps; }

  template <int kChannels, int kCols>
  JF_INLINE void find_scores(Fragment<kCols>& scores) {
    scores.clear();
    add_stages(scores, ceil_div(kChannels, kDepth), [&](TermPair) {
      const auto& left = shared.template left_as<PanelTile<kRows, kDepth>>(use);
      const auto& right = shared.template right_as<PanelTile<kCols, kDepth>>(use);
      start_product<kDepth, kAdd>(scores, left.summed_along_columns(64 * group()),
                                  right.summed_along_columns());
    });
  }

  // Writes the warp's rows of its group's block.
  JF_INLINE void put_weights(const Fragment<kDepth>& from, char* block, int to_next_term) const {
    PackedFragment<Element, kDepth> weights;
    weights.pack(from);
    using Block = WeightBlock<Config>;
    char* const own = block + warp % kGroupWarps * 2 * Block::kBandBytes + 4 * lane_index();
    JF_UNROLL for (int i = 0; i < weights.kSize; ++i) {
      const int term = i / weights.kTermSize, m = i % weights.kTermSize;
      store_streaming(own + term * to_next_term * kBlockBytes + m % 2 * Block::kBandBytes +
                          m / 2 * Block::kMatrixBytes,
                      weights.x[i]);
    }
  }

  // The present stage's operands, in a product of the second kind.
  JF_INLINE WeightBlock<Config>& weights() const {
    return shared.template left_as<WeightBlock<Config>[2]>(use)[group()];
  }
  template <class Result>
  JF_INLINE auto tokens() const {
    return shared.template right_as<typename Result::Tokens>(use).summed_along_rows();
  }

  // Each stage's product starts before the last one's is awaited.
  template <int kCols, class Start>
  JF_INLINE void add_stages(Fragment<kCols>& sums, int steps, Start start) {
    constexpr u32 kPairs = TermPair::count(Element::kTerms);
    const int stages = steps * kPairs;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ++use) {
      shared.left_ring.wait(use), shared.right_ring.wait(use);
      start(TermPair::of(stage % kPairs, Element::kTerms));
      await_products<1>();
      release_last(stage > 0);
    }
    await_products<0>(sums);
    release_last(stages > 0);
  }

 private:
  JF_INLINE void release_last(bool condition) {
    shared.left_ring.release(use - 1, condition), shared.right_ring.release(use - 1, condition);
  }
};

// Runs a block. Kernel has
//   Shared                        Stages, or what derives from it
//   items(params)                 how many there are
//   Left, Right, Group            each made of its first member and `params`, with run(work)
// Its Work has describe(params, index). Right must request the next item, once for each.
template <class Config, class Kernel, class Params>
JF_INLINE void run_block(const Params& params) {
  using Shared = typename Kernel::Shared;
  static_assert(Config::kThreads == 3 * kGroupThreads);
  const auto claim_work = [&](Shared& shared) {
    follow_last_kernel();
    const u32 items = Kernel::items(params);
    u32 round = 0;
    for (u32 index; (index = claim(params.counter)) < items;) {
      if (!shared.work.reserve(round).describe(params, index)) continue;
      shared.work.publish(round);
      shared.work.await_request(round++);
    }
    shared.work.close(round);
  };
  divide_roles<Config, Shared, 40>(
      [&](Shared& shared, int warp) {
        if (!elect_one()) return;
        const auto load = [&](auto loader) {
          shared.work.for_each([&](const auto& work) { loader.run(work); });
        };
        if (warp == 0) load(typename Kernel::Right{{shared}, params});
        if (warp == 1) load(typename Kernel::Left{{shared}, params});
        if (warp == 2) claim_work(shared);
      },
      [&](Shared& shared, int warp) {
        typename Kernel::Group group = {{shared, warp}, params};
        for (u32 round = 0; !uniform(int(shared.work.wait(round).is_end)); ++round) {
          group.run(shared.work[round]);
          shared.work.done(round).arrive();
        }
      });
}

}  // namespace jaxflash::sm90::sliced
