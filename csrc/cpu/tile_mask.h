// Finds which scores of a tile count, from the band and the pattern.
#pragma once

#include "cpu/call.h"
#include "cpu/tile.h"

namespace jaxflash::cpu {

struct TileMask {
  Span keys;        // from the first to the last that any row sees
  bool is_partial;  // whether any score of those keys is hidden; if not, `visible` is not set
  TileBits visible;

  // The rows must lie within the band's length, and `candidates` within one key tile.
  void find(const std::vector<PatternNode>& pattern, int example, Band band, const RowTile& rows,
            Span candidates);
};

}  // namespace jaxflash::cpu
