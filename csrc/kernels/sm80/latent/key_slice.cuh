// One warp's part of a tile of latent keys in shared memory, as the cache holds them. That is a
// quarter of the values of every key, and 64 bytes of the other channels of eight keys.
//
// 8-bit numbers are widened in registers, without their scales; see widening.cuh. So the products
// take each 16 channels in an order of their own.
#pragma once

#include "sm80/latent/widening.cuh"
#include "sm80/mma.cuh"

namespace jaxflash::sm80 {

constexpr int kTeamWarps = 4;

template <class Config>
struct alignas(128) KeySlice {
  using Element = typename Config::Element;
  using Cached = typename Config::Cached;
  static constexpr bool kIsNarrow = sizeof(Cached) == 1;
  using Scored = Choose<kIsNarrow, Float16, Element>;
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

  // A warp copies a quarter of the keys into all its team's slices, as memory is faster for whole
  // rows. row_of(key) gives a row in the cache, or unless kAllExist perhaps -1, for zeros.
  // See sweep.cuh for `sweeps`.
  template <bool kAllExist, class RowOf>
  static JF_INLINE void start_load(KeySlice (&team)[kTeamWarps], Rows<const Cached> cache, int warp,
                                   bool sweeps, RowOf row_of) {
    constexpr int kOwnKeys = kKeys / kTeamWarps, kRestLanes = 32 / kOwnKeys;
    const u32 lane = lane_index(), first_key = warp * kOwnKeys;
    const u32 stride = cache.stride * sizeof(Cached);
    const auto copy = [&](uint4& to, int row, int channel) {
      const bool exists = kAllExist || row >= 0;
      const auto from =
          reinterpret_cast<const char*>(cache.at(0, channel)) + u64(u32(exists ? row : 0)) * stride;
      sweeps ? start_copy(shared_address(&to), from, exists)
             : start_copy<16, Config::kStreamsKeys>(shared_address(&to), from, exists);
    };
    JF_UNROLL for (int n = 0; n < kOwnKeys; ++n) {
      const u32 key = first_key + n;
      const int row = row_of(key);
      JF_UNROLL for (int first = 0; first < kTeamWarps * kRuns; first += 32) {
        copy(team[first / kRuns + lane / kRuns].values[key][lane % kRuns ^ key % 8], row,
             (first + lane) * kRun);
      }
    }
    if constexpr (kRest > 0) {
      const u32 key = first_key + lane / kRestLanes, run = lane % kRestLanes;
      copy(team[key / 8 + run / 4 * (kKeys / 8)].rest[key % 8][run % 4 ^ key % 8 / 2], row_of(key),
           Config::kValueDim + run * kRun);
    }
  }

  // Lane n gives key n's row.
  JF_INLINE void start_scales(Rows<const float> all, int row) {
    start_copy<4>(shared_address(scales + lane_index()), all.at(greater(row, 0), 0), row >= 0);
  }

  // A team copies its queries too. Read straight into registers, they would hold up the keys.
  struct CopiedQueries {
    static constexpr int kPairs = Config::kHeadDim / 2;
    u32 pairs[16][kPairs + 4];  // the padding parts the rows' banks

    template <class QueryRows>
    JF_INLINE void start_load(QueryRows rows, int first_row, int warp) {
      constexpr int kRowLanes = 32 * kTeamWarps / 16;
      const int own = (32 * warp + lane_index()) / kRowLanes, first = lane_index() % kRowLanes * 4;
      const bool exists = rows.has(first_row + own);
      const auto from = exists ? rows.at(first_row + own, 2 * first) : rows.data;
      JF_UNROLL for (int done = 0; done < kPairs; done += 4 * kRowLanes)
        start_copy(shared_address(&pairs[own][first + done]), from + 2 * done, exists);
    }
  };

  // The warp's channels of 16 queries, in the order of the keys'.
  struct Queries {
    static constexpr bool kIsConverted = kIsNarrow && !kIsSame<Element, Float16>;
    PackedFragment<Scored, kChannels + kRest> q;
    PerRow factors;
    float4 at_zero, rest_at_zero;  // minus the products with keys of zero

