// The bias gradient on Hopper: the sum of d_scores over everything that shares one bias value.
//
// A block keeps one tile of the gradient in registers, and recomputes the scores of each example
// and head that shares it. That takes two products a tile, but no atomics and no scratch, gives the
// same bits on every run, and leaves the main kernel alone. Where the bias has one row or column,
// the tiles along that axis are added up too, and the host sums what is left of it.
//
// One warp of warpgroup 0 claims tiles and loads. Two warpgroups own 64 queries each.
//
//   barriers   filled by     freed by
//   steps      loading warp  each consumer warp, after the step
//   panels     loading warp  each group, after its product with them
//   bias       loading warp  each consumer warp, after writing the tile
#pragma once

#include "backward_scratch.cuh"
#include "schedule.cuh"
#include "score.cuh"
#include "sm90/bias.cuh"
#include "tile_table.cuh"

namespace jaxflash::sm90 {

constexpr int kBiasGroups = 2, kBiasWarps = kBiasGroups * kGroupWarps;

// Either one tile of scores to add, or the order to write the sums.
struct BiasStep {
  ExampleValues example;
  HeadValues head;
  TileNote note;
  TilePlace first;
  i64 sums_matrix;
  bool writes, is_end;
};

template <class Config>
struct BiasGradientShared {
  // 64 channels of q and k, or of d_out and v.
  struct Panels {
    PanelTile<Config::kTileQ, kPanelCols> left;
    PanelTile<Config::kTileKv, kPanelCols> right;
  };

  Panels panels[Config::kStages];
  BiasStages<Config, 1> bias;
  Ring<Config::kStages> panel_ring;
  Ring<1> bias_ring;
  WorkQueue<BiasStep> steps;

  JF_INLINE void init() {
    panel_ring.init(kBiasGroups);
    bias_ring.init(kBiasWarps);
    steps.init(kBiasWarps);
  }
};

template <class Config>
struct BiasGradientProducer {
  using Bias = typename Config::Bias;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  const BiasGradientParams& params;
  BiasGradientShared<Config>& shared;
  const Problem& problem = params.problem;
  u32 step = 0, panel_use = 0;

  // Takes the lowest digit off a number with mixed bases.
  static JF_INLINE int take_digit(u32& number, u32 base) {
    const u32 digit = number % base;
    number /= base;
    return digit;
  }
  JF_INLINE u32 examples_per_sum() const { return params.sums.sharing.outer_examples; }
  JF_INLINE u32 query_tiles() const { return ceil_div(problem.query_rows, kTileQ); }
  JF_INLINE u32 key_tiles() const { return ceil_div(problem.key_rows, kTileKv); }

  template <int kChannels>
  JF_INLINE void load_panels(const TensorMap& left, Corner queries, const TensorMap& right,
                             Corner keys) {
#pragma unroll 1
    for (int first = 0; first < kChannels; first += kPanelCols) {
      Barrier& full = shared.panel_ring.acquire(panel_use);
      auto& panels = shared.panels[shared.panel_ring.stage(panel_use++)];
      full.arrive_expecting(sizeof panels);
      start_load(panels.left, left, queries, full, first);
      start_load(panels.right, right, keys, full, first);
    }
  }

  JF_INLINE void load_if_visible(int example, int head, int query_tile, int key_tile) {
    const Span queries = {query_tile * kTileQ, (query_tile + 1) * kTileQ};
    const Span keys = {key_tile * kTileKv, (key_tile + 1) * kTileKv};
    const Band band = problem.sequence(example).band;
    if (band.keys_for(queries).overlap(keys).empty()) return;
    TileBits bits = {~0u, ~0u};
    if (Config::kHasPattern)
      bits = params.by_queries.matrix<TileBits>(example, head).at(query_tile, key_tile >> 5);
    if (!(bits.any >> (key_tile & 31) & 1)) return;

    BiasStep& next = shared.steps.reserve(step);
    next.note =
        TileNote::of(key_tile, false, band.is_full(queries, keys), bits.all >> (key_tile & 31) & 1);
    next.first = {queries.begin, keys.begin};
    next.writes = false;
    next.example.load(problem, example);
    next.head.load<Config>(problem, example, head);
    shared.steps.publish(step++);

    const int kv_head = u32(head) / (u32(problem.heads) / problem.kv_heads);
    const Corner rows = {example, head, queries.begin};
    load_panels<Config::kHeadDim>(params.q, rows, params.k,
                                  {problem.key_sharing.entry(example), kv_head, keys.begin});
    load_panels<Config::kValueDim>(params.d_out, rows, params.v,
                                   {problem.value_sharing.entry(example), kv_head, keys.begin});
  }

