// Hopper backward pass for lists of blocks. A block of threads keeps 64 keys, with their dk and dv,
// and gathers the queries that list them. So a tile is full, however few heads share a list.
//
//   scores^T = k q^T          d_probs^T = v d_out^T
//   dv += probs^T d_out       dk += d_scores^T q        dq = d_scores k
//
// A pair is a query and 64 keys that it lists. The pairs of each window of queries are sorted by
// their keys, and a block takes a run of them. That divides popular keys among blocks, and keeps a
// window's rows in L2. All three gradients are added to float32 sums in global memory.
//
// A block is one warpgroup, which loads for itself. Two share a multiprocessor and overlap.
#pragma once

#include "semantics/live.h"
#include "sm90/listed/step.cuh"

namespace jaxflash::sm90 {

struct ListedBlockParams {
  Tensor q, k, v, d_out;
  float *dq_sums, *dk_sums, *dv_sums;  // zeroed and unscaled; see BandedSums
  Side pairs;  // a row for each window: key block * window + query, and then kNoPair
  Side terms;  // for each run of heads, a row for each query: each head's stats and -delta
  int window;
  Problem problem;
};

constexpr int kNoPair = 0x7fffffff;

// Sums of rows, in bands of kBand. A band has 16 channels of all its rows side by side, in the
// order in which threads hold them, so that a warp adds to whole lines.
template <int kChannels, int kBand>
struct BandedSums {
  static constexpr int kGroups = ceil_div(kChannels, 16), kBandFloats = kGroups * kBand * 16;
  float* own[2];  // of the thread's rows, or null

  JF_INLINE void place(int r, float* bands, i64 band, int row) {
    own[r] = bands + band * kBandFloats + row * 16 + lane_index() % 4 * 4;
  }
  template <int kCols>
  JF_INLINE void add(const Fragment<kCols>& tile, int first_group = 0) const {
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      if (!own[r]) continue;
      JF_UNROLL for (int n = 0; n < lesser(kCols / 16, kGroups - first_group); ++n) {
        const int i = 8 * n + 2 * r;
        add_to_global(reinterpret_cast<float4*>(own[r] + (first_group + n) * kBand * 16),
                      float4{tile[i], tile[i + 1], tile[i + 4], tile[i + 5]});
      }
    }
    __syncwarp();
  }
};

template <class Config>
struct ListedBlockShared {
  struct Rows {
    RowTerms<64> terms;
    float4 loaded[64];
    Span seen[64];
    int queries[64];  // -1 past the step's pairs
  };
  PanelTile<64, Config::kHeadDim> k, q[2];
  PanelTile<64, Config::kValueDim> v, d_out[2];
  MatrixTile<typename Config::Element, 64, 64> d_scores;
  Rows rows[2];
  int pairs[Config::kRunPairs + 64];
};

template <class Config>
class ListedBlock {
  using Element = typename Config::Element;
  using Shared = ListedBlockShared<Config>;
  using Raw = const unsigned short;
  using Tile = Fragment<64>;
  static constexpr int kHeadDim = Config::kHeadDim, kValueDim = Config::kValueDim;
  static constexpr int kHeads = Config::kPairHeads, kPairs = 64 / kHeads, kRun = Config::kRunPairs;
  static_assert(Config::kThreads == kGroupThreads && kHeads * kPairs == 64 && kHeadDim <= 128);

  // Up to a tile of the run's pairs, which have the same keys.
  struct Step {
    int first, count, first_key;
  };

 public:
  JF_INLINE explicit ListedBlock(const ListedBlockParams& params)
      : params_(params), problem_(params.problem), shared_(shared_storage<Config, Shared>()) {
    const u32 runs = ceil_div(params.pairs.cols, kRun), packs = u32(problem_.heads) / kHeads;
    const u32 line = blockIdx.x / runs, matrix = line / params.pairs.rows;
    const int window = line % params.pairs.rows, first = blockIdx.x % runs * kRun;
    batch_ = matrix / packs, pack_ = matrix % packs, first_query_ = window * params.window;
    kv_head_ = pack_ * kHeads / (u32(problem_.heads) / problem_.kv_heads);
    const int* const pairs = params.pairs.matrix<int>(batch_, kv_head_).row(window) + first;
    const int count = lesser(params.pairs.cols - first, kRun);
    for (int i = threadIdx.x; i < kRun + 64; i += kGroupThreads)
      shared_.pairs[i] = i < count ? pairs[i] : kNoPair;
    __syncthreads();
  }

