// What the converting warps do to an 8-bit tile between its arrival and the products.
#pragma once

#include "core/store.cuh"
#include "sm90/wgmma.cuh"

namespace jaxflash::sm90 {

// Stores 16 channels of a row. `place` is the first eight's, with its swizzle.
template <class Config, class Element>
JF_INLINE void put_widened(char* start, int place, uint4 narrow, float scale) {
  JF_UNROLL for (int half = 0; half < 2; ++half) {
    const uint2 eight = half ? uint2{narrow.z, narrow.w} : uint2{narrow.x, narrow.y};
    if constexpr (Config::kScalesTokens) {
      put(start + (place ^ 16 * half), widen<Element, typename Config::Cached>(eight, scale));
    } else {
      put(start + (place ^ 16 * half), widen<Element, typename Config::Cached>(eight));
    }
  }
}

// For 16-bit queries. Eight lanes take 16 channels of eight rows, which lie in different banks.
template <class Config, class Element, int kRows, int kChannels>
JF_INLINE void convert(PanelTile<kRows, kChannels>& to, const PanelTile<kRows, kChannels / 2>& from,
                       const float* scales, int warp) {
  constexpr int kStep = 4 * Config::kConvertingWarps;  // rows
  static_assert(kRows % kStep == 0 && kChannels % 16 == 0 && kStep % 16 == 0);
  constexpr int kPieces = kChannels / 16, kAtOnce = 8;  // of 16 channels
  // Loads in flight. One computing group leaves registers for more.
  constexpr int kAhead = Config::kTileQ == 64 ? 3 : 1;
  const int lane = fresh_lane_index(), row = lane % 8, piece = lane / 8 + warp % 2 * 4;
  const char* const source = from.at(warp / 2, row, 0, 16 * piece);
  char* const target = to.panels[piece / 4] + warp / 2 * 8 * kPanelRowBytes;
  const int low = to.swizzled(row, piece % 4 * 32);
  JF_UNROLL for (int first = 0; first < kPieces; first += kAtOnce) {
    if (first + kAtOnce > kPieces && first + piece >= kPieces) break;
    uint4 narrow[kAhead + 1];
    float own_scales[kAhead + 1] = {};
    JF_UNROLL for (int step = -kAhead; step < kRows / kStep; ++step) {
      if (const int next = step + kAhead; next < kRows / kStep) {
        narrow[next % (kAhead + 1)] = *reinterpret_cast<const uint4*>(
            source + first / 8 * from.kPanelBytes + kStep * next * kPanelRowBytes);
        if (Config::kScalesTokens)
          own_scales[next % (kAhead + 1)] = scales[kStep * next + warp / 2 * 8 + row];
      }
      if (step < 0) continue;
      char* const start = target + first / 4 * to.kPanelBytes + kStep * step * kPanelRowBytes;
      put_widened<Config, Element>(start, low, narrow[step % (kAhead + 1)],
                                   own_scales[step % (kAhead + 1)]);
    }
  }
}

// FP8 products sum only along columns, so they take values with a row for each channel.
template <int kKeys, int kChannels>
using TransposedValues = MatrixTile<Float8, kChannels, columns<Float8>(kKeys)>;

// A warp takes 32 keys of 16 channels at a time. Transposing pairs of channels, and then parting
// the pairs, leaves the keys in the order of PackedFragment<Float8>.
template <class Config, class Element, int kRows, int kKeyCols, int kKeys>
JF_INLINE void convert(MatrixTile<Float8, kRows, kKeyCols>& to,
                       const PanelTile<kKeys, Config::kValueDim / 2>& from, const float*,
                       int warp) {
  static_assert(!Config::kScalesTokens);
  constexpr int kChannels = Config::kValueDim;
  static_assert(kKeys % 32 == 0 && kChannels % 16 == 0);
  constexpr int kPieces = kChannels / 16;
  const int lane = fresh_lane_index(), row = lane % 8, matrix = lane / 8;
  // Row r of a result is channel 2r or 2r + 1. Switching between the two at row 4 spreads a result
  // over all banks.
  const u32 first_picks = lane < 16 ? 0x6420 : 0x7531, second_picks = first_picks ^ 0x1111;
  const int channel = 16 * warp + 2 * row + (row / 4 ^ matrix % 2);
  const u32 source = shared_address(from.at(matrix, row, 0, 16 * warp));
  const u32 target =
      shared_address(to.bands[0][channel / 8]) + matrix / 2 * to.kMatrixBytes + channel % 8 * 16;
  // Several loads are in flight, since the products keep shared memory busy.
  constexpr int kWarps = Config::kConvertingWarps, kAhead = kWarps < 4 ? 3 : 1;
  constexpr int kSteps = kKeys / 32, kBlocks = ceil_div(kPieces, kWarps) * kSteps;
  u32 pairs[kAhead + 1][4];
  JF_UNROLL for (int block = -kAhead; block < kBlocks; ++block) {
    if (const int next = block + kAhead, piece = next / kSteps * kWarps; next < kBlocks) {
      load_matrices<true>(pairs[next % (kAhead + 1)], (source ^ piece % 8 * 16) +
                                                          piece / 8 * from.kPanelBytes +
                                                          next % kSteps * 32 * kPanelRowBytes);
    }
    if (block < 0) continue;
    const int piece = block / kSteps * kWarps;
    if (piece + kWarps > kPieces && piece + warp >= kPieces) break;
    const auto& own = pairs[block % (kAhead + 1)];
    u32 parted[4];
    JF_UNROLL for (int m = 0; m < 4; ++m)
      parted[m] = __byte_perm(own[m & 2], own[m | 1], m % 2 ? second_picks : first_picks);
    store_matrices<4>(target + 2 * piece * to.kBandBytes + block % kSteps * 2 * to.kMatrixBytes,
                      parted);
  }
}

}  // namespace jaxflash::sm90
