// The whole backward pass in one launch, where one tile holds every key:
//
//   probs = exp(q k^T - lse)      d_probs = d_out v^T      delta = sum(probs * d_probs)
//   d_scores = probs * (d_probs - delta)
//   dq = d_scores k               dv += probs^T d_out      dk += d_scores^T q
//
// It sees whole rows, so it reads neither the output nor any scratch. A block takes one key head,
// for each of several examples in turn, and a step is one tile of queries of a head that shares it.
// A warp finds 16 queries' weights, and all warps divide the three products that follow.
#pragma once

#include "math/gradient_step.cuh"
#include "math/row_rounding.cuh"
#include "sm80/share.cuh"
#include "sm80/short/examples.cuh"
#include "sm80/short/held_bias.cuh"
#include "sm80/short/padded_tile.cuh"
#include "work/live_words.cuh"

namespace jaxflash::sm80 {

struct ShortBackwardParams {
  Tensor q, k, v, d_out, bias;  // the last is unset
  Tensor dq, dk, dv;
  const RowStats* stats;
  const float* d_lse;  // (batch, heads, query rows), or null
  float* slope_sums;   // (batch, heads, each 16 rows of the query tiles)
  Side bias_sums;      // (entries, heads or 1, queries, keys)
  void* array_sums[kMaxArrays];
  Problem problem;
};

template <class Config>
struct ShortBackward {
  using Element = typename Config::Element;
  using Value = const typename Element::Stored;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;

  using Bias = HeldBias<typename Config::Bias, kTileKv>;

  struct Work : LiveWords<Config> {
    ExampleValues example;
    int kv_head;
    Rows<Value> keys, values;
    OwnSide<typename Bias::Value> bias;
    OwnSide<typename Config::BiasSum> bias_sums;

    JF_INLINE void describe(const ShortBackwardParams& params, int number, int place) {
      const Problem& problem = params.problem;
      example.load<Config>(problem, number);
      this->find_words(problem, number);
      kv_head = place;
      const int length = example.sequence.band.key_length;
      keys = params.k.rows<Value>(problem.key_sharing.entry(number), place, 0, length);
      values = params.v.rows<Value>(problem.value_sharing.entry(number), place, 0, length);
      if (Config::Bias::kIsPresent) bias.find(problem.bias, number);
      if (Config::kFindsBias) bias_sums.find(params.bias_sums, number);
    }
  };

  struct Keys {
    PaddedTile<Config, kTileKv, kHeadDim> k;
    PaddedTile<Config, kTileKv, kValueDim> v;
  };
  struct Queries {
    PaddedTile<Config, kTileQ, kHeadDim> q;
    PaddedTile<Config, kTileQ, kValueDim> d_out;
  };
  struct Shared {
    Exchange<Element, kTileQ, kTileKv> probs, d_scores;
    Keys keys[Examples<Config, Work>::kStages];
    Queries queries[Config::kQueryStages];
    typename Examples<Config, Work>::Room works;
  };

  struct Step {
    int head, first_query;
  };

  const ShortBackwardParams& params;
  Shared& shared;
  const Problem& problem = params.problem;
  const Examples<Config, Work> examples = {shared.works, params, u32(problem.kv_heads)};
  const u32 tiles = Config::kIsOneStep ? 1 : u32(problem.query_rows - 1) / kTileQ + 1;
  const u32 group = Config::kIsOneStep ? 1 : u32(problem.heads) / problem.kv_heads;
  Bias held;
  BiasSums<Config> bias_sums = {params.bias_sums};
  // Of the warp's rows in the step whose loads started last.
  RowStats stats[2];
  PerRow d_lse;

  JF_INLINE Step step_of(const Work& work, u32 number) const {
    return {int(work.kv_head * group + number / tiles), int(number % tiles * kTileQ)};
  }

  JF_INLINE void start_load(int example, u32 number, Queries& to) {
    const Work& work = examples[example];
    const Step step = step_of(work, number);
    if (number == 0) {
      shared.keys[example % 2].k.start_load(work.keys, work.live_keys(0));
      shared.keys[example % 2].v.start_load(work.values, work.live_keys(0));
    }
    const int length = work.example.sequence.band.query_length;
    const auto rows = [&](const Tensor& tensor) {
      return tensor.rows<Value>(work.example.example, step.head, step.first_query,
                                greater(length - step.first_query, 0));
    };
    to.q.start_load(rows(params.q), work.live_queries(step.first_query));
    to.d_out.start_load(rows(params.d_out), work.live_queries(step.first_query));
    const i64 first = problem.head_index(work.example.example, step.head) * problem.query_rows;
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int query = step.first_query + 16 * warp_index() + Fragment<8>::row_of_half(r);
      stats[r] = query < length ? params.stats[first + query] : RowStats{0.f, kLowest};
      d_lse[r] = query < length && params.d_lse ? params.d_lse[first + query] : 0.f;
    }
  }

  template <int kDepth, class Left, class Right>
  static JF_INLINE Fragment<kTileKv> own_rows_of(const Left& left, const Right& right) {
    Fragment<kTileKv> products[1] = {};
    add_product<Element, kLeftAlongColumns, kRightAlongColumns, kDepth>(
        products, left, [](int) { return 16 * warp_index(); }, right, [](int col) { return col; });
    return products[0];
  }

