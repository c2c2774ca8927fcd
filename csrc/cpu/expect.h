// Checks of single buffers. They throw std::invalid_argument.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cpu/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxflash::cpu {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

inline bool is_absent(xla::ffi::AnyBuffer buffer) { return buffer.element_count() == 0; }

inline void expect(std::string_view name, xla::ffi::AnyBuffer buffer, xla::ffi::DataType type,
                   std::initializer_list<int64_t> shape) {
  if (buffer.element_type() != type) {
    refuse("`", name, "` has dtype ", buffer.element_type(), ", but must have ", type, ".");
  }
  const auto actual = buffer.dimensions();
  if (!std::equal(actual.begin(), actual.end(), shape.begin(), shape.end())) {
    refuse("`", name, "` has shape ", shape_text(actual), ", but must have ", shape_text(shape),
           ".");
  }
}

// Sizes are counted in ints, hence their limit.
inline void expect_four_axes(std::string_view name, xla::ffi::AnyBuffer buffer) {
  const auto shape = buffer.dimensions();
  if (shape.size() != 4 || is_absent(buffer)) {
    refuse("`", name, "` has shape ", shape_text(shape), ", but must have 4 axes, none empty.");
  }
  if (*std::max_element(shape.begin(), shape.end()) > kMaxLength) {
    refuse("`", name, "` has shape ", shape_text(shape), ", but no size may exceed ", kMaxLength,
           ".");
  }
}

inline Dtype kernel_dtype(std::string_view name, xla::ffi::DataType type) {
  using xla::ffi::DataType;
  if (type == DataType::F16) return Dtype::kFloat16;
  if (type == DataType::BF16) return Dtype::kBfloat16;
  if (type == DataType::F32) return Dtype::kFloat32;
  if (type == DataType::F64) return Dtype::kFloat64;
  refuse("`", name, "` has dtype ", type, ", but must be float16, bfloat16, float32 or float64.");
}

}  // namespace jaxflash::cpu
