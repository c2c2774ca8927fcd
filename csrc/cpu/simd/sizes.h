// How much of a call one thread's work space holds at once.
#pragma once

#include "cpu/simd/target.h"

namespace jaxflash::cpu {
namespace {

class WorkSizes {
 protected:
  WorkSizes(const Inputs& inputs, int most_block_rows)
      : key_channels_(inputs.key.channels),
        value_channels_(inputs.value.channels),
        block_rows_(
            std::min<int64_t>(inputs.shape.rows(inputs.shape.query_length), most_block_rows)),
        tile_rows_(lesser(block_rows_, kTileRows)),
        // A sequence that repeats pages may be longer than the cache.
        tile_keys_(inputs.shape.page_size ? kTileKeys
                                          : lesser(inputs.shape.key_length, kTileKeys)) {}

  const int key_channels_, value_channels_, block_rows_, tile_rows_, tile_keys_;
};

}  // namespace
}  // namespace jaxflash::cpu
