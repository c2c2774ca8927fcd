// Copies by the tensor memory accelerator (TMA), each issued by one thread.
#pragma once

#include "async/pipeline.cuh"
#include "async/tma_tile.cuh"

namespace jaxflash {

// Where a tile starts. Rows outside the array, before or after it, load as zeros.
struct Corner {
  int batch, head, row;
  bool is_read_once = false;  // known when compiling; see evict_first()
};

// The caller tells `full` to expect the bytes of the map's box.
JF_INLINE void start_box(void* to, const TensorMap& map, Corner from, int col, Barrier& full) {
  if (from.is_read_once) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
        "l"(&map), "r"(shared_address(&full)), "r"(col), "r"(from.row), "r"(from.head),
        "r"(from.batch), "l"(evict_first())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
        "l"(&map), "r"(shared_address(&full)), "r"(col), "r"(from.row), "r"(from.head),
        "r"(from.batch)
        : "memory");
  }
}

// Fills such a box in each panel.
template <class Tile>
JF_INLINE void start_load(Tile& to, const TensorMap& map, Corner from, Barrier& full,
                          int first_col = 0, int to_row = 0) {
  JF_UNROLL for (int panel = 0; panel < to.kPanels; ++panel) {
    start_box(to.panels[panel] + to_row * kPanelRowBytes, (&map)[Tile::map_of(panel)], from,
              first_col + Tile::first_col(panel), full);
  }
}

JF_INLINE void start_load(void* to, const void* from, int bytes, Barrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&full))
      : "memory");
}

// Brings a tile into L2 while its place in shared memory is still in use.
template <class Tile>
JF_INLINE void prefetch(const TensorMap& map, Corner from) {
  JF_UNROLL for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(Tile::first_col(panel)), "r"(from.row), "r"(from.head), "r"(from.batch)
                 : "memory");
  }
}

JF_INLINE void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

JF_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace jaxflash
