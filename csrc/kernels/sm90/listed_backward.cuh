// Hopper backward pass for lists of single keys. A block keeps up to 64 heads of one query, with
// their dq, and gathers that query's keys.
//
//   group 0    scores = q k^T, and then probs and d_scores
//   group 1    d_probs = d_out v^T
//   both       dq += d_scores k      dk^T = q^T d_scores      dv^T = d_out^T probs
//
// The groups divide the last line by slabs of 64 channels. They add each key's gradients to float32
// sums in global memory. A first sweep over the keys finds delta, so the forward need keep no
// remainder.
//
// All threads load, one step ahead, and they meet at one barrier.
#pragma once

#include "core/store.cuh"
#include "math/row_rounding.cuh"
#include "sm90/listed/step.cuh"
#include "sm90/listed/sweeps.cuh"

namespace jaxflash::sm90 {

struct ListedBackwardParams {
  Tensor q, k, v, d_out, dq;
  Tensor sums;  // zeroed. A row has a key's slabs, in the order of add_slabs().
  const RowStats* stats;
  const float* d_lse;  // or null
  Lead* leads;
  Side keys, counts;  // each query's visible keys, and how many those are
  Problem problem;
};

template <class Config>
struct ListedShared {
  static constexpr int kKeys = Config::kTileKv, kKeyPanels = ceil_div(Config::kHeadDim, kPanelCols);
  static constexpr int kValuePanels = ceil_div(Config::kValueDim, kPanelCols);
  static constexpr int kFirstValuePanel = Config::kIsLatent ? 0 : kKeyPanels;
  static constexpr int kSlabs = greater(kKeyPanels, kFirstValuePanel + kValuePanels);

  PanelTile<64, Config::kHeadDim> q;
  PanelTile<64, Config::kValueDim> d_out;
  PanelTile<kKeys, kSlabs * kPanelCols> stages[2];
  MatrixTile<typename Config::Element, 64, kKeys> probs, d_scores;
  // A warp's rows take the same bytes in both.
  union {
    float4 d_probs[kGroupWarps][kKeys / 8][32];
    MatrixTile<typename Config::Element, 64, 2 * kKeys> rests;  // what rounding took from d_scores
  };
  int keys[2][kKeys];  // of each stage, and -1 past the list's end
  Lead joined[2];
  alignas(4) bool is_peaked[kGroupWarps];

  JF_INLINE bool any_is_peaked() const { return *reinterpret_cast<const u32*>(is_peaked); }
};

template <class Config, int kGroup>
class ListedGroup {
  using Element = typename Config::Element;
  using Shared = ListedShared<Config>;
  using Raw = const unsigned short;
  static constexpr int kKeys = Shared::kKeys, kThreads = Config::kThreads;
  using Tile = Fragment<kKeys>;
  using Walk = Sweeps<Config, kGroup == 1>;  // since the scores wait for the other
  using Step = ListedStep<Config, false, kKeys>;
  static_assert(kThreads == 2 * kGroupThreads && kKeys == kThreads / 8);
  static constexpr int kFirstPanel = kGroup * (Shared::kKeyPanels / 2);
  static constexpr int kPanels = (Shared::kKeyPanels + kGroup) / 2;

 public:
  JF_INLINE explicit ListedGroup(const ListedBackwardParams& params)
      : params_(params), shared_(shared_storage<Config, Shared>()) {
    const Problem& problem = params.problem;
    const u32 group = u32(problem.heads) / problem.kv_heads;
    const u32 packs = ceil_div(int(group), Config::kTileQ);
    const u32 pack = blockIdx.x % packs, row = blockIdx.x / packs;
    const u32 matrix = row / problem.query_rows;
    query_ = row % problem.query_rows;
    batch_ = matrix / problem.kv_heads, kv_head_ = matrix % problem.kv_heads;
    first_head_ = kv_head_ * group + pack * Config::kTileQ;
    heads_ = lesser(int(group - pack * Config::kTileQ), Config::kTileQ);
    list_ = params.keys.matrix<int>(batch_, kv_head_).row(query_);
    count_ = uniform(params.counts.matrix<int>(batch_, kv_head_).at(query_, 0));
    scale_ = problem.scale.scalar<float>(batch_, 0);
    sums_ = params.sums.rows<float>(batch_, kv_head_, 0, 1).data;
    row_bytes_ = sizeof(float) * params.sums.row_stride;
  }