    JF_INLINE Queries(const CopiedQueries& copied, int warp) {
      JF_UNROLL for (int i = 0; i < q.kSize / 2; ++i) {
        const int row = Fragment<8>::row_of_half(i % 2), own_pair = lane_index() % 4;
        const int own = i / 2 * 16;
        const int first =
            own < kChannels ? warp * kChannels + own : rest_channel(warp) + own - kChannels;
        const u32* const pairs = copied.pairs[row] + first / 2;
        q.x[i / 2 * 4 + i % 2] = pairs[kIsNarrow ? 2 * own_pair : own_pair];
        q.x[i / 2 * 4 + i % 2 + 2] = pairs[kIsNarrow ? 2 * own_pair + 1 : own_pair + 4];
      }
      if constexpr (kIsConverted) factors = fit_into_float16(q.x);
      at_zero = offset<0, kChannels>(), rest_at_zero = offset<kChannels, kChannels + kRest>();
    }

    template <int kFirst, int kEnd>
    JF_INLINE float4 offset() const {
      Fragment<8> sums = {};
      if constexpr (kIsSame<Cached, Int8>) {
        const uint2 zeros = widen_for_scores<Cached>(0);
        const u32 right[] = {zeros.x, zeros.y};
        JF_UNROLL for (int first = kFirst; first < kEnd; first += 16)
          mma(Scored{}, sums.x, q.x + first / 4, right);
        sums.scale(-1.f);
      }
      return {sums[0], sums[0], sums[2], sums[2]};
    }
  };

  // The warp's part of each score.
  JF_INLINE Fragment<kKeys> score(const Queries& queries, int warp) const {
    const int lane = lane_index();
    Fragment<kKeys> scores;
    Fragment<8> of_rest;
    of_rest.set_four(0, queries.rest_at_zero);
    if constexpr (kRest > 0)
      score_runs(of_rest.x, queries.q.x + kChannels / 4, rest[lane % 8][lane / 8 ^ lane % 8 / 2]);
    JF_UNROLL for (int key = 0; key < kKeys; key += 8)
      scores.set_four(key / 2, queries.at_zero);
    Fragment<kKeys> more = {};  // two blocks of keys would leave the products waiting on each other
    JF_UNROLL for (int first = 0; first < kRuns; first += 4) {
      auto& sums = kKeys == 16 && first % 8 ? more : scores;
      JF_UNROLL for (int key = 0; key < kKeys; key += 8)
        score_runs(sums.x + key / 2, queries.q.x + first * kRun / 4,
                   values[key + lane % 8][(first + lane / 8) ^ lane % 8]);
    }
    if (kKeys == 16) scores += more;
    JF_UNROLL for (int i = 0; kRest > 0 && i < scores.kSize; ++i) {
      if (i / 4 == rest_block(warp)) scores[i] += of_rest[i % 4];
    }
    if constexpr (Queries::kIsConverted) scores.scale(queries.factors);
    return scores;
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
            const uint2 early = widen_for_values<Element, Cached>(words[2 * n]);
            const uint2 late = widen_for_values<Element, Cached>(words[2 * n + 1]);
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

  // Gives sums from add_values() their true size and a Fragment's order. With 8-bit keys, a thread
  // holds four adjacent channels of each 16, as its elements 0, 4, 1 and 5.
  template <int kCols>
  static JF_INLINE void finish_values(Fragment<kCols>& sums) {
    if constexpr (kIsNarrow) {
      const int own = lane_index() % 4, source = own / 2 + own % 2 * 2;
      const Fragment<kCols> held = sums;
      JF_UNROLL for (int n = 0; n < sums.kSize / 2; ++n) {
        const int to = n / 4 * 8 + n % 4, from = n / 4 * 8 + n / 2 % 2 * 2 + n % 2 * 4;
        const float first =
            __shfl_sync(kAllLanes, own < 2 ? held[from] : held[from + 1], source, 4);
        const float second =
            __shfl_sync(kAllLanes, own < 2 ? held[from + 1] : held[from], source ^ 2, 4);
        sums[to] = own % 2 ? second : first, sums[to + 4] = own % 2 ? first : second;
      }
      sums.scale(kValuesUnit<Cached>);
    }
  }

 private:
  // For four runs of eight keys. Lanes 8m to 8m + 7 give run m.
  static JF_INLINE void score_runs(float* sums, const u32* q, const uint4& own_run) {
    u32 words[4];
    load_matrices<false>(words, shared_address(&own_run));
    JF_UNROLL for (int step = 0; step < kRun / 4; ++step) {
      if constexpr (kIsNarrow) {
        const uint2 wide = widen_for_scores<Cached>(words[step]);
        const u32 right[] = {wide.x, wide.y};
        mma(Scored{}, sums, q + 4 * step, right);
      } else {
        mma(Element{}, sums, q + 4 * step, words + 2 * step);
      }
    }
  }
};

}  // namespace jaxflash::sm80
