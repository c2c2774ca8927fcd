// What a computing warpgroup of a Hopper forward holds, and the steps that it takes. It owns 64
// rows.
#pragma once

#include "sm90/forward/query_pipeline.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct ForwardGroup {
  using Element = typename Config::Element;
  using Shared = QueryShared<Config>;
  static constexpr int kTileKv = Config::kTileKv, kChannels = Config::kValueDim;
  // In decoding, most warps have no rows, and leave their time to those that load and widen.
  static constexpr bool kSkipsPadding =
      Config::kTileQ == 64 && Config::kSplitsKeys && !Config::Bias::kIsPresent;
  // Warps past a length skip the softmax too where it is long. Otherwise the branch costs more.
  static constexpr bool kSkipsCleared =
      Config::kClearsPadding && (Config::Bias::kIsPresent || Config::kHasDropout);
  // Beside hopeful steps, that would make the bits depend on kRunsOn.
  static constexpr bool kSkipsTiles =
      requires { requires !Config::kRunsOn && !Config::kHopes && kTileKv < 128; };

  using Fine = FineSums<Config, kChannels>;

  const ForwardParams& params;
  Shared& shared;
  typename Fine::Room& settled;
  const int warp;  // among the consumers
  const Turns<Shared::kGroups> turns = {warp / kGroupWarps};

  u32 round = 0;  // work items begun before the present one
  u32 step = 0;   // key tiles begun before the present one
  TileNote note;
  FragmentBits of_segments;  // see segment_masks.cuh
  int rows_left;             // of the sequence, from this warp's first on
  bool shrinks;              // the output so far, by softmax.shrink
  PerRow scale;
  OnlineSoftmax<Element, Config::kSumsByProduct, Config::kFindsPeaks && Config::kMaxMayLag> softmax;
  Fragment<kTileKv> scores;
  PackedFragment<typename Config::ValueElement, kTileKv> probs;
  Fragment<kChannels> out;
  Fine fine;

  JF_INLINE int row_in_tile() const { return 16 * warp; }

  JF_INLINE void read_scale() {
    const auto& work = shared.work[round];
    scale = work.scales(params.problem, work.first_row() + row_in_tile());
  }

  JF_INLINE bool begin_work() {
    const auto& work = shared.work.wait(round);
    if (uniform(int(work.is_end))) return false;
    read_scale();
    if constexpr (kSkipsPadding || kSkipsCleared) {
      const Sequence& sequence = work.example.sequence;
      const int rows =
          (kSkipsPadding ? sequence.query_rows : sequence.band.query_length) * Config::kPackedHeads;
      rows_left = uniform(rows - work.first_row() - row_in_tile()), shrinks = false;
    }
    shared.q_ring.wait(round);
    return true;
  }

  JF_INLINE void await_keys() {
    shared.await_keys(step);
    if constexpr (kMasksAhead<Config>)
      of_segments = shared.masks.read(shared.k_ring.stage(step), row_in_tile());
    note = {uniform(shared.note(step).bits)};
  }

  JF_INLINE void await_first_keys() {
    await_keys();
    if (kSkipsTiles && shared.work[round].lets_skip(note, turns.group))
      shared.skip(step++, turns), await_keys();
  }

  JF_INLINE void start_scores() {
    const auto& q = shared.q[shared.q_ring.stage(round)];
    start_product<columns<Element>(Config::kHeadDim), kOverwrite>(
        scores, q.summed_along_columns(64 * turns.group), shared.keys(step).summed_along_columns());
  }

  // Leaves exp(score - max) in `scores`.
  template <int kInFlight>
  JF_INLINE void absorb_scores() {
    auto scorer = prepared_scorer<kTileKv>();
    await_scores<kInFlight>();
    if (!(kSkipsPadding || kSkipsCleared) || rows_left > 0) {
      absorb(scorer, scores);
    } else {
      shared.bias.skip(shared.bias_ring, step);
    }
    pin(scores);
  }

  // The same for an item's first tile. That is the last along the keys, where a length or a causal
  // mask often leaves a warp only the first few columns.
  JF_INLINE void absorb_first_scores() {
    if constexpr (Config::kTrimsFirstTile) {
      const auto& work = shared.work[round];
      const Span queries = work.queries(work.first_row() + row_in_tile(), 16);
      const int end = work.example.sequence.band.keys_for(queries).end;
      const int columns = uniform(end - note.tile() * kTileKv);
      constexpr int kQuarter = ceil_div(kTileKv, 64) * 16, kHalf = ceil_div(kTileKv, 32) * 16;
      await_scores<1>();
      columns <= kQuarter ? absorb_columns<kQuarter>()
      : columns <= kHalf  ? absorb_columns<kHalf>()
                          : absorb_columns<kTileKv>();
      pin(scores);
    } else {
      absorb_scores<1>();
    }
  }

  JF_INLINE void shrink_output() { out.scale(softmax.shrink), fine.scale(softmax.shrink, settled); }

  // The two halves of the previous item's epilogue: the first may run under its last product.
  JF_INLINE Normalisers write_stats() {
    const auto& work = shared.work[round - 1];
    const Normalisers normalisers = work.finish(params, softmax, work.first_row() + row_in_tile());
    softmax = {};
    return normalisers;
  }

  JF_INLINE void write_output(Normalisers normalisers) {
    const auto& work = shared.work[round - 1];
    work.clear_padding(out, work.first_row() + row_in_tile());
    if (kSkipsCleared && Config::kKeepsRemainder)
      work.clear_padding(fine.weights, work.first_row() + row_in_tile());
    work.write(params, out, fine, normalisers, work.first_row() + row_in_tile(), 0);
    shared.work.done(round - 1).arrive();
  }

  template <int kCols>
  JF_INLINE auto prepared_scorer() const {
    const auto& work = shared.work[round];
    // The bias of padding may be anything, and must not raise the maximum of the warp's other rows.
    const bool is_cut = kSkipsCleared && shared.bias.kIsPresent && u32(rows_left - 1) < 15;
    Scorer<Config, false, kCols> scorer(params.problem, scale,
                                        {note.bits | is_cut * TileNote::kBandCuts});
    scorer.prepare(work.example, work.head,
                   {work.first_row() + row_in_tile(), note.tile() * kTileKv},
                   kMasksAhead<Config> ? &of_segments : nullptr);
    return scorer;
  }

  template <int kInFlight>
  JF_INLINE void await_scores() {
    await_products<kInFlight>(scores);
    if (Shared::kLoadsValues) shared.k_ring.release(step);
    shared.q_ring.release(round, note.is_last());
  }

  template <int kCols>
  JF_INLINE void to_scores(Scorer<Config, false, kCols>& scorer, Fragment<kCols>& tile) {
    scorer.to_scores(
        tile, shared.bias.template read<false, kCols>(shared.bias_ring, step, {row_in_tile(), 0}));
    shared.bias.release(shared.bias_ring, step);
  }

  template <int kCols>
  JF_INLINE void absorb(Scorer<Config, false, kCols>& scorer, Fragment<kCols>& tile) {
    to_scores(scorer, tile);
    shrinks = false;
    drop_later_rows(tile);
    softmax.template update<Config::kMaxMayLag>(tile, scorer.factor(), [&] {
      // No FP8 product adds to the output, so it need not wait for one.
      sizeof(Element) == 1 ? out.scale(softmax.shrink) : void(shrinks = true);
    });
    drop_later_rows(tile);
    scorer.drop(tile);
    if (Config::kHasDropout) softmax.count_kept(tile);
  }

  // Eight rows are each thread's first. Constants in its second let the compiler leave out half the
  // softmax, which one warp does alone.
  template <int kCols>
  JF_INLINE void drop_later_rows(Fragment<kCols>& tile) {
    if constexpr (kSkipsPadding && Config::kHasEightRows) {
      JF_UNROLL for (int i = 0; i < tile.kSize; ++i)
        tile[i] = tile.half(i) == 0 ? tile[i] : 0.f;
      softmax.sum[1] = 0.f;
    }
  }

  template <int kCols>
  JF_INLINE void absorb_columns() {
    auto scorer = prepared_scorer<kCols>();
    auto first = scores.template part<kCols>(0);
    absorb(scorer, first);
    JF_UNROLL for (int i = 0; i < scores.kSize; ++i)
      scores[i] = i < first.kSize ? first[i] : 0.f;
  }
};

}  // namespace jaxflash::sm90
