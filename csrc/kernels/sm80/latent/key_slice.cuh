// One warp's part of a tile of latent keys in shared memory, as the cache holds them. That is a
// quarter of the values of every key, and 64 bytes of the other channels of eight keys.
//
// 8-bit numbers are widened in registers, without their scales. A word's even bytes make one pair,
// and its odd bytes the other. So the products take each 16 channels in an order of their own.
#pragma once

#include "sm80/mma.cuh"

namespace jaxflash::sm80 {

constexpr int kTeamWarps = 4;

template <class Config>
struct alignas(128) KeySlice {
  using Element = typename Config::Element;
  using Cached = typename Config::Cached;
  static constexpr bool kIsNarrow = sizeof(Cached) == 1;
  static constexpr int kKeys = Config::kTileKv, kChannels = Config::kValueDim / kTeamWarps;
  static constexpr int kRun = sizeof(uint4) / sizeof(Cached), kRuns = kChannels / kRun;
  static constexpr int kRest = Config::kHeadDim > Config::kValueDim ? 4 * kRun : 0;
  static_assert(kRuns % 8 == 0 && kKeys / 8 * 64 == kTeamWarps * 4 * kRun);

  uint4 values[kKeys][kRuns], rest[8][4];
  float scales[32];

  // Which eight keys, and which of their channels, are the warp's rest.
  static JF_INLINE int rest_block(int warp) { return warp % (kKeys / 8); }
  static JF_INLINE int rest_channel(int warp) {
    return Config::kValueDim + warp / (kKeys / 8) * kRest;
  }

  // Lane n gives key n's row in the cache, or -1 for zeros.
  JF_INLINE void start_load(Rows<const Cached> cache, Rows<const float> all_scales, int own_row,
                            int warp) {
    const int lane = lane_index();
    const auto copy = [&](uint4& to, int key, int channel) {
      const int row = __shfl_sync(kAllLanes, own_row, key);
      start_copy(shared_address(&to), cache.at(greater(row, 0), channel), row >= 0);
    };
    JF_UNROLL for (int first = 0; first < kKeys; first += 32 / kRuns) {
      const int key = first + lane / kRuns, run = lane % kRuns;
      copy(values[key][run ^ key % 8], key, warp * kChannels + run * kRun);
    }
    if constexpr (kRest > 0) {
      copy(rest[lane / 4][lane % 4 ^ lane / 8], 8 * rest_block(warp) + lane / 4,
           rest_channel(warp) + lane % 4 * kRun);
    }
    if constexpr (Config::kScalesTokens) {
      start_copy<4>(shared_address(scales + lane), all_scales.at(greater(own_row, 0), 0),
                    own_row >= 0);
    }
  }

  // The same for keys that all exist, and lie in adjacent rows.
  JF_INLINE void start_run(Rows<const Cached> cache, Rows<const float> all_scales, int first_row,
                           int warp) {
    const int lane = lane_index(), run = lane % kRuns;
    const Cached* const own = cache.at(first_row + lane / kRuns, warp * kChannels + run * kRun);
    const u32 stride = cache.stride;
    JF_UNROLL for (int first = 0; first < kKeys; first += 32 / kRuns) {
      const int key = first % 8 + lane / kRuns;
      start_copy(shared_address(&values[key][run ^ key]) + first / 8 * 8 * sizeof values[0],
                 own + u64(stride) * first);
    }
    if constexpr (kRest > 0) {
      start_copy(shared_address(&rest[lane / 4][lane % 4 ^ lane / 8]),
                 cache.at(first_row + 8 * rest_block(warp) + lane / 4,
                          rest_channel(warp) + lane % 4 * kRun));
    }
    if constexpr (Config::kScalesTokens)
      start_copy<4>(shared_address(scales + lane), all_scales.at(first_row + lane, 0));
  }

