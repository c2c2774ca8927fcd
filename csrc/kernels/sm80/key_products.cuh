// The portable backward's two pairs of like products: scores and their gradients, and dv and dk.
//
// A larger part of one product reads less shared memory than a part of each.
// So where the two have one shape, half the warps take one, and half the other.
#pragma once

#include "sm80/share.cuh"

namespace jaxflash::sm80 {

template <class Config>
constexpr bool kHasLikeProducts =
    Config::kHeadDim == Config::kValueDim && Config::Element::kTerms == 1 &&
    Config::kKeptHome == kInShared && Config::kStreamedHome == kInShared;

template <class Config, int kRows, int kCols>
using HalfShare = Share<Config, kRows, kCols, Config::kThreads / 64>;

template <class Config>
JF_INLINE bool is_in_second_half() {
  return threadIdx.x >= Config::kThreads / 2;
}

template <class Config>
using ScoreExchange = Exchange<typename Config::Element, Config::kTileKv, Config::kTileQ>;

// A warp's part of k q^T, and the same part of v d_out^T.
template <class Config>
struct OwnScores {
  using Part = Share<Config, Config::kTileKv, Config::kTileQ>;
  static constexpr int kBands = Part::kBands, kOwnCols = Part::kOwnCols;
  static constexpr bool kJoinsHalves = false;
  Part scores = {}, d_probs = {};

  static JF_INLINE int first_row(int band) { return Part::first_row(band); }
  static JF_INLINE int first_col() { return Part::first_col(); }
  static JF_INLINE bool is_used() { return Part::is_used(); }

  template <class K, class Q, class V, class DOut>
  JF_INLINE OwnScores(const K& k, const Q& q, const V& v, const DOut& d_out, ScoreExchange<Config>&,
                      ScoreExchange<Config>&) {
    scores.template add<kLeftAlongColumns, kRightAlongColumns, Config::kHeadDim>(k, q);
    d_probs.template add<kLeftAlongColumns, kRightAlongColumns, Config::kValueDim>(v, d_out);
  }
};

// The same from two warps that find one product each, and swap half their rows. Those pass through
// the words to which the taker will write its results.
template <class Config>
struct SwappedScores {
  using Half = HalfShare<Config, Config::kTileKv, Config::kTileQ>;
  static constexpr int kBands = Half::kBands / 2, kOwnCols = Half::kOwnCols;
  static constexpr bool kJoinsHalves = true;  // at a barrier
  struct {
    Fragment<kOwnCols> bands[greater(kBands, 1)];
  } scores, d_probs;

  static JF_INLINE constexpr bool pays() {
    constexpr int kSaved = 2 * OwnScores<Config>::Part::kLoads - Half::kLoads;
    constexpr int kSwapped = kBands * kOwnCols / 4;  // in loads of the same size
    return Half::kIsEven && Half::kBands % 2 == 0 && Config::kHeadDim / 16 * kSaved >= 2 * kSwapped;
  }

  // The other warp's rows follow the warp's own.
  static JF_INLINE int first_row(int band) {
    return Half::first_row((band + is_in_second_half<Config>() * kBands) % Half::kBands);
  }
  static JF_INLINE int first_col() { return Half::first_col(); }
  static JF_INLINE bool is_used() { return true; }

  template <class Keys, class Queries>
  JF_INLINE SwappedScores(const Keys& k, const Queries& q, const Keys& v, const Queries& d_out,
                          ScoreExchange<Config>& first, ScoreExchange<Config>& second) {
    const bool is_second = is_in_second_half<Config>();
    Half found = {};
    add_product<typename Config::Element, kLeftAlongColumns, kRightAlongColumns, Config::kHeadDim>(
        found.bands, is_second ? v : k, first_row, is_second ? d_out : q,
        [](int col) { return first_col() + col; });
    const auto word = [&](int band, int i) -> u32& {
      return (i % 2 ? second : first).word(0, first_row(band), first_col(), i / 2);
    };
    JF_UNROLL for (int band = kBands; band < Half::kBands; ++band) {
      JF_UNROLL for (int i = 0; i < kOwnCols / 2; ++i)
        word(band, i) = __float_as_uint(found.bands[band][i]);
    }
    meet<64>(1 + warp_index() % Half::kWarps);
    JF_UNROLL for (int band = 0; band < kBands; ++band) {
      JF_UNROLL for (int i = 0; i < kOwnCols / 2; ++i) {
        const float own = found.bands[band][i], other = __uint_as_float(word(band, i));
        scores.bands[band][i] = is_second ? other : own;
        d_probs.bands[band][i] = is_second ? own : other;
      }
    }
  }
};

template <class Config>
using BlockScores = Choose<kHasLikeProducts<Config> && SwappedScores<Config>::pays(),
                           SwappedScores<Config>, OwnScores<Config>>;

// A warp's part of dv, and its part of dk.
template <class Config>
struct BothSums {
  static constexpr bool kIsExact = Config::Element::kIsExact;
  Share<Config, Config::kTileKv, Config::kHeadDim> dk;
  Share<Config, Config::kTileKv, Config::kValueDim> dv;
  // The older part of an exact dv, whose terms may all have one sign. Those of dk and dq cancel.
  Share<Config, Config::kTileKv, Config::kValueDim> settled_dv;

  template <class DOut, class Q>
  JF_INLINE void add(const ScoreExchange<Config>& probs, const DOut& d_out,
                     const ScoreExchange<Config>& d_scores, const Q& q) {
    dv.template add<kLeftAlongColumns, kRightAlongRows, Config::kTileQ>(probs, d_out);
    JF_UNROLL for (int band = 0; kIsExact && band < dv.kBands; ++band)
      dv.bands[band].settle_into(settled_dv.bands[band]);
    dk.template add<kLeftAlongColumns, kRightAlongRows, Config::kTileQ>(d_scores, q);
  }

  template <class To>
  JF_INLINE void write(To of_values, float gain, To of_keys, float scale, int first_key) {
    dk.write(of_keys, first_key, scale);
    JF_UNROLL for (int band = 0; kIsExact && band < dv.kBands; ++band)
      dv.bands[band] += settled_dv.bands[band];
    dv.write(of_values, first_key, gain);
  }
};

// A part of just one of them.
template <class Config>
struct OneSum {
  using Half = HalfShare<Config, Config::kTileKv, Config::kHeadDim>;
  Half sum;

  static JF_INLINE constexpr bool pays() {
    using Part = decltype(BothSums<Config>::dk);
    return Half::kBands * Half::kOwnCols <= 2 * Part::kBands * Part::kOwnCols;
  }

  template <class Queries>
  JF_INLINE void add(const ScoreExchange<Config>& probs, const Queries& d_out,
                     const ScoreExchange<Config>& d_scores, const Queries& q) {
    const bool is_second = is_in_second_half<Config>();
    sum.template add<kLeftAlongColumns, kRightAlongRows, Config::kTileQ>(
        is_second ? d_scores : probs, is_second ? q : d_out);
  }

  template <class To>
  JF_INLINE void write(To of_values, float gain, To of_keys, float scale, int first_key) {
    const bool is_second = is_in_second_half<Config>();
    sum.write(is_second ? of_keys : of_values, first_key, is_second ? scale : gain);
  }
};

template <class Config>
using KeySums =
    Choose<kHasLikeProducts<Config> && OneSum<Config>::pays(), OneSum<Config>, BothSums<Config>>;

}  // namespace jaxflash::sm80
