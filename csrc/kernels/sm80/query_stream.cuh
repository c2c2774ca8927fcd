// Keys and values going by a tile of queries, for the forward pass and for dq.
#pragma once

#include "query_work.cuh"
#include "sm80/stream.cuh"

namespace jaxflash::sm80 {

template <class Config, class Values>
struct QueryStream {
  using Keys = GlobalOperand<typename Config::Element, Config::kHeadDim>;
  static constexpr int kTileKv = Config::kTileKv;
  static constexpr int kBands = 2 * Config::kTileQ / Config::kThreads;

  Stages<Config, Keys, kTileKv, kStages, Config::kStreamedHome> k;
  Stages<Config, Values, kTileKv, kStages, Config::kStreamedHome> v;
  QueryWork<Config> work;
  Keys keys;
  Values values;
  WarpTiles tiles[Config::kThreads / 32];

  // Returns false for an unused slot.
  template <class Params>
  JF_INLINE bool describe(const Params& params) {
    if (!work.describe(params, work.order(params.problem, resident_blocks())[blockIdx.x]))
      return false;
    keys = Keys::of_keys(params.k, work.key_entry, work.kv_head, work.example.sequence, 0);
    values = Values::of_keys(params.v, work.value_entry, work.kv_head, work.example.sequence, 0);
    return true;
  }

  JF_INLINE int first_query(int band) const {
    return work.first_query + 16 * (warp_index() * kBands + band);
  }

  template <class Source>
  JF_INLINE Source queries(const Tensor& tensor) const {
    return Source::of_queries(tensor, work.batch, work.head.head, work.example.sequence,
                              work.first_query);
  }

  // Calls body(note, keys, values) for each tile in which this warp's queries may see a key.
  template <class Body>
  JF_INLINE void for_each(Body body) {
    WarpTiles& own = tiles[warp_index()];
    if (lane_index() == 0) {
      own = WarpTiles::of(work.example.sequence.band, work.queries(first_query(0), 16 * kBands),
                          kTileKv);
    }
    stream(
        work.key_tiles, own,
        [&](TileVisit visit, u32 stage) {
          k.start_load(stage, keys.from_row(visit.tile * kTileKv));
          v.start_load(stage, values.from_row(visit.tile * kTileKv));
        },
        [&](TileVisit visit, TileNote note, u32 stage) {
          body(note, k.operand(stage, keys.from_row(visit.tile * kTileKv)),
               v.operand(stage, values.from_row(visit.tile * kTileKv)));
        });
  }
};

}  // namespace jaxflash::sm80
