// Memory would idle for four microseconds while the blocks find their shares and describe their
// first items. So a warp of each brings into L2 the keys with which its share starts, if the
// sequences are equally long. If not, some other block reads them.
//
// Every instruction here adds to that wait. So it has no integer division, and serves only calls
// whose sequences each have their own length and row of the table, and all have the same cache.
#pragma once

#include "async/load.cuh"
#include "core/lengths.cuh"

namespace jaxflash::sm80 {

template <class Config>
class EarlyKeys {
  using Element = const typename Config::Element;
  static constexpr int kRun = 16, kPageSize = Config::kPageSize;
  static constexpr int kRowBytes = Config::kHeadDim * sizeof(Element);
  // Arithmetic bounds 8-bit keys, so this would only delay them.
  static constexpr bool kIsUsed =
      __CUDA_ARCH__ >= 900 && kPageSize % kRun == 0 && sizeof(typename Config::Cached) > 1;

 public:
  JF_INLINE explicit EarlyKeys(const ForwardParams& params) {
    if constexpr (kIsUsed) {
      if (warp_index() == Config::kThreads / 32 - 1) own_run_ = guess(params);
    }
  }

  // By all warps. All at once, they would hold up the loads that the first item waits for.
  JF_INLINE void fetch_more() {
    if constexpr (kIsUsed) {
      if (own_run_ && lane_index() == turn_) prefetch(own_run_, kRun * kRowBytes);
      __syncwarp(), ++turn_;
    }
  }

 private:
  static JF_INLINE Span keys_of(const Problem& problem, int example) {
    if constexpr (kReadsLengths<Config>) {
      const int length = load_global(static_cast<const int*>(problem.sequences.data) + example);
      return {0, lesser(length, problem.page_table.cols * kPageSize)};
    } else {
      const Band band = static_cast<const Sequence*>(problem.sequences.data)[example].band;
      return band.keys_for(band.queries());
    }
  }

  static JF_INLINE void bring_into_l1(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

  // Lane n gets the nth run of keys, or null. It fetches the small operands at once.
  static JF_INLINE const char* guess(const ForwardParams& params) {
    const Problem& problem = params.problem;
    const int examples = problem.batch * problem.sequences_per_batch;
    const auto is_own = [](Sharing x) { return x.outer_examples == 1 & x.inner_entries == 1; };
    const bool is_simple = is_own(problem.sequences.sharing) & is_own(problem.page_table.sharing) &
                           problem.key_sharing.outer_examples >= problem.batch &
                           problem.key_sharing.inner_entries == 1;
    // Where the share ends, counted in sequences. If it nearly has a whole one, none is cut.
    const float each = examples * fast_reciprocal(gridDim.x);
    const float end = (blockIdx.x + 1) * (each > 0.94f ? fmaxf(each, 1.f) : each);
    const int example = end - 0x1p-10f, columns = problem.page_table.cols;
    if (!(is_simple & example < examples & problem.heads == Config::kPackedHeads)) return nullptr;

    const Span keys = keys_of(problem, example);
    const int* const numbers =
        static_cast<const int*>(problem.page_table.data) + i64(example) * columns;
    bring_into_l1(problem.scale.data);
    bring_into_l1(numbers + lesser(8 * lane_index(), columns - 1));
    if (lane_index() == 0 && problem.sequences_per_batch == 1) {
      prefetch(params.q.rows<Element>(example, 0, 0, 0).data,
               problem.query_rows * Config::kPackedHeads * kRowBytes);
    }
    const int taken = lesser(int(keys.size() * (end - example)), keys.size());
    const Span runs = Span{keys.begin, keys.begin + taken}.tiles(kRun);
    const int run = runs.end - 1 - lane_index();
    if (run < runs.begin) return nullptr;
    const PageTable table = {{numbers, 1, columns}, kPageSize, problem.key_rows / kPageSize};
    return static_cast<const char*>(params.k.data) + i64(table.row(run * kRun)) * kRowBytes;
  }

  const char* own_run_ = nullptr;
  int turn_ = 0;
};

}  // namespace jaxflash::sm80
