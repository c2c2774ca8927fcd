// Checks the side operands, so that nothing they hold can lead the kernels out of bounds.
#pragma once

#include <vector>

#include "cpu/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxflash::cpu {

struct SideBuffers {
  xla::ffi::AnyBuffer scale, sequences, bias, slopes, sinks, seeds;
  std::vector<xla::ffi::AnyBuffer> patterns;
};

struct SideAttributes {
  xla::ffi::Span<const int32_t> pattern;  // for each node, its PatternKind and two sizes
  double soft_cap;
  uint32_t dropout_threshold;
  double dropout_gain;
};

// Both throw std::invalid_argument.
Sides check_sides(const Shape& shape, Dtype element, const SideBuffers& buffers,
                  const SideAttributes& attributes);
Tensor check_bias_gradient(const Inputs& inputs, xla::ffi::AnyBuffer buffer);

}  // namespace jaxflash::cpu
