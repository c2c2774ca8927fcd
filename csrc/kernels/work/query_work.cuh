// A work item of the kernels that keep a tile of queries while keys go by.
//
// In a forward, the tile's rows may belong to several heads that share their keys (see Packing),
// and with split-KV the keys are one part of those that the queries see (see pieces.cuh).
#pragma once

#include "core/config.cuh"
#include "core/store.cuh"
#include "math/fine_output.cuh"
#include "math/score.cuh"
#include "math/softmax.cuh"
#include "work/live_words.cuh"
#include "work/pieces.cuh"
#include "work/schedule.cuh"
#include "work/slots.cuh"
#include "work/tile_table.cuh"

namespace jaxflash {

template <class Config>
struct QueryWork : LiveWords<Config> {
  // Besides what Scorer needs. With kSplitsKeys also kHalvesLastWave, kHasEqualParts and
  // kTakesShare, and for write() kValueDim, kKeepsRemainder and kSettlesEvery. For finish()
  // kFindsPeaks and kOnlyNormalises.
  static_assert(needs<typename Config::Cached>(Config::kTileQ, Config::kTileKv, Config::kPageSize,
                                               Config::kSplitsKeys, Config::kHasDeadQueries,
                                               Config::kHasDeadKeys, Config::kScalesTokens,
                                               Config::kSkipsSlots));

  static constexpr int kHeads = Config::kPackedHeads, kTileQueries = Config::kTileQ / kHeads;
  static constexpr bool kHasGain = Config::kHasDropout || sizeof(typename Config::Cached) == 1;
  using QuerySlots = Slots<kQueries, kTileQueries>;

  ExampleValues example;
  HeadValues head;  // the first
  float sink, gain;
  int batch, key_entry, value_entry, kv_head, first_query;
  int partial;
  bool has_sink;
  TileWalk<Config::kHasPattern, true> key_tiles;

  template <class Params>
  static JF_INLINE WorkOrder order(const Params& params, u32 resident_blocks) {
    const Problem& problem = params.problem;
    const u32 packs = u32(problem.heads) / kHeads;
    if constexpr (Config::kSplitsKeys) {
      const PieceCounts counts = pieces_of<Config>(params).counts();
      return {packs, counts.pieces, 2 * resident_blocks, u32(params.split.head_section),
              Config::kHalvesLastWave ? counts.partials : 0};
    } else {
      return {problem.batch * packs, QuerySlots{problem}.count() - spare_slots(params).size(),
              params.last_waves * resident_blocks};
    }
  }

  // Returns false for an unused slot.
  template <class Params>
  JF_INLINE bool describe(const Params& params, WorkItem item) {
    const Problem& problem = params.problem;
    if constexpr (Config::kSplitsKeys) {
      return describe(params, PieceItem{pieces_of<Config>(params)[item.rank], item.head});
    } else {
      const QuerySlots slots = {problem};
      const u32 packs = u32(problem.heads) / kHeads;
      const Span spare = spare_slots(params);
      const int own_batch = item.head / packs, if_none_spare = slots.count() - 1 - item.rank;
      const int slot = if_none_spare - (if_none_spare < spare.end ? spare.size() : 0);
      const SlotOwner owner = slots.owner(own_batch, slot);
      if (!slots.is_used(owner)) return false;
      look_up(params, own_batch, owner.example, item.head % packs * kHeads, owner.tile, true);
      const Span keys = example.sequence.band.keys_for(queries(first_row(), Config::kTileQ));
      key_tiles.start(keys.tiles(Config::kTileKv), params.by_queries, owner.example, head.head, 1,
                      slot);
      return true;
    }
  }

  template <class Params>
  JF_INLINE bool describe(const Params& params, PieceItem item) {
    const Piece& piece = item.piece;
    if ((Config::kHasEqualParts || Config::kTakesShare) && piece.partial == kUnused) return false;
    partial = piece.partial;
    look_up(params, piece.batch, piece.example, item.pack * kHeads, piece.tile, piece.is_first);
    key_tiles.start(piece.key_tiles, params.by_queries, piece.example, head.head, 1, piece.slot);
    return true;
  }

