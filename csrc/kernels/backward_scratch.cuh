// The layout of the backward pass's scratch. Everything is stored by query tile.
#pragma once

#include "softmax.cuh"

namespace jaxflash {

template <class Config>
struct QueryTileScratch {
  static constexpr int kChannelBlocks = ceil_div(Config::kHeadDim, 16);
  static constexpr int kSumFloats = 16 * kChannelBlocks * Config::kTileQ;
  using Terms = RowTerms<Config::kTileQ>;
  static_assert(sizeof(Terms) == 4 * Config::kTermFloats && kSumFloats == Config::kSumFloats &&
                Config::kTurns == 1);

  const BackwardScratch& scratch;
  i64 index;

  static JF_INLINE int tiles(const Problem& problem) {
    return ceil_div(problem.query_length, Config::kTileQ);
  }
  static JF_INLINE i64 index_of(const Problem& problem, int batch, int head, int tile) {
    return problem.head_index(batch, head) * tiles(problem) + tile;
  }

  JF_INLINE Terms* terms() const { return static_cast<Terms*>(scratch.row_terms) + index; }
  JF_INLINE u32* turn() const { return scratch.dq_turns + index; }

  // dq is summed transposed and in register order: for each 16 channels and each 8 queries, the
  // four floats of lane 0, then those of lane 1, and so on. Every access is then contiguous.
  JF_INLINE float4* sums(int first_channel = 0, int first_query = 0) const {
    const int offset = first_channel * Config::kTileQ + 16 * first_query;
    return reinterpret_cast<float4*>(scratch.dq_sums + index * kSumFloats + offset);
  }

  // The fragment's rows are channels and its columns are queries.
  template <int kQueries>
  JF_INLINE void add(const Fragment<kQueries>& dq, int first_channel, int first_query) const {
    if (Config::kHeadDim % 64 != 0 && first_channel >= Config::kHeadDim) return;
    float4* const own = sums(first_channel, first_query) + lane_index();
    JF_UNROLL for (int i = 0; i < dq.kSize; i += 4) {
      add_to_global(own + 8 * i, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    }
  }
};

// For kernels with one block for each query tile. They run backwards, because the main kernel
// ends on the last heads and starts on the first, which are then still in L2.
struct QueryTile {
  int batch, head, tile;

  template <class Config>
  static JF_INLINE QueryTile of_block(const Problem& problem) {
    const u32 index = gridDim.x - 1 - blockIdx.x, tiles = QueryTileScratch<Config>::tiles(problem);
    const u32 row = index / problem.heads;
    return {int(row / tiles), int(index % problem.heads), int(row % tiles)};
  }

  template <class Config>
  JF_INLINE QueryTileScratch<Config> in(const BackwardScratch& scratch,
                                        const Problem& problem) const {
    return {scratch, QueryTileScratch<Config>::index_of(problem, batch, head, tile)};
  }
};

}  // namespace jaxflash