  JF_INLINE void run() {
    Step step = step_at(0);
    if (step.count == 0) return;
    start_keys(step), start_queries(step, 0);
    dk_.clear(), dv_.clear();
#pragma unroll 1
    for (int stage = 0; step.count > 0; stage ^= 1) {
      await_own_copies();
      const bool cuts_own_row = threadIdx.x < 64 && describe_row(step, shared_.rows[stage]);
      fence_for_async_reads();
      const bool is_cut = __syncthreads_or(cuts_own_row);
      const Step next = step_at(step.first + step.count);
      if (next.count > 0) start_queries(next, stage ^ 1);
      compute(step, stage, is_cut);
      if (next.count == 0 || next.first_key != step.first_key) {
        __syncthreads();
        if (next.count > 0) start_keys(next);
        add_keys<kHeadDim>(dk_, params_.dk_sums, step),
            add_keys<kValueDim>(dv_, params_.dv_sums, step);
      }
      step = next;
    }
  }

 private:
  JF_INLINE int block_of(int place) const {
    return shared_.pairs[place] >> (__ffs(params_.window) - 1);
  }
  JF_INLINE int query_of(Step step, int row) const {
    const int pair = row / kHeads;
    const int query = first_query_ + (shared_.pairs[step.first + pair] & params_.window - 1);
    return pair < step.count ? query : -1;
  }

  JF_INLINE Step step_at(int first) const {
    const int block = block_of(first);
    int count = 0;
    JF_UNROLL for (int n = 0; n < kPairs; n += 32) {
      const int pair = n + lane_index();
      count += __popc(__ballot_sync(kAllLanes, pair < kPairs && block_of(first + pair) == block));
    }
    const bool exists = shared_.pairs[first] != kNoPair;
    return {first, uniform(exists ? count : 0), uniform(exists ? 64 * block : 0)};
  }

  JF_INLINE void start_keys(Step step) const {
    const int length = problem_.sequence(batch_).band.key_length;
    const auto keys = params_.k.rows<Raw>(problem_.key_sharing.entry(batch_), kv_head_, 0, length);
    const auto values =
        params_.v.rows<Raw>(problem_.value_sharing.entry(batch_), kv_head_, 0, length);
    const LiveKeys<Config> live = {
        Config::kHasDeadKeys ? problem_.live_keys.matrix<u32>(batch_, 0).data : nullptr, 0};
    JF_UNROLL for (int first = 0; first < 64; first += kGroupThreads / 8) {
      const int row = first + threadIdx.x / 8, key = step.first_key + row;
      const bool exists = keys.has(key) && live.has(key);
      start_row<kHeadDim>(shared_.k, row, 0, keys.at(exists ? key : 0, 0), exists);
      start_row<kValueDim>(shared_.v, row, 0, values.at(exists ? key : 0, 0), exists);
    }
  }

  JF_INLINE void start_queries(Step step, int stage) const {
    JF_UNROLL for (int first = 0; first < 64; first += kGroupThreads / 8) {
      const int row = first + threadIdx.x / 8, query = query_of(step, row);
      const auto token = [&](const Tensor& tensor) {
        return tensor.rows<Raw>(batch_, pack_ * kHeads + row % kHeads, greater(query, 0), 1).data;
      };
      start_row<kHeadDim>(shared_.q[stage], row, 0, token(params_.q), query >= 0);
      start_row<kValueDim>(shared_.d_out[stage], row, 0, token(params_.d_out), query >= 0);
    }
    if (const int row = threadIdx.x; row < 64) {
      const int query = query_of(step, row);
      const float* const terms = params_.terms.matrix<float>(batch_, pack_).row(greater(query, 0));
      start_copy(shared_address(&shared_.rows[stage].loaded[row]), terms + row % kHeads * 4);
    }
  }

  JF_INLINE auto pattern() const {
    return pattern_of<Config>(problem_, problem_.patterns, batch_, 0, {});
  }

  // By the thread that loaded the row's terms. Returns whether any of the keys is hidden from it.
  JF_INLINE bool describe_row(Step step, typename Shared::Rows& rows) const {
    const int row = threadIdx.x, query = query_of(step, row);
    const float4 loaded = rows.loaded[row];
    const RowSoftmax<Element> own = {{loaded.x, query < 0 ? kLowest : loaded.y}};
    rows.terms.offset[row] = own.offset(true), rows.terms.max[row] = own.bound();
    rows.terms.minus_delta[row] = own.is_empty() ? 0.f : loaded.z;
    const Span queries = {query, query + 1}, keys = {step.first_key, step.first_key + 64};
    const Span seen = problem_.sequence(batch_).band.keys_for(queries).overlap(keys);
    rows.queries[row] = query, rows.seen[row] = seen;
    return query >= 0 && (seen.size() < 64 || !pattern().coverage(queries, keys).all);
  }