  JF_INLINE void run() {
    Walk sweeps = {params_.leads, shared_.joined, count_};
    const int tiles = sweeps.tiles;
    if (tiles > 0) {
      sweeps.begin([&] { start_rows(); });
      start_keys(0, own_key(sweeps, 0)), next_key_ = own_key(sweeps, 1);
    }
    if constexpr (kGroup == 0) load_terms();

    if (tiles > 0) find_deltas(sweeps);

    Fragment<kPanelCols> dq[greater(kPanels, 1)];
    JF_UNROLL for (int n = 0; n < kPanels; ++n)
      dq[n].clear();
#pragma unroll 1
    for (int step = tiles; step < 2 * tiles; ++step) {
      begin_step(sweeps, step);
      share_scores(own_rows().summed_along_columns(), sweeps, step,
                   [&](Step& gradient, Tile& probs, Tile& d_probs) {
                     gradient.find_gradients(d_probs, probs, terms_);
                     hand_over(probs, d_probs);
                   });
      int keys[kKeys / 4];  // of the thread's columns
      JF_UNROLL for (int n = 0; n < kKeys / 4; ++n)
        keys[n] = shared_.keys[step % 2][Tile::col(n / 2 * 4 + n % 2)];
      const bool is_peaked = uniform(shared_.any_is_peaked());
      meet<kThreads>(0);
      if constexpr (kPanels > 0) {
        add_to_dq(dq, shared_.d_scores, step);
        if (is_peaked) add_to_dq(dq, shared_.rests, step);
      }
      add_slabs<2 * kGroup>(keys, sweeps.keys_left(step) >= kKeys);
    }

    const auto rows = of_heads<typename Config::QueryGradient>(params_.dq);
    JF_UNROLL for (int n = 0; n < kPanels; ++n) {
      const int first = (kFirstPanel + n) * kPanelCols;
      if (Config::kAppliesScale && tiles > 0) dq[n].scale(scale_);
      store_tokens(dq[n], rows.from_channel(first), first_row(), Config::kHeadDim - first);
    }
  }

 private:
  static JF_INLINE int first_row() { return warp_index() % kGroupWarps * 16; }

  template <class T>
  JF_INLINE Rows<T> of_heads(const Tensor& tensor) const {
    return {tensor.rows<T>(batch_, first_head_, query_, 1).data, tensor.head_stride, heads_};
  }

  JF_INLINE void start_rows() const {
    JF_UNROLL for (int first = 0; first < 64; first += kThreads / 8) {
      const int row = first + threadIdx.x / 8, head = row < heads_ ? row : 0;
      start_row<Config::kHeadDim>(shared_.q, row, 0, of_heads<Raw>(params_.q).at(head, 0),
                                  row < heads_);
      start_row<Config::kValueDim>(shared_.d_out, row, 0, of_heads<Raw>(params_.d_out).at(head, 0),
                                   row < heads_);
    }
  }

  JF_INLINE void load_terms() {
    RowStats stats[2];
    PerRow d_lse = 0.f;
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = first_row() + Tile::row_of_half(r);
      const Problem& problem = params_.problem;
      const i64 at = problem.head_index(batch_, first_head_ + row) * problem.query_rows + query_;
      stats[r] = row < heads_ ? params_.stats[at] : RowStats{0.f, kLowest};
      if (row < heads_ && params_.d_lse) d_lse[r] = params_.d_lse[at];
    }
    terms_ = TermsOfRows::of<Element>(stats, d_lse);
  }

  JF_INLINE PerRow sinks() const {
    PerRow own;
    JF_UNROLL for (int r = 0; r < 2; ++r)
      own[r] = sink_of(params_.problem, batch_, first_head_ + first_row() + Tile::row_of_half(r));
    return own;
  }

  // The key of this step that the thread helps to load.
  JF_INLINE int own_key(const Walk& sweeps, int step) const {
    const int place = count_ - sweeps.keys_left(step) + threadIdx.x / 8;
    return place < count_ ? load_global(list_ + place) : -1;
  }