  // Some channels of 16 queries, in the order of the keys'.
  template <int kCount, class QueryRows>
  static JF_INLINE auto load_queries(QueryRows rows, int first_row) {
    PackedFragment<Element, greater(kCount, 16)> q = {};
    JF_UNROLL for (int i = 0; i < kCount / 8; ++i) {
      const int row = first_row + Fragment<8>::row_of_half(i % 2), col = Fragment<8>::col(0);
      if (!rows.has(row)) continue;
      const auto pair = [&](int channel) {
        return load_global(reinterpret_cast<const u32*>(rows.at(row, i / 2 * 16 + channel)));
      };
      const u32 low = pair(kIsNarrow ? 2 * col : col),
                high = pair(kIsNarrow ? 2 * col + 2 : col + 8);
      q.x[i / 2 * 4 + i % 2] = kIsNarrow ? __byte_perm(low, high, 0x5410) : low;
      q.x[i / 2 * 4 + i % 2 + 2] = kIsNarrow ? __byte_perm(low, high, 0x7632) : high;
    }
    return q;
  }

  JF_INLINE Fragment<kKeys> score_values(const PackedFragment<Element, kChannels>& q) const {
    Fragment<kKeys> scores = {};
    const int lane = lane_index();
    JF_UNROLL for (int first = 0; first < kRuns; first += 4) {
      JF_UNROLL for (int key = 0; key < kKeys; key += 8)
        score_runs(scores.x + key / 2, q.x + first * kRun / 4,
                   values[key + lane % 8][(first + lane / 8) ^ lane % 8]);
    }
    return scores;
  }

  template <class Queries>
  JF_INLINE float4 score_rest(const Queries& q) const {
    Fragment<8> scores = {};
    score_runs(scores.x, q.x, rest[lane_index() % 8][lane_index() / 8 ^ lane_index() % 8 / 2]);
    return scores.four(0);
  }

  // Those of a thread's columns.
  struct Scales {
    float2 pairs[kKeys / 8];

    JF_INLINE void apply(Fragment<kKeys>& tile) const {
      JF_UNROLL for (int i = 0; Config::kScalesTokens && i < tile.kSize; ++i)
        tile[i] *= i % 2 ? pairs[i / 4].y : pairs[i / 4].x;
    }
  };
  JF_INLINE Scales own_scales() const {
    Scales own;
    JF_UNROLL for (int n = 0; Config::kScalesTokens && n < kKeys / 8; ++n)
      own.pairs[n] = *reinterpret_cast<const float2*>(scales + Fragment<8>::col(4 * n));
    return own;
  }

  JF_INLINE void add_values(Fragment<kChannels>& out,
                            const PackedFragment<Element, kKeys>& probs) const {
    const int lane = lane_index();
    JF_UNROLL for (int key = 0; key < kKeys; key += 16) {
      JF_UNROLL for (int first = 0; first < kRuns; first += 2) {
        u32 words[4];
        load_matrices<true>(
            words, shared_address(&values[key + lane % 16][(first + lane / 16) ^ lane % 8]));
        JF_UNROLL for (int n = 0; n < 2; ++n) {
          float* const sums = out.x + (first + n) * kRun / 2;
          if constexpr (kIsNarrow) {
            const uint2 early = widen_by_parity<Element, Cached>(words[2 * n]);
            const uint2 late = widen_by_parity<Element, Cached>(words[2 * n + 1]);
            const u32 even[] = {early.x, late.x}, odd[] = {early.y, late.y};
            mma(Element{}, sums, probs.x + key / 4, even);
            mma(Element{}, sums + 4, probs.x + key / 4, odd);
          } else {
            mma(Element{}, sums, probs.x + key / 4, words + 2 * n);
          }
        }
      }
    }
  }

  // Of the output's element i.
  static JF_INLINE int channel_of(int i) {
    return kIsNarrow ? i / 8 * 16 + lane_index() % 4 * 4 + i % 2 * 2 + i / 4 % 2
                     : Fragment<8>::col(i);
  }

 private:
  // For four runs of eight keys. Lanes 8m to 8m + 7 give run m.
  static JF_INLINE void score_runs(float* sums, const u32* q, const uint4& own_run) {
    u32 words[4];
    load_matrices<false>(words, shared_address(&own_run));
    JF_UNROLL for (int step = 0; step < kRun / 4; ++step) {
      if constexpr (kIsNarrow) {
        const uint2 wide = widen_by_parity<Element, Cached>(words[step]);
        const u32 right[] = {wide.x, wide.y};
        mma(Element{}, sums, q + 4 * step, right);
      } else {
        mma(Element{}, sums, q + 4 * step, words + 2 * step);
      }
    }
  }
};

}  // namespace jaxflash::sm80
