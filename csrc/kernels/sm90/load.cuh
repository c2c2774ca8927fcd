// Copies by the tensor memory accelerator, each issued by one thread.
#pragma once

#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace jaxflash::sm90 {

// Where a tile of tokens starts. Its rows outside the sequence's length load as zeros, so that
// what they hold cannot reach a product.
//
// The copy engine clips only at the ends of an axis, so the tensor map has two axes with the stride
// of a row: a window as long as one tile, and where that window stands. The window is placed so
// that it ends with the sequence. The map starts one tile early, which keeps its place positive.
struct Corner {
  int batch, head, window, row_in_window;

  // `first` counts within the sequence. It is negative only if the tile ends inside the length.
  template <int kRows>
  static JF_INLINE Corner of(int batch, int head, int start, int length, int first) {
    const int row = first < 0 ? first : kRows - lesser(greater(length - first, 0), kRows);
    return {batch, head, start + first - row + kRows, row};
  }
  template <int kRows>
  static JF_INLINE Corner of_queries(int batch, int head, const Sequence& sequence, int first) {
    return of<kRows>(batch, head, sequence.query_start, sequence.band.query_length, first);
  }
  template <int kRows>
  static JF_INLINE Corner of_keys(int batch, int head, const Sequence& sequence, int first) {
    return of<kRows>(batch, head, sequence.key_start, sequence.band.key_length, first);
  }
};

// The caller tells `full` to expect sizeof(to) bytes.
template <int kRows, int kCols>
JF_INLINE void start_load(PanelTile<kRows, kCols>& to, const TensorMap& map, Corner from,
                          Barrier& full, int first_col = 0) {
  JF_UNROLL for (int panel = 0; panel < to.kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(to.panels[panel])),
        "l"(&map), "r"(shared_address(&full)), "r"(first_col + panel * kPanelCols),
        "r"(from.row_in_window), "r"(from.window), "r"(from.head), "r"(from.batch)
        : "memory");
  }
}

template <class T>
JF_INLINE void start_load(T& to, const T* from, Barrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&to)),
      "l"(from), "n"(sizeof(T)), "r"(shared_address(&full))
      : "memory");
}

// Fills the next stage of a ring that holds nothing else.
template <class Tile, int kStages>
JF_INLINE void load_stage(Tile (&stages)[kStages], Ring<kStages>& ring, u32 use,
                          const TensorMap& map, Corner from) {
  Barrier& full = ring.acquire(use);
  full.arrive_expecting(sizeof(Tile));
  start_load(stages[ring.stage(use)], map, from, full);
}

// Brings a tile into L2 while its place in shared memory is still in use.
template <class Tile>
JF_INLINE void prefetch(const TensorMap& map, Corner from) {
  JF_UNROLL for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
        "r"(panel * kPanelCols), "r"(from.row_in_window), "r"(from.window), "r"(from.head),
        "r"(from.batch)
        : "memory");
  }
}

JF_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace jaxflash::sm90
