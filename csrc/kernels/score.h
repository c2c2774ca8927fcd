// From a query-key product to a score: score = factor() * rewrite(product).
//
// The factor is positive, so the softmax can find the maximum first and fold the factor into the
// instruction that subtracts it. Whatever does not fit that form goes into rewrite(), which
// kernels skip unless rewrites() holds.
#pragma once

#include "portable.h"

namespace jaxflash {

struct Scaled {
  float scale;

  // Between these bounds, the factor neither vanishes nor overflows when the base changes to 2.
  JF_INLINE bool rewrites() const { return !(scale > 1e-30f && scale < 1e30f); }
  JF_INLINE float rewrite(float product) const { return product * scale; }
  JF_INLINE float factor() const { return rewrites() ? 1.f : scale; }
};

}  // namespace jaxflash
