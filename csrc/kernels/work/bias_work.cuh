// A work item of the bias gradient: the sum of d_scores over everything that shares one bias tile.
//
// A block keeps that tile in registers, and recomputes the scores of each example and head that
// shares it. That takes two products a tile, but no atomics and no scratch, gives the same bits on
// every run, and leaves the other kernels alone. Where the bias has one row or column, the tiles
// along that axis are added up too, and the host sums what is left of it.
#pragma once

#include "core/store.cuh"
#include "math/score.cuh"
#include "work/tile_table.cuh"

namespace jaxflash {

// One tile of scores.
struct BiasSharer {
  int example, head, kv_head;
  TilePlace first;
  TileNote note;
};

template <class Config, class Params>
struct BiasWork {
  using Bias = typename Config::Bias;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  const Params& params;
  int example, head;  // the first that share the tile
  TilePlace first;
  u32 matrix, split;

  static JF_INLINE u32 count(const Params& params) {
    return params.problem.batch / examples(params) * params.sums.heads *
           (Bias::kVariesWithQueries ? query_tiles(params) : 1) *
           (Bias::kVariesWithKeys ? key_tiles(params) : 1);
  }

  JF_INLINE BiasWork(const Params& params, u32 item) : params(params) {
    first.key = Bias::kVariesWithKeys ? take_digit(item, key_tiles(params)) * kTileKv : 0;
    first.query = Bias::kVariesWithQueries ? take_digit(item, query_tiles(params)) * kTileQ : 0;
    matrix = item;
    split = take_digit(item, params.splits);
    head = take_digit(item, params.problem.bias.heads);
    example = item * examples(params);
  }

  // Calls body(BiasSharer) for each one that a mask does not hide.
  template <class Body>
  JF_INLINE void for_each_sharer(Body body) const {
    const u32 heads = params.problem.bias.heads == 1 ? params.problem.heads : 1;
    const u32 rows = Bias::kVariesWithQueries ? 1 : query_tiles(params);
    const u32 cols = Bias::kVariesWithKeys ? 1 : key_tiles(params);
#pragma unroll 1
    for (u32 n = split; n < examples(params) * heads * rows * cols; n += params.splits) {
      u32 sharer = n;
      const int key_tile = first.key / kTileKv + take_digit(sharer, cols);
      const int query_tile = first.query / kTileQ + take_digit(sharer, rows);
      const int own_head = head + take_digit(sharer, heads);
      visit(example + sharer, own_head, query_tile, key_tile, body);
    }
  }

  // `first` is the place of a warp's sums.
  static JF_INLINE void write(const Params& params, const Fragment<kTileKv>& sums, i64 matrix,
                              TilePlace first) {
    using Sum = typename Config::Sum;
    const Side& to = params.sums;
    Sum* const start = static_cast<Sum*>(const_cast<void*>(to.data)) + matrix * to.rows * to.cols;
    store_tokens(sums, Rows<Sum>{start + first.key, to.cols, to.rows}, first.query,
                 lesser(to.cols - first.key, kTileKv));
  }

 private:
  // Takes the lowest digit off a number with mixed bases.
  static JF_INLINE int take_digit(u32& number, u32 base) {
    const u32 digit = number % base;
    number /= base;
    return digit;
  }
  static JF_INLINE u32 examples(const Params& params) { return params.sums.sharing.outer_examples; }
  static JF_INLINE u32 query_tiles(const Params& params) {
    return ceil_div(params.problem.query_rows, kTileQ);
  }
  static JF_INLINE u32 key_tiles(const Params& params) {
    return ceil_div(params.problem.key_rows, kTileKv);
  }

  template <class Body>
  JF_INLINE void visit(int own_example, int own_head, int query_tile, int key_tile,
                       Body body) const {
    const Problem& problem = params.problem;
    const Span queries = {query_tile * kTileQ, (query_tile + 1) * kTileQ};
    const Span keys = {key_tile * kTileKv, (key_tile + 1) * kTileKv};
    const Band band = problem.sequence(own_example).band;
    if (band.keys_for(queries).overlap(keys).empty()) return;
    TileBits bits = {~0u, ~0u};
    if (Config::kHasPattern) {
      const auto table = params.by_queries.template matrix<TileBits>(own_example, own_head);
      bits = table.at(query_tile, key_tile >> 5);
    }
    if (!(bits.any >> (key_tile & 31) & 1)) return;
    const int kv_head = u32(own_head) / (u32(problem.heads) / problem.kv_heads);
    const bool pattern_is_full = bits.all >> (key_tile & 31) & 1;
    body(BiasSharer{own_example,
                    own_head,
                    kv_head,
                    {queries.begin, keys.begin},
                    TileNote::of(key_tile, false, band.is_full(queries, keys), pattern_is_full)});
  }
};

}  // namespace jaxflash