  // By a whole warp: what each row's sum of weights starts from. A NaN spoils all its results.
  JF_INLINE float first_sum(const Problem& problem) const {
    if constexpr (kReadsLengths<Config> && Config::kTakesShare) {
      const Span tiles = key_tiles.tiles;
      if (lacks_keys<Config, 2>(problem, example.example, example.sequence.band.key_length,
                                {tiles.begin * Config::kTileKv, tiles.end * Config::kTileKv}))
        return not_a_number();
    }
    return 0.f;
  }

  // Rows count from the start of the sequence.
  JF_INLINE int first_row() const { return first_query * kHeads; }

  // Those of some rows. Others than the tile's own are never written, so they need no mask,
  // unless a function may give them NaN, which would reach the slopes' gradient.
  JF_INLINE Span queries(int first, int rows) const {
    const Span all = {Packing<kHeads>::query(first), Packing<kHeads>::query(first + rows - 1) + 1};
    return all.overlap(
        {0, end_of_queries(Config::kHasFunction ? all.end : example.sequence.query_rows)});
  }

  JF_INLINE PerRow scales(const Problem& problem, int first) const {
    if (sizeof(typename Config::Cached) > 1) return example.scale;
    return of_own_heads<kHeads>(problem.scale, example, head, first, example.scale);
  }

  template <class T>
  JF_INLINE Rows<T, kHeads> rows(const Tensor& result) const {
    return result.rows<T, kHeads>(batch, head.head, example.sequence.query_start,
                                  end_of_queries(example.sequence.query_rows));
  }

  template <class T>
  JF_INLINE PagedRows<T, Config::kPageSize> pages(const Problem& problem, const Tensor& cache,
                                                  int entry) const {
    const auto numbers = problem.page_table.matrix<int>(example.example, 0);
    return {cache.rows<T>(entry, kv_head, 0, problem.key_rows), numbers.data, numbers.cols,
            problem.key_rows / Config::kPageSize, example.sequence.band.key_length};
  }

  JF_INLINE Rows<const float> token_scales(const Tensor& scales, int entry) const {
    return scales.rows<const float>(entry, kv_head, 0, 0);
  }

  // Writes the statistics of a warp's rows.
  template <class Params, class Softmax>
  JF_INLINE Normalisers finish(const Params& params, const Softmax& softmax, int first) const {
    const int length = example.sequence.band.query_length * kHeads;
    Normalisers normalisers =
        Config::kOnlyNormalises
            ? softmax.template normalise<Config::kClearsPadding>(first, length)
            : softmax.template finish<Config::kHasDropout, Config::kClearsPadding>(
                  stats_rows(params), first, sinks(params.problem, first), length);
    normalisers.factors = with_gain(normalisers.factors);
    return normalisers;
  }

  template <class Params, int kChannels>
  JF_INLINE void write(const Params& params, Fragment<kChannels>& out,
                       const FineSums<Config, kChannels>& fine, Normalisers normalisers, int first,
                       int first_channel, int channels = kChannels) const {
    if constexpr (Config::kKeepsRemainder) {
      const PerRow factors = with_gain(fine.normalisers(normalisers.unseen));
      if (is_partial()) {
        write_refinements(params, factors, normalisers.factors, first);
      } else {
        Fragment<kChannels> finer = out;
        finer.scale(factors);
        write_remainder(params, finer, first, first_channel, channels);
      }
    }
    out.scale(normalisers.factors);
    write_output(params, out, first, first_channel, channels);
  }

  // Without FineSums, a remainder undoes only the output's own rounding.
  template <class Params, int kChannels>
  JF_INLINE void write(const Params& params, Fragment<kChannels>& out, PerRow factors, int first,
                       int first_channel) const {
    out.scale(factors);
    write_output(params, out, first, first_channel, kChannels);
    if constexpr (Config::kKeepsRemainder) {
      is_partial() ? write_refinements(params, 1.f, 1.f, first)
                   : write_remainder(params, out, first, first_channel, kChannels);
    }
  }