  JF_INLINE void share_weights(const Work& work, Step at, TermsOfRows terms, const Queries& queries,
                               const Keys& keys) {
    const ExampleValues& example = work.example;
    const int own_row = 16 * warp_index(), first = at.first_query + own_row;
    if (Config::kThreads > 2 * kTileQ && own_row >= kTileQ) return;
    const i64 matrix = problem.head_index(example.example, at.head);
    HeadValues head;
    head.load<Config>(problem, example.example, at.head);
    const bool is_full = example.sequence.band.is_full({first, first + 16}, {0, kTileKv});
    GradientStep<Config, false, kTileKv> step(problem, example.scale,
                                              TileNote::of(0, true, is_full, !Config::kHasPattern));
    step.prepare(example, head, {first, 0});
    const auto& bias = held.of(work.bias.of(problem.bias), at.head, first);

    Fragment<kTileKv> probs = own_rows_of<kHeadDim>(queries.q, keys.k);
    step.to_probabilities(probs, bias, terms);
    Fragment<kTileKv> gradients = own_rows_of<kValueDim>(queries.d_out, keys.v);
    step.subtract_delta(terms, probs, gradients, sink_of(problem, example.example, at.head));
    const auto add_slope = [&](float sum) {
      if (lane_index() == 0) params.slope_sums[(matrix * tiles * kTileQ + first) / 16] = sum;
    };
    step.to_product_gradients(gradients, probs, terms, add_slope, params.array_sums, matrix, [&] {
      if constexpr (Config::kFindsBias)
        bias_sums.add(gradients, work.bias_sums.of(params.bias_sums), at.head, first);
    });
    keep_row_sums<Element>(gradients, probs);
    step.drop(probs);
    shared.probs.store(probs, own_row, 0);
    shared.d_scores.store(gradients, own_row, 0);
  }

  JF_INLINE void write_dq(const ExampleValues& example, Step at, const Keys& keys) const {
    Share<Config, kTileQ, kHeadDim> dq = {};
    dq.template add<kLeftAlongColumns, kRightAlongRows, kTileKv>(shared.d_scores, keys.k);
    const int rows = lesser(problem.query_rows - at.first_query, kTileQ);
    dq.write(params.dq.rows<typename Config::QueryGradient>(example.example, at.head,
                                                            at.first_query, rows),
             0, Config::kAppliesScale ? example.scale : 1.f);
  }

  JF_INLINE void run(int example) {
    const Work& work = examples[example];
    Keys& keys = shared.keys[example % 2];
    const auto rows = [&](const Tensor& tensor) {
      return tensor.rows<typename Element::Stored>(work.example.example, work.kv_head, 0,
                                                   problem.key_rows);
    };
    Share<Config, kTileKv, kHeadDim> dk = {};
    Share<Config, kTileKv, kValueDim> dv = {};
    const auto write_dv = [&] { dv.write(rows(params.dv), 0, problem.numbers.dropout_gain); };
    const u32 steps = group * tiles;
#pragma unroll 1
    for (u32 number = 0; number < steps; ++number) {
      const u32 stage = (example * steps + number) % Config::kQueryStages;
      Queries& queries = shared.queries[stage];
      const auto load_next = [&] {
        const bool is_last = number + 1 == steps;
        if (example + is_last < examples.count)
          start_load(example + is_last, is_last ? 0 : number + 1,
                     shared.queries[(stage + 1) % Config::kQueryStages]);
      };
      if (number == 0) keys.k.convert(), keys.v.convert();
      queries.q.convert(), queries.d_out.convert();
      await_copies();
      const TermsOfRows terms = TermsOfRows::of<Element>(stats, d_lse);
      if (Config::kQueryStages > 1) load_next();
      const Step step = step_of(work, number);
      share_weights(work, step, terms, queries, keys);
      __syncthreads();
      // The compiler would find all three products before it stores one, and outgrow the registers.
      write_dq(work.example, step, keys), __syncwarp();
      dv.template add<kLeftAlongRows, kRightAlongRows, kTileQ>(shared.probs, queries.d_out);
      if (Config::kIsOneStep) write_dv(), __syncwarp();
      dk.template add<kLeftAlongRows, kRightAlongRows, kTileQ>(shared.d_scores, queries.q);
      if (Config::kQueryStages == 1 && !Config::kIsOneStep) __syncthreads(), load_next();
    }
    if (!Config::kIsOneStep) write_dv();
    dk.write(rows(params.dk), 0, work.example.scale);
  }
};

template <class Config>
JF_INLINE void short_backward(const ShortBackwardParams& params) {
  using Block = ShortBackward<Config>;
  static_assert(Config::kExamples == 1 || Config::kQueryStages == 2);
  auto& shared = shared_storage<Config, typename Block::Shared>();
  Block block = {params, shared};
  block.start_load(0, 0, shared.queries[0]);
#pragma unroll 1
  for (int example = 0; example < block.examples.count; ++example) block.run(example);
  if constexpr (Config::kFindsBias) block.bias_sums.finish();
}

}  // namespace jaxflash::sm80
