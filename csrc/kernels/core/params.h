// Launch arguments: one struct for each kernel. The launch list fills them by offset, and each
// kernel's generated source asserts that both sides agree on every field.
#pragma once

#include "core/rows.h"
#include "semantics/band.h"
#include "semantics/numbers.h"

namespace jaxflash {

// NVRTC has no <cstddef>.
#define JF_OFFSET(Type, field) __INTADDR__(&((Type*)0)->field)

// Describes an array to TMA; see async/load.cuh.
struct alignas(64) TensorMap {
  char bytes[128];
};

constexpr int kMaxPatterns = 16, kMaxArrays = 16;

// Members for options that are off are left unset, but `sinks` and `value_scale` have null data.
struct Problem {
  int batch, heads, kv_heads, query_rows, key_rows;
  int sequences_per_batch;
  int has_lengths;  // whether a sequence may be shorter than its rows
  Numbers<float> numbers;
  Sharing key_sharing, value_sharing;  // among batch elements
  Side scale, sequences, bias, slopes, sinks, seeds, page_table, value_scale;
  Side live_queries, live_keys;        // see live.h
  Side example_numbers, head_numbers;  // among all shards, for functions
  Side patterns[kMaxPatterns], arrays[kMaxArrays];

  JF_INLINE i64 head_index(int batch_index, int head) const {
    return i64(batch_index) * heads + head;
  }
  JF_INLINE PageTable pages_of(int example, int page_size) const {
    return {page_table.matrix<int>(example, 0), page_size, key_rows / page_size};
  }
  JF_INLINE const Sequence& sequence(int example) const {
    return static_cast<const Sequence*>(sequences.data)[sequences.entry(example)];
  }
};

// Kept apart because their sum loses the second when scores are huge. Where they are not, `max` may
// be a little less than the largest score. The `log_sum` of an empty row is the lowest float, as
// jax_debug_infs would object to -inf.
struct alignas(8) RowStats {
  float max, log_sum;
};

// What a forward writes in their place with Config::kFindsPeaks, for partial results too. The peak
// is exactly the row's largest visible score, never its sink. It is -inf if the row sees nothing.
struct StatsAndPeak {
  float max, log_sum, peak;
};
template <class Config>
using WrittenStats = Choose<Config::kFindsPeaks, StatsAndPeak, RowStats>;

// The tables below are those of tile_table.cuh.
struct ClassifyParams {
  Side table;
  u32* work_counter;  // or null; it zeroes that, which saves a launch
  int query_shift;    // as in the forward
  u32 words;          // of the whole table
  Problem problem;
};

// Where a split-KV forward finds its work, and keeps its partial results; see pieces.cuh.
struct SplitScratch {
  void *counts, *pieces, *split_queries;
  float* outputs;               // (partials, queries, heads, channels)
  RowStats* stats;              // (partials, queries, heads)
  float* refinements;           // likewise, or null: what turns each row into its fine output
  int queries;                  // the most that a tile has whose keys are split
  int shares;                   // see share.cuh
  int head_section;             // see WorkOrder
  int most_parts, least_tiles;  // of keys, for each tile of queries and in each part
};

struct SplitKeysParams {
  SplitScratch split;
  u32* work_counter;  // or null
  // A part is 1 / first_share of the work that is left over all heads, but at least 1 / least_share
  // of the whole. Without shares, no sequence's parts depend on the others.
  int first_share, least_share;
  int most_queries;  // of a sequence whose keys are split
  Problem problem;
};

struct MergePartsParams {
  Tensor out, remainder;
  RowStats* stats;
  SplitScratch split;
  Problem problem;
};

// The Hopper kernels read their Input through tensor maps, and the portable ones through pointers.
// Only the former use the `bias`, the caches and the `work_counter` here.
template <class Input>
struct ForwardParamsOf {
  Input q, k, v, bias;
  Tensor key_cache, value_cache;    // k and v again, if they are pages
  Tensor key_scales, value_scales;  // of their tokens, if those have any
  Tensor out, remainder;            // see remainder.h
  RowStats* stats;                  // (batch, heads, query rows), or null
  SplitScratch split;
  u32* work_counter;
  Side by_queries;
  int query_shift;  // how far before the first query the first tile starts
  int last_waves;   // of items that are sorted by length over all their heads; see WorkOrder
  Problem problem;
};

// See sm90/backward/divided_items.cuh.
struct DividedItems {
  static constexpr int kWarps = 8;
  float* parts;       // (items, warps, runs, floats of dk and dv)
  u32* arrivals;      // (items, warps)
  int items, first;   // which they are, in the order of all
  int claimed_after;  // so many of the others
};

// Scratch that the kernels of the backward pass share; see backward_scratch.cuh.
struct BackwardScratch {
  void* row_terms;
  float* dq_sums;
  u64* dq_turns;
  float* slope_sums;
  u32* work_counter;
  DividedItems divided;
};

struct Fours {
  float4* start;
  u64 count;
};

struct PrepareParams {
  Tensor out, remainder, d_out;
  const RowStats* stats;
  const float* d_lse;  // (batch, heads, query rows), or null
  Tensor dq;
  Fours dk_sums, dv_sums;  // that several items add to
  BackwardScratch scratch;
  Side by_keys;
  Problem problem;
};

// One tile of one head; see schedule.cuh.
struct WorkItem {
  int head;  // counted over the whole batch
  int rank;  // which of its tiles: 0 should be the one with the most work
};

constexpr u32 kMostRanked = 1024;  // key slots; more than that stay in their order

struct RankKeysParams {
  WorkItem* ranked;
  Side by_keys;
  int parts;  // items for each slot
  Problem problem;
};

template <class Input>
struct BackwardParamsOf {
  Input q, k, v, d_out, bias;
  Tensor dq, dk, dv;
  BackwardScratch scratch;
  void* array_sums[kMaxArrays];  // zeroed; see array_gradients.cuh
  Side by_keys;
  const WorkItem* ranked;   // from rank_keys.cuh, or null
  int group_splits;         // parts into which the query heads of one key head are divided
  int query_splits;         // and into which each head's queries are
  int section, last_waves;  // see WorkOrder
  Problem problem;
};

template <class Input>
struct QueryGradientParamsOf {
  Input q, k, v, d_out, bias;
  Tensor dq;
  BackwardScratch scratch;
  u32* work_counter;
  Side by_queries;
  int query_shift, last_waves;
  Problem problem;
};

struct FinishParams {
  Tensor dq;
  BackwardScratch scratch;
  Tensor dk, dv, dk_sums, dv_sums;  // in the last two, a head's parts take its place
  int parts;
  u32 query_blocks;  // that take dq
  Problem problem;
};

template <class Input>
struct BiasGradientParamsOf {
  Input q, k, v, d_out, bias;
  Side sums;  // (entries, bias heads * splits, rows, cols), each shared by one run of examples
  BackwardScratch scratch;
  u32* work_counter;
  Side by_queries;
  int splits;  // parts into which the tiles that share a bias tile are divided
  Problem problem;
};

namespace sm80 {
using ForwardParams = ForwardParamsOf<Tensor>;
using BackwardParams = BackwardParamsOf<Tensor>;
using QueryGradientParams = QueryGradientParamsOf<Tensor>;
using BiasGradientParams = BiasGradientParamsOf<Tensor>;
}  // namespace sm80

namespace sm90 {
using ForwardParams = ForwardParamsOf<TensorMap>;
using BackwardParams = BackwardParamsOf<TensorMap>;
using QueryGradientParams = QueryGradientParamsOf<TensorMap>;
using BiasGradientParams = BiasGradientParamsOf<TensorMap>;
}  // namespace sm90

}  // namespace jaxflash