  JF_INLINE void load_item(u32 item, u32 round) {
    const Side& bias = problem.bias;
    const int key_tile = Bias::kVariesWithKeys ? take_digit(item, key_tiles()) : 0;
    const int query_tile = Bias::kVariesWithQueries ? take_digit(item, query_tiles()) : 0;
    const u32 matrix = item, split = take_digit(item, params.splits);
    const int head = take_digit(item, bias.heads), example = item * examples_per_sum();
    const TilePlace first = {query_tile * kTileQ, key_tile * kTileKv};
    shared.bias.load(shared.bias_ring, round, {params.bias, problem, example, head}, first);

    const u32 heads = bias.heads == 1 ? problem.heads : 1;
    const u32 rows = Bias::kVariesWithQueries ? 1 : query_tiles();
    const u32 cols = Bias::kVariesWithKeys ? 1 : key_tiles();
#pragma unroll 1
    for (u32 n = split; n < examples_per_sum() * heads * rows * cols; n += params.splits) {
      u32 sharer = n;
      const int own_key_tile = key_tile + take_digit(sharer, cols);
      const int own_query_tile = query_tile + take_digit(sharer, rows);
      const int own_head = head + take_digit(sharer, heads);
      load_if_visible(example + sharer, own_head, own_query_tile, own_key_tile);
    }

    BiasStep& last = shared.steps.reserve(step);
    last.first = first, last.sums_matrix = matrix, last.writes = true;
    shared.steps.publish(step++);
  }

  JF_INLINE void run() {
    const u32 items = problem.batch / examples_per_sum() * params.sums.heads *
                      (Bias::kVariesWithQueries ? query_tiles() : 1) *
                      (Bias::kVariesWithKeys ? key_tiles() : 1);
    for (u32 round = 0, item; (item = claim(params.work_counter)) < items; ++round)
      load_item(item, round);
    shared.steps.close(step);
  }
};

template <class Config>
struct BiasGradientConsumer {
  static constexpr int kTileKv = Config::kTileKv;

  const BiasGradientParams& params;
  BiasGradientShared<Config>& shared;
  const int warp;
  u32 round = 0, panel_use = 0;
  Fragment<kTileKv> sums;

  // Each product frees the panels of the one before it.
  template <int kChannels, bool kFollows, int kFirst = 0>
  JF_INLINE void start_products(Fragment<kTileKv>& to) {
    shared.panel_ring.wait(panel_use);
    const auto& panels = shared.panels[shared.panel_ring.stage(panel_use)];
    start_product<lesser(kChannels - kFirst, kPanelCols), kFirst ? kAdd : kOverwrite>(
        to, panels.left.summed_along_columns(warp / kGroupWarps * 64),
        panels.right.summed_along_columns());
    if constexpr (kFollows) {
      await_products<1>();
      shared.panel_ring.release(panel_use - 1);
    }
    ++panel_use;
    if constexpr (kFirst + kPanelCols < kChannels)
      start_products<kChannels, true, kFirst + kPanelCols>(to);
  }

  JF_INLINE void add(const BiasStep& step) {
    const TileNote note = {uniform(step.note.bits)};
    const TilePlace first = {step.first.query + 16 * warp, note.tile() * kTileKv};
    const int example = step.example.example;
    const TermsOfRows terms =
        WarpScratch<Config>(params.scratch, params.problem, example, example, step.head.head,
                            step.example.sequence, first.query)
            .terms();
    Scorer<Config, false, kTileKv> scorer(params.problem, step.example.scale, note);
    scorer.prepare(step.example, step.head, first);
    Fragment<kTileKv> scores, d_scores;
    start_products<Config::kHeadDim, false>(scores);
    start_products<Config::kValueDim, true>(d_scores);

    await_products<1>(scores);
    scorer.to_scores(
        scores, shared.bias.template read<false, kTileKv>(shared.bias_ring, round, {16 * warp, 0}));
    to_probabilities(scores, scorer.factor(), terms);
    await_products<0>(d_scores);
    shared.panel_ring.release(panel_use - 1);
    scorer.to_score_gradients(d_scores, scores, terms);
    scorer.hide(d_scores, 0.f);  // rows past a length may hold NaN here
    JF_UNROLL for (int i = 0; i < sums.kSize; ++i)
      sums[i] += d_scores[i];
  }

  JF_INLINE void write(const BiasStep& step) {
    shared.bias_ring.wait(round);
    shared.bias.release(shared.bias_ring, round++);
    using Sum = typename Config::Sum;
    const Side& to = params.sums;
    Sum* const matrix =
        static_cast<Sum*>(const_cast<void*>(to.data)) + step.sums_matrix * to.rows * to.cols;
    store_tokens(sums, Rows<Sum>{matrix + step.first.key, to.cols, to.rows},
                 step.first.query + 16 * warp, lesser(to.cols - step.first.key, kTileKv));
    sums.clear();
  }

  JF_INLINE void run() {
    sums.clear();
#pragma unroll 1
    for (u32 count = 0; !uniform(int(shared.steps.wait(count).is_end)); ++count) {
      const BiasStep& step = shared.steps[count];
      uniform(int(step.writes)) ? write(step) : add(step);
      shared.steps.done(count).arrive_as_warp();
    }
  }
};

template <class Config>
JF_INLINE void bias_gradient(const BiasGradientParams& params) {
  using Shared = BiasGradientShared<Config>;
  static_assert(Config::kTileQ == 64 * kBiasGroups);
  static_assert(Config::kThreads == kGroupThreads * (kBiasGroups + 1));
  divide_roles<Config, Shared, 40>(
      [&](Shared& shared, int warp) {
        if (warp == 0) BiasGradientProducer<Config>{params, shared}.run();
      },
      [&](Shared& shared, int warp) { BiasGradientConsumer<Config>{params, shared, warp}.run(); });
}

}  // namespace jaxflash::sm90
