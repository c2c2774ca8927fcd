// The layout of the backward pass's scratch. Everything is stored by head and query slot.
#pragma once

#include "math/row_terms.cuh"
#include "math/score.cuh"
#include "work/slots.cuh"

namespace jaxflash {

template <class Config>
struct QueryTileScratch {
  static constexpr int kChannelBlocks = ceil_div(Config::kHeadDim, 16);
  static constexpr int kSumFloats = 16 * kChannelBlocks * Config::kSlotRows;
  static constexpr int kSlopeSums = 8;  // one for each warp that adds to them
  using Terms = Choose<requires { Config::kMovesScores; }, MovingTerms<Config::kSlotRows>,
                       RowTerms<Config::kSlotRows>>;
  static_assert(sizeof(Terms) == 4 * Config::kTermFloats && kSumFloats == Config::kSumFloats &&
                kSlopeSums == Config::kSlopeSums);

  const BackwardScratch& scratch;
  u32 index;  // the host limits the number of slots

  static JF_INLINE u32 index_of(const Problem& problem, int batch, int head, int slot) {
    const u32 slots = Slots<kQueries, Config::kSlotRows>{problem}.count();
    return (batch * problem.heads + head) * slots + slot;
  }

  JF_INLINE Terms* terms() const { return static_cast<Terms*>(scratch.row_terms) + index; }
  JF_INLINE u64* turn() const { return scratch.dq_turns + index; }
  JF_INLINE float* slope_sums() const { return scratch.slope_sums + i64(index) * kSlopeSums; }
  JF_INLINE float* sums() const { return scratch.dq_sums + i64(index) * kSumFloats; }

  JF_INLINE void add_slope_sum(float sum, int warp) const {
    if (lane_index() == 0) atomicAdd(slope_sums() + warp, sum);
  }
};

// The scratch of a warp's 16 queries, for kernels with tiles of another size. A warp wholly past
// its sequence reads the sequence's last terms, and its results are never written.
template <class Config>
struct WarpScratch {
  static constexpr int kRows = Config::kSlotRows;
  QueryTileScratch<Config> tile;
  int first_row;
  bool exists;

  JF_INLINE WarpScratch(const BackwardScratch& scratch, const Problem& problem, int batch,
                        const ExampleValues& example, int head, int first_query)
      : tile{scratch},
        first_row(u32(first_query) % kRows),
        exists(first_query < example.sequence.query_rows) {
    const Sequence& sequence = example.sequence;
    const int first_slot =
        Slots<kQueries, kRows>{problem}.first_of(batch, example.example, sequence.query_start);
    const int own_tile = u32(lesser(first_query, sequence.query_rows - 1)) / kRows;
    tile.index = tile.index_of(problem, batch, head, first_slot + own_tile);
  }

  JF_INLINE TermsOfRows terms() const { return {*tile.terms(), first_row}; }
  JF_INLINE void write_slope_sum(float sum) const {
    if (exists && lane_index() == 0) tile.slope_sums()[first_row / 16] = sum;
  }
};

// For kernels with one block for each query slot of each head. They run backwards, because the
// main kernel ends on the last heads and starts on the first, which are then still in L2.
template <class Config>
struct BlockSlot {
  using Tiles = Slots<kQueries, Config::kSlotRows>;
  int batch, head, slot;
  SlotOwner owner;

  JF_INLINE explicit BlockSlot(const Problem& problem, u32 blocks = gridDim.x) {
    const Tiles slots = {problem};
    const u32 index = blocks - 1 - blockIdx.x, row = index / problem.heads;
    batch = row / slots.count(), head = index % problem.heads, slot = row % slots.count();
    owner = slots.owner_by_warp(batch, slot);
  }

  JF_INLINE bool is_used() const { return Tiles::is_used(owner); }
  JF_INLINE int first_query() const { return owner.tile * Config::kSlotRows; }
  // The main kernel never visits such a tile.
  JF_INLINE bool is_padding(const Problem& problem) const {
    return problem.has_lengths &&
           first_query() >= problem.sequence(owner.example).band.query_length;
  }

  template <class T>
  JF_INLINE Rows<T> rows(const Tensor& tensor) const {
    return tensor.rows<T>(batch, head, owner.start, owner.rows);
  }
  JF_INLINE QueryTileScratch<Config> in(const BackwardScratch& scratch,
                                        const Problem& problem) const {
    return {scratch, QueryTileScratch<Config>::index_of(problem, batch, head, slot)};
  }
};

}  // namespace jaxflash