  JF_INLINE void start_keys(int stage, int key) const {
    const Problem& problem = params_.problem;
    const int row = threadIdx.x / 8;
    const auto token = [&](const Tensor& tensor, Sharing sharing) {
      return tensor.rows<Raw>(sharing.entry(batch_), kv_head_, greater(key, 0), 1).data;
    };
    auto& to = shared_.stages[stage];
    start_row<Config::kHeadDim>(to, row, 0, token(params_.k, problem.key_sharing), key >= 0);
    if constexpr (!Config::kIsLatent) {
      start_row<Config::kValueDim>(to, row, Shared::kFirstValuePanel,
                                   token(params_.v, problem.value_sharing), key >= 0);
    }
    if (threadIdx.x % 8 == 0) shared_.keys[stage][row] = key;
  }

  JF_INLINE void begin_step(Walk& sweeps, int step) {
    await_own_copies();
    fence_for_async_reads();
    meet<kThreads>(0);
    if (step + 1 < 2 * sweeps.tiles) start_keys((step + 1) % 2, next_key_);
    sweeps.begin_step(step);
    next_key_ = own_key(sweeps, step + 2);
  }

  JF_INLINE const auto& own_rows() const {
    if constexpr (kGroup == 0) {
      return shared_.q;
    } else {
      return shared_.d_out;
    }
  }

  // Shared memory bounds the products, so the rows take the registers that dq will have.
  JF_INLINE void find_deltas(Walk& sweeps) {
    PackedFragment<Element, 16 * ceil_div(kGroup == 0 ? Config::kHeadDim : Config::kValueDim, 16)>
        rows;
    DeltaSums deltas;
    begin_step(sweeps, 0);
    const int lane = lane_index();
    JF_UNROLL for (int n = 0; n < rows.kSize / 4; ++n) {
      const char* const own =
          own_rows().at(first_row() / 8 + lane / 8 % 2, lane % 8, 32 * n, lane / 16 * 16);
      load_matrices<false>(rows.x + 4 * n, shared_address(own));
    }
#pragma unroll 1
    for (int step = 0; step < sweeps.tiles; ++step) {
      if (step > 0) begin_step(sweeps, step);
      share_scores(rows, sweeps, step,
                   [&](Step&, Tile& probs, Tile& d_probs) { deltas.add(probs, d_probs); });
    }
    if constexpr (kGroup == 0) deltas.subtract_from(terms_, sinks());
  }

  // Group 0 calls use(gradient step, probs, d_probs).
  template <class OwnRows, class Use>
  JF_INLINE void share_scores(OwnRows&& rows, const Walk& sweeps, int step, Use use) {
    const auto& stage = shared_.stages[step % 2];
    auto& exchanged = shared_.d_probs[warp_index() % kGroupWarps];
    Tile probs, d_probs;
    if constexpr (kGroup == 1) {
      start_product<Config::kValueDim, kOverwrite>(
          d_probs, rows, stage.summed_along_columns(0, Shared::kFirstValuePanel));
      await_products<0>(d_probs);
      JF_UNROLL for (int n = 0; n < kKeys / 8; ++n)
        exchanged[n][lane_index()] = d_probs.four(4 * n);
      meet<kThreads>(0);
      sweeps.count_step(step);
    } else {
      start_product<Config::kHeadDim, kOverwrite>(probs, rows, stage.summed_along_columns());
      const int left = sweeps.keys_left(step);
      Step gradient(params_.problem, scale_, left < kKeys, [&] {
        const u32 bits = FragmentBits::columns_below(left);
        return FragmentBits{bits, bits};
      });
      await_products<0>(probs);
      gradient.find_probabilities(probs, terms_);
      if (step >= sweeps.tiles) note_peak(probs);
      meet<kThreads>(0);
      d_probs.clear();
      JF_UNROLL for (int n = 0; n < kKeys / 8; ++n)
        d_probs.add_four(4 * n, exchanged[n][lane_index()]);
      use(gradient, probs, d_probs);
    }
  }

  JF_INLINE void note_peak(const Tile& probs) const {
    const bool is_peaked = has_peak(probs);
    if (lane_index() == 0) shared_.is_peaked[warp_index()] = is_peaked;
  }

  JF_INLINE void hand_over(const Tile& probs, Tile& d_scores) const {
    PackedFragment<Element, kKeys> packed;
    packed.pack(probs), shared_.probs.store(packed, first_row(), 0);
    packed.pack(d_scores), shared_.d_scores.store(packed, first_row(), 0);
    if (uniform(shared_.any_is_peaked())) {
      d_scores = rounding_rests(d_scores, packed);
      __syncwarp();
      packed.pack(d_scores), shared_.rests.store(packed, first_row(), 0);
    }
    fence_for_async_reads();
  }

