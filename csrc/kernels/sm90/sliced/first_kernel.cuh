// What the kernels that find a panel's weights do alike.
//
// An item is a part of one query tile's keys. So few tiles of queries are in use at once, and L2
// holds them although each is loaded again for every tile of keys.
#pragma once

#include "math/warp_bias.cuh"
#include "sm90/sliced/panel.cuh"
#include "work/query_work.cuh"

namespace jaxflash::sm90::sliced {

template <class Config, class Params>
struct FirstKernel {
  using Tiles = Panel<Config, Params>;
  static constexpr bool kIsBackward = requires(Params params) { params.d_out; };
  static constexpr int kTileKv = Config::kTileKv;

  struct Work : QueryWork<Config> {
    char* row;
    int steps;
    bool is_end;

    JF_INLINE bool describe(const Params& params, u32 index) {
      const WorkItem tile = Tiles{params}.query_tile(index / params.key_parts, params.key_parts);
      if (!QueryWork<Config>::describe(params, tile)) return false;
      Span& tiles = this->key_tiles.tiles;
      tiles = tiles.part(index % params.key_parts, params.key_parts);
      row = Tiles{params}.row(tile);
      return !tiles.empty() && (steps = this->key_tiles.count()) > 0;
    }

    template <class Body>
    JF_INLINE void for_each(Body body) const {
      for_each_tile(this->key_tiles, steps, body);
    }

    JF_INLINE char* tile(TileVisit visit) const {
      return row + i64(visit.tile) * Tiles::kTileBytes;
    }

    // Of a warp's nth 64 keys.
    JF_INLINE TilePlace place(TileVisit visit, int warp, int n) const {
      return {this->first_query + 16 * warp, visit.tile * kTileKv + n * kDepth};
    }
    JF_INLINE char* block(TileVisit visit, int warp, int n) const {
      const int number = n * Tiles::kToNextKeys + warp / kGroupWarps * Tiles::kToOtherQueries;
      return tile(visit) + number * kBlockBytes;
    }

    // Whether a warp's part of the tile needs no mask, and its scale can be folded.
    JF_INLINE bool is_plain(TileVisit visit, int warp) const {
      const TilePlace first = place(visit, warp, 0);
      return visit.pattern_is_full &&
             this->example.sequence.band.is_full({first.query, first.query + 16},
                                                 {first.key, first.key + kTileKv}) &&
             jaxflash::Scorer<Config, false, kDepth>::is_foldable(this->example.scale);
    }

    template <class Scorer>
    JF_INLINE Scorer prepared(const Problem& problem, TileVisit visit, TilePlace first) const {
      const bool is_full = this->example.sequence.band.is_full({first.query, first.query + 16},
                                                               {first.key, first.key + kDepth});
      Scorer scorer(problem, this->example.scale,
                    TileNote::of(0, false, is_full, visit.pattern_is_full));
      scorer.prepare(this->example, this->head, first);
      return scorer;
    }

    JF_INLINE auto bias(const Problem& problem, TilePlace first) const {
      return warp_bias<Config, false>(problem, this->example.example, this->head.head, first);
    }
  };

  using Shared = Stages<kTileKv, Work>;

  static JF_INLINE u32 items(const Params& params) {
    return Tiles{params}.query_tiles() * params.key_parts;
  }

  struct Left : Loader<Config, Shared> {
    const Params& params;

    JF_INLINE void run(const Work& work) {
      const int first = work.example.sequence.query_start + work.first_query;
      const Corner corner = {work.batch, work.head.head, first};
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step) {
        this->template load_tokens<true, kRows, Config::kHeadDim>(params.q, corner);
        if constexpr (kIsBackward)
          this->template load_tokens<true, kRows, Config::kValueDim>(params.d_out, corner);
      }
    }
  };

  struct Right : Loader<Config, Shared> {
    const Params& params;

    JF_INLINE void run(const Work& work) {
      work.for_each([&](TileVisit visit, int left) {
        this->shared.work.request_in_time(left, work.steps);
        const int first = work.example.sequence.key_start + visit.tile * kTileKv;
        this->template load_tokens<false, kTileKv, Config::kHeadDim>(
            params.k, {work.key_entry, work.kv_head, first});
        if constexpr (kIsBackward)
          this->template load_tokens<false, kTileKv, Config::kValueDim>(
              params.v, {work.value_entry, work.kv_head, first});
      });
    }
  };
};

}  // namespace jaxflash::sm90::sliced
