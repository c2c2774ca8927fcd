// What the kernels for tangents that keep a tile of queries do alike. Warpgroup 0 loads; see
// query_pipeline.cuh. Two warpgroups own 64 queries each, and one's arithmetic runs under the
// other's products.
//
//   barriers   filled by     freed by
//   work       query warp    every other warp, after the item's last use
//   q, d_out   query warp    each consumer warp, after its last product with them
//   k, note    key warp      each consumer warp, after its last product with the tile
//   v          value warp    likewise
//   bias       bias warp     each consumer warp, after adding it and its tangent
//   turns      each consumer group lets the other start its exponentials
#pragma once

#include "sm90/forward/query_pipeline.cuh"
#include "sm90/tangents/pairs.cuh"

namespace jaxflash::sm90 {

template <class Config>
using TangentShared = QueryShared<Config, PairedTiles<Config>>;

template <class Config>
struct GradientTangentShared : TangentShared<Config> {
  typename PairedTiles<Config>::DOuts d_out[Config::kQueryStages];
};

template <class Config, class Shared, class Params>
struct QuerySide {
  static constexpr int kTileKv = Config::kTileKv;
  using Step = TangentStep<Config, false, kTileKv>;
  using Work = QueryWork<Config>;

  const Params& params;
  Shared& shared;
  const int warp;
  const Turns<2> turns = {warp / kGroupWarps};
  u32 round = 0, count = 0;  // items and steps before the present ones

  JF_INLINE int first_query(const Work& work) const { return work.first_query + 16 * warp; }

  // Of an array shaped (batch, heads, query rows).
  template <class T>
  JF_INLINE Rows<T> rows_of(const Work& work, T* data) const {
    const i64 rows = params.problem.query_rows;
    return work.template rows<T>({(void*)data, params.problem.heads * rows, rows, 1});
  }
  // For the thread's row r. A null array, or a row that does not exist, gives `absent`.
  template <class T>
  JF_INLINE T of_row(const Work& work, const T* data, int r, T absent) const {
    const int row = first_query(work) + Fragment<8>::row_of_half(r);
    const auto rows = rows_of(work, data);
    return data && rows.has(row) ? *rows.at(row, 0) : absent;
  }
  JF_INLINE RowSoftmax<typename Config::Element> softmax_of(const Work& work, int r) const {
    return {of_row<RowStats>(work, params.stats, r, RowStats{0.f, kLowest})};
  }

  JF_INLINE float sink_weight(const Work& work, int r) const {
    return work.has_sink ? softmax_of(work, r).weight_of(work.sink) : 0.f;
  }
  JF_INLINE float sink_tangent(const Work& work) const {
    const Side& side = params.sink_tangents;
    return side.data ? side.scalar<float>(work.example.example, work.head.head) : 0.f;
  }

  // Finds one tile's products, and takes this group's turn to make probs and excess of them. Calls
  // use(step, tile's number). Returns whether the tile was the last.
  template <class Tiles, class Terms, class Centre, class Use>
  JF_INLINE bool visit(const Work& work, Tiles& tiles, Terms& terms, Centre centre, Use use) {
    constexpr bool kIsBackward = requires { tiles.d_scores; };
    const u32 stage = shared.q_ring.stage(round), first_row = 64 * turns.group;
    shared.k_ring.wait(count);
    if constexpr (kIsBackward) shared.d_out_ring.wait(round), shared.v_ring.wait(count);
    const TileNote note = {uniform(shared.note(count).bits)};
    Step step(params.problem, work.example.scale, note);
    begin_products();
    issue_pair<Config::kHeadDim, true>(tiles.probs, tiles.excess, shared.q[stage], first_row,
                                       shared.keys(count));
    if constexpr (kIsBackward) {
      issue_pair<Config::kValueDim, Config::kMovesScores>(
          tiles.d_scores, tiles.d_tangents, shared.d_out[stage], first_row, shared.values(count));
    }
    commit_products();
    step.prepare(work.example, work.head, {first_query(work), note.tile() * kTileKv});
    await_pairs<Config>(tiles);
    shared.q_ring.release(round, note.is_last());
    if (kIsBackward) shared.d_out_ring.release(round, note.is_last()), shared.v_ring.release(count);
    if (!Config::kMixesKeys) shared.k_ring.release(count);
    turns.wait();
    find_scores(step, tiles, shared, count, {16 * warp, 0}, terms, centre);
    turns.pass();
    use(step, note.tile());
    ++count;
    return note.is_last();
  }

  template <class Body>
  JF_INLINE void for_each_item(Body body) {
    turns.start();
    for (; !uniform(int(shared.work.wait(round).is_end)); ++round) {
      body(shared.work[round]);
      shared.work.done(round).arrive();
    }
  }

  template <class Tiles, class... Rest>
  JF_INLINE void for_each_tile(const Work& work, Tiles& tiles, Rest&&... rest) {
    shared.q_ring.wait(round);
#pragma unroll 1
    while (!visit(work, tiles, rest...)) {
    }
  }
};

}  // namespace jaxflash::sm90