  // All of describe() but the walk over keys.
  template <class Params>
  JF_INLINE void look_up(const Params& params, int own_batch, int own_example, int own_head,
                         int tile, bool takes_sink) {
    const Problem& problem = params.problem;
    batch = own_batch;
    key_entry = problem.key_sharing.entry(own_batch);
    value_entry = problem.value_sharing.entry(own_batch);
    kv_head = u32(own_head) / (u32(problem.heads) / problem.kv_heads);
    first_query = tile * kTileQueries - params.query_shift;
    example.template load<Config>(problem, own_example, own_head);
    this->find_words(problem, own_example);
    head.template load<Config>(problem, own_example, own_head);
    has_sink = takes_sink && problem.sinks.data;
    sink = has_sink ? problem.sinks.scalar<float>(own_example, own_head) : -infinity();
    if (!kHasGain) return;
    gain = problem.numbers.dropout_gain;
    if (problem.value_scale.data) gain *= problem.value_scale.scalar<float>(own_example, own_head);
  }

 private:
  template <class Params>
  static JF_INLINE Span spare_slots(const Params& params) {
    if constexpr (Config::kSkipsSlots)
      return reinterpret_cast<const SkippingCounter*>(params.work_counter)->spare;
    return {0, 0};
  }

  JF_INLINE PerRow sinks(const Problem& problem, int first) const {
    return kHeads > 1 && has_sink ? of_own_heads<kHeads>(problem.sinks, example, head, first, sink)
                                  : sink;
  }

  template <class Params>
  JF_INLINE auto stats_rows(const Params& params) const {
    const Problem& problem = params.problem;
    const Tensor stats = {params.stats, problem.head_index(1, 0) * problem.query_rows,
                          problem.query_rows, 1};
    using Stats = WrittenStats<Config>;
    auto to = is_partial() ? partial_rows(params, reinterpret_cast<Stats*>(params.split.stats), 1)
                           : rows<Stats>(stats);
    if (!is_partial() && !params.stats) to.length = 0;
    return to;
  }

  JF_INLINE PerRow with_gain(PerRow factors) const {
    if (kHasGain) factors[0] *= gain, factors[1] *= gain;
    return factors;
  }

  template <class Params, int kChannels>
  JF_INLINE void write_output(const Params& params, const Fragment<kChannels>& out, int first,
                              int first_channel, int channels) const {
    if (is_partial()) {
      const auto to = partial_rows(params, params.split.outputs, Config::kValueDim);
      store_tokens(out, to.from_channel(first_channel), first, channels);
    } else {
      store_tokens(out,
                   rows<typename Config::Element::Stored>(params.out).from_channel(first_channel),
                   first, channels);
    }
  }

  template <class Params, int kChannels>
  JF_INLINE void write_remainder(const Params& params, const Fragment<kChannels>& out, int first,
                                 int first_channel, int channels) const {
    store_tokens(out, rows<Remainder>(params.remainder).from_channel(first_channel), first,
                 channels);
  }

  template <class Params>
  JF_INLINE void write_refinements(const Params& params, PerRow fine, PerRow rough,
                                   int first) const {
    const auto to = partial_rows(params, params.split.refinements, 1);
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = first + Fragment<8>::row_of_half(r);
      if (lane_index() % 4 == 0 && to.has(row))
        *to.at(row, 0) = rough[r] < kLeastNormal ? 0.f : fine[r] * fast_reciprocal(rough[r]);
    }
  }

  JF_INLINE bool is_partial() const { return Config::kSplitsKeys && partial != kWhole; }

  // A tile's last rows are spare if its heads do not divide it.
  JF_INLINE int end_of_queries(int limit) const {
    return Config::kTileQ % kHeads == 0 ? limit : lesser(limit, first_query + kTileQueries);
  }

  template <class Params, class T>
  JF_INLINE Rows<T, kHeads> partial_rows(const Params& params, T* results, int channels) const {
    const i64 stride = i64(params.problem.heads) * channels;
    const Tensor tensor = {results, params.split.queries * stride, channels, stride};
    return tensor.rows<T, kHeads>(partial, head.head, -first_query,
                                  end_of_queries(example.sequence.band.query_length));
  }
};

}  // namespace jaxflash
