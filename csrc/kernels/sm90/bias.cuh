// A tile's bias in shared memory.
//
// Each kind's BiasStage has start_load(), and read(), which gives a warp its elements by their
// number in a Fragment. read() takes the warp's place within the tile. Part 1 of a bias is its
// tangent: a line's second row, or a matrix with the next tensor map.
#pragma once

#include "async/load.cuh"
#include "math/mask.cuh"
#include "semantics/bias.h"

namespace jaxflash::sm90 {

struct BiasSource {
  const TensorMap& map;
  const Problem& problem;
  int example, head;
};

template <class Kind, int kQueries, int kKeys>
struct BiasStage {
  JF_INLINE float operator[](int) const { return 0.f; }
  template <bool kTransposed, int kCols>
  JF_INLINE BiasStage read(TilePlace) const {
    return {};
  }
};

template <bool kOfKeys, int kQueries, int kKeys>
struct alignas(16) BiasStage<LineBias<kOfKeys>, kQueries, kKeys> {
  float values[kOfKeys ? kKeys : kQueries];

  JF_INLINE void start_load(BiasSource from, TilePlace first, Barrier& full, int part) {
    const Side& bias = from.problem.bias;
    const float* line = bias.matrix<float>(from.example, from.head).data + part * bias.cols;
    jaxflash::start_load(values, line + start(first), sizeof values, full);
  }

  template <bool kTransposed, int kCols>
  JF_INLINE Fragment<kCols> read(TilePlace first) const {
    Fragment<kCols> bias;
    JF_UNROLL for (int i = 0; i < bias.kSize; ++i) {
      bias[i] = values[start(first) + (kOfKeys == kTransposed ? bias.row(i) : bias.col(i))];
    }
    return bias;
  }

  static JF_INLINE int start(TilePlace first) { return kOfKeys ? first.key : first.query; }
};

// To TMA, a float is two 16-bit columns.
template <class T, int kQueries, int kKeys>
struct BiasStage<MatrixBias<T>, kQueries, kKeys> {
  TmaTile<kQueries, kKeys * sizeof(T) / 2> tile;

  JF_INLINE void start_load(BiasSource from, TilePlace first, Barrier& full, int part) {
    const Side& bias = from.problem.bias;
    const Corner corner = {bias.entry(from.example), bias.own_head(from.head), first.query};
    jaxflash::start_load(tile, (&from.map)[part], corner, full, first.key * (sizeof(T) / 2));
  }

  template <bool kTransposed, int kCols>
  JF_INLINE auto read(TilePlace first) const {
    if constexpr (sizeof(T) == 2) {
      return read_matrices<kTransposed, kCols>(first);
    } else {
      return read_floats<kTransposed, kCols>(first);
    }
  }

 private:
  template <bool kTransposed, int kCols>
  JF_INLINE PackedFragment<T, kCols> read_matrices(TilePlace first) const {
    // Neither the backward nor four groups have a register to keep an address in.
    const int lane = kTransposed || kQueries > 192 ? fresh_lane_index() : lane_index();
    const int down = lane / 8 % 2, across = lane / 16;
    PackedFragment<T, kCols> bias;
    JF_UNROLL for (int n = 0; n < kCols / 16; ++n) {
      const int band = first.query / 8 + (kTransposed ? 2 * n + across : down);
      const int key = first.key + (kTransposed ? 0 : 16 * n);
      load_matrices<kTransposed>(
          bias.x + 4 * n,
          shared_address(tile.at(band, lane % 8, 2 * key, 16 * (kTransposed ? down : across))));
    }
    return bias;
  }

  template <bool kTransposed, int kCols>
  JF_INLINE Fragment<kCols> read_floats(TilePlace first) const {
    Fragment<kCols> bias;
    const int row = bias.row(0), col = bias.col(0);
    JF_UNROLL for (int i = 0; i < bias.kSize; i += 2) {
      const int half = bias.half(i), eighth = i / 4;
      if constexpr (kTransposed) {
        JF_UNROLL for (int j = 0; j < 2; ++j) {
          bias[i + j] = *reinterpret_cast<const float*>(
              tile.at(first.query / 8 + eighth, col + j, 4 * (first.key + 8 * half), 4 * row));
        }
      } else {
        const float2 pair = *reinterpret_cast<const float2*>(
            tile.at(first.query / 8 + half, row, 4 * (first.key + 8 * eighth), 4 * col));
        bias[i] = pair.x, bias[i + 1] = pair.y;
      }
    }
    return bias;
  }
};

// The stages of a kernel's bias, filled by one thread and freed by each consumer warp. Their
// barriers lie apart, since the stages' alignment would pad them to a kilobyte.
template <class Config, int kStages, int kParts = 1>
struct BiasStages {
  static constexpr bool kIsPresent = Config::Bias::kIsPresent;
  BiasStage<typename Config::Bias, Config::kTileQ, Config::kTileKv> stages[kStages][kParts];

  JF_INLINE void load(Ring<kStages>& ring, u32 use, BiasSource from, TilePlace first) {
    if constexpr (kIsPresent) {
      Barrier& full = ring.acquire(use);
      full.arrive_expecting(sizeof stages[0]);
      JF_UNROLL for (int part = 0; part < kParts; ++part)
        stages[ring.stage(use)][part].start_load(from, first, full, part);
    }
  }

  template <bool kTransposed, int kCols>
  JF_INLINE auto read(Ring<kStages>& ring, u32 use, TilePlace within) const {
    if (kIsPresent) ring.wait(use);
    return stages[ring.stage(use)][0].template read<kTransposed, kCols>(within);
  }

  // After read().
  template <bool kTransposed, int kCols>
  JF_INLINE auto read_tangent(u32 use, TilePlace within) const {
    return stages[Ring<kStages>::stage(use)][kParts - 1].template read<kTransposed, kCols>(within);
  }

  static JF_INLINE void release(Ring<kStages>& ring, u32 use) {
    if (kIsPresent) ring.release(use);
  }
  static JF_INLINE void skip(Ring<kStages>& ring, u32 use) {
    if (kIsPresent) ring.wait(use), ring.release(use);
  }
};

}  // namespace jaxflash::sm90