  JF_INLINE FragmentBits visible_bits(Step step, const typename Shared::Rows& rows) const {
    FragmentBits bits = {};
    const auto own_pattern = pattern();
    // Rolled, the loop spares the registers of dk and dv.
#pragma unroll 1
    for (int first = 0; first < 64; first += 8) {
      FragmentBits own = {};
      JF_UNROLL for (int i = 0; i < 4; ++i) {
        const int key = step.first_key + 16 * warp_index() + Tile::row(i);
        const int row = first + Tile::col(i);
        own.set(i, rows.seen[row].has(key) && own_pattern.visible(rows.queries[row], key));
      }
      JF_UNROLL for (int r = 0; r < 2; ++r)
        bits.rows[r] |= own.rows[r] << first / 8;
    }
    return bits;
  }

  JF_INLINE void compute(Step step, int stage, bool is_cut) {
    const auto& rows = shared_.rows[stage];
    const float scale = problem_.scale.scalar<float>(batch_, 0);
    ListedStep<Config, true, 64> gradient(problem_, scale, is_cut,
                                          [&] { return visible_bits(step, rows); });
    const TermsOfColumns<64> terms = {rows.terms, 0, true};
    Tile scores, d_scores;
    start_product<kHeadDim, kOverwrite>(scores, shared_.k.summed_along_columns(),
                                        shared_.q[stage].summed_along_columns());
    start_product<kValueDim, kOverwrite>(d_scores, shared_.v.summed_along_columns(),
                                         shared_.d_out[stage].summed_along_columns());
    await_products<1>(scores);
    gradient.find_probabilities(scores, terms);
    pin(scores);
    await_products<0>(d_scores);
    gradient.find_gradients(d_scores, scores, terms);

    PackedFragment<Element, 64> probs, packed;
    probs.pack(scores), packed.pack(d_scores);
    shared_.d_scores.store(packed, 16 * warp_index(), 0);
    fence_for_async_reads();
    start_product<64, kAdd>(dv_, probs, shared_.d_out[stage].summed_along_rows());
    start_product<64, kAdd>(dk_, packed, shared_.q[stage].summed_along_rows());
    __syncthreads();

    Tile dq[2];
    const auto start_dq = [&](int panel) {
      start_product<64, kOverwrite>(dq[panel], shared_.d_scores.summed_along_rows(),
                                    shared_.k.summed_along_rows(panel));
    };
    start_dq(0);
    await_products<0>(dv_, dk_, probs, packed, dq[0]);
    if constexpr (kHeadDim > kPanelCols) start_dq(1);
    const auto sums = query_sums(rows);
    sums.add(dq[0]);
    if constexpr (kHeadDim > kPanelCols) await_products<0>(dq[1]), sums.add(dq[1], 4);
  }

  JF_INLINE auto query_sums(const typename Shared::Rows& rows) const {
    BandedSums<kHeadDim, kHeads> sums;
    const i64 first = (i64(batch_) * (problem_.heads / kHeads) + pack_) * problem_.query_rows;
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp_index() + Tile::row_of_half(r), query = rows.queries[row];
      sums.place(r, params_.dq_sums, first + query, row % kHeads);
      if (query < 0) sums.own[r] = nullptr;
    }
    return sums;
  }

  // The sums have whole blocks of keys.
  template <int kChannels, int kCols>
  JF_INLINE void add_keys(Fragment<kCols>& gradient, float* all, Step step) const {
    BandedSums<kChannels, 8> sums;
    const i64 matrix = i64(batch_) * problem_.kv_heads + kv_head_;
    const i64 first = matrix * 8 * ceil_div(problem_.key_rows, 64) + step.first_key / 8;
    JF_UNROLL for (int r = 0; r < 2; ++r)
      sums.place(r, all, first + 2 * warp_index() + r, Tile::row_of_half(0));
    sums.add(gradient);
    gradient.clear();
  }

  const ListedBlockParams& params_;
  const Problem& problem_;
  Shared& shared_;
  int batch_, pack_, kv_head_, first_query_;
  Fragment<16 * ceil_div(kHeadDim, 16)> dk_;
  Fragment<16 * ceil_div(kValueDim, 16)> dv_;
};

template <class Config>
JF_INLINE void listed_block_backward(const ListedBlockParams& params) {
  ListedBlock<Config>(params).run();
}

}  // namespace jaxflash::sm90