  template <class Sums, class Left>
  JF_INLINE void add_to_dq(Sums& dq, const Left& d_scores, int step) const {
    begin_products(dq);
    JF_UNROLL for (int n = 0; n < kPanels; ++n) {
      issue_product<kKeys, kAdd>(dq[n], d_scores.summed_along_columns(0),
                                 shared_.stages[step % 2].summed_along_rows(kFirstPanel + n));
    }
    commit_products();
    await_products<0>(dq);
  }

  // Their rows are channels, and their columns are keys.
  template <int kFirst, int kCount>
  JF_INLINE void find_slabs(Tile (&sums)[kCount]) const {
    constexpr int kWithKeys = lesser(Shared::kKeyPanels - kFirst, kCount);
    if constexpr (kWithKeys > 0) {
      begin_products();
      JF_UNROLL for (int n = 0; n < kWithKeys; ++n)
        issue_product<Config::kTileQ, kOverwrite>(sums[n], shared_.q.summed_along_rows(kFirst + n),
                                                  shared_.d_scores.summed_along_rows());
      commit_products();
      await_products<0>();
      JF_UNROLL for (int n = 0; n < kWithKeys; ++n)
        pin(sums[n]), sums[n].scale(scale_), pin(sums[n]);
    }
    begin_products();
    JF_UNROLL for (int n = 0; n < kCount; ++n) {
      const int panel = kFirst + n - Shared::kFirstValuePanel;
      if (panel < 0 || panel >= Shared::kValuePanels) continue;
      const auto d_out = shared_.d_out.summed_along_rows(panel);
      const auto probs = shared_.probs.summed_along_rows();
      n < kWithKeys ? issue_product<Config::kTileQ, kAdd>(sums[n], d_out, probs)
                    : issue_product<Config::kTileQ, kOverwrite>(sums[n], d_out, probs);
    }
    commit_products();
    await_products<0>(sums);
  }

  // The groups take pairs of slabs in turn. A thread puts its channels of a pair side by side, so
  // that eight lanes add to one whole line of a key.
  template <int kSlab>
  JF_INLINE void add_slabs(const int (&keys)[kKeys / 4], bool is_full) const {
    if constexpr (kSlab < Shared::kSlabs) {
      constexpr bool kIsPair = kSlab + 1 < Shared::kSlabs;
      Tile slabs[1 + kIsPair];
      find_slabs<kSlab>(slabs);
      const Tile &first = slabs[0], &second = slabs[kIsPair];
      const int channel = kSlab * kPanelCols + threadIdx.x % kGroupThreads / 4 * (kIsPair ? 4 : 2);
      const auto add = [&](int n) {
        const int i = n / 2 * 4 + n % 2;
        void* const to = reinterpret_cast<char*>(sums_ + channel) + u64(u32(keys[n])) * row_bytes_;
        if constexpr (kIsPair) {
          add_to_global(static_cast<float4*>(to),
                        {first[i], first[i + 2], second[i], second[i + 2]});
        } else {
          add_to_global(static_cast<float2*>(to), {first[i], first[i + 2]});
        }
      };
      if (is_full) {
        JF_UNROLL for (int n = 0; n < kKeys / 4; ++n)
          add(n);
      } else {
        JF_UNROLL for (int n = 0; n < kKeys / 4; ++n) {
          if (keys[n] >= 0) add(n);
        }
        __syncwarp();
      }
      add_slabs<kSlab + 4>(keys, is_full);
    }
  }

  const ListedBackwardParams& params_;
  Shared& shared_;
  const int* list_;
  int batch_, query_, kv_head_, first_head_, heads_, count_, next_key_;
  float scale_, *sums_;
  u32 row_bytes_;  // of the sums
  TermsOfRows terms_;
};

template <class Config>
JF_INLINE void listed_backward(const ListedBackwardParams& params) {
  uniform(warp_index()) < kGroupWarps ? ListedGroup<Config, 0>(params).run()
                                      : ListedGroup<Config, 1>(params).run();
}

}  // namespace jaxflash::sm90
