// The order in which blocks take work. One item is one tile of one head.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

// Heads go by in sections, and within a section rank 0 of every head comes first. Small sections
// keep the operands in L2, and large ones start a head's tiles further apart. The last one holds at
// least `last_items`, so that the launch ends on short ones.
struct WorkOrder {
  u32 heads, tiles;
  u32 last_items;
  u32 section = 1;     // heads in a section
  u32 late_tiles = 0;  // the last ranks, which come after all sections

  JF_INLINE u32 size() const { return heads * tiles; }

  JF_INLINE WorkItem operator[](u32 index) const {
    const u32 ranks = tiles - late_tiles;
    if (late_tiles > 0 && index >= heads * ranks) return {int(index % heads), int(index / heads)};
    const u32 large = max((last_items + ranks - 1) / ranks, section);
    const u32 last_start = heads > large ? heads - large : 0;
    const u32 slot = index / ranks;
    const u32 start = slot >= last_start ? last_start : slot - slot % section;
    const u32 width = slot >= last_start ? heads - last_start : min(section, last_start - start);
    const u32 within = index - start * ranks;
    return {int(start + within % width), int(within / width)};
  }
};

// Items are claimed in order, by running blocks only. So waiting for an earlier item is safe, and
// a block that starts late, because another kernel holds its multiprocessor, delays nothing.
JF_INLINE u32 claim(u32* zeroed_counter) { return atomicAdd(zeroed_counter, 1); }

// A counter whose order leaves out some unused slots; see spare_slots.cuh.
struct SkippingCounter {
  u32 count;
  Span spare;
};

// For kernels in which no item waits for another. Zeroing a counter takes a launch of its own, so a
// call of a few waves has none, and nor has one with a block for every item. Each wave then runs
// the other way, so that a block whose last item was long gets a short one.
JF_INLINE u32 fixed_item(u32 wave) {
  return wave * gridDim.x + (wave % 2 ? gridDim.x + ~blockIdx.x : blockIdx.x);
}

}  // namespace jaxflash
