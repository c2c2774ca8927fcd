#include "cpu/operands.h"

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>

#include "kernels/mask.h"

namespace jaxflash::cpu {
namespace {

using xla::ffi::AnyBuffer;
using xla::ffi::DataType;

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

void expect(std::string_view name, AnyBuffer buffer, DataType type,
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

// Lengths and channels are counted in ints, hence their limit.
void expect_attention_shape(std::string_view name, AnyBuffer buffer, int length_axis) {
  const auto shape = buffer.dimensions();
  if (shape.size() != 4 || buffer.element_count() == 0) {
    refuse("`", name, "` has shape ", shape_text(shape), ", but must have 4 axes, none empty.");
  }
  if (shape[length_axis] > kMaxLength || shape[3] > kMaxLength) {
    refuse("`", name, "` has shape ", shape_text(shape),
           ", but its length and head size must be at most ", kMaxLength, ".");
  }
}

Dtype kernel_dtype(std::string_view name, DataType type) {
  if (type == DataType::F16) return Dtype::kFloat16;
  if (type == DataType::BF16) return Dtype::kBfloat16;
  if (type == DataType::F32) return Dtype::kFloat32;
  if (type == DataType::F64) return Dtype::kFloat64;
  refuse("`", name, "` has dtype ", type, ", but must be float16, bfloat16, float32 or float64.");
}

}  // namespace

Operands::Operands(Buffer query, Buffer key, Buffer value, bool heads_first)
    : query_(query), key_(key), value_(value), heads_first_(heads_first) {
  const int length_axis = heads_first ? 2 : 1, head_axis = heads_first ? 1 : 2;
  expect_attention_shape("query", query, length_axis);
  expect_attention_shape("key", key, length_axis);
  expect_attention_shape("value", value, length_axis);
  element_ = query.element_type();
  real_ = element_ == DataType::F64 ? DataType::F64 : DataType::F32;
  batch_size_ = query.dimensions()[0];
  query_heads_ = query.dimensions()[head_axis];
  key_heads_ = key.dimensions()[head_axis];
  query_length_ = query.dimensions()[length_axis];
  key_length_ = key.dimensions()[length_axis];
  key_channels_ = query.dimensions()[3];
  value_channels_ = value.dimensions()[3];
  if (query_heads_ % key_heads_ != 0) {
    refuse("`key` has ", key_heads_, " heads, which does not divide the ", query_heads_,
           " heads of `query`.");
  }
}

Inputs Operands::inputs(Buffer scale, Buffer query_offset, bool is_causal) const {
  return {{batch_size_, key_heads_, query_heads_ / key_heads_, query_length_, key_length_},
          like_query("query", query_),
          like_key("key", key_),
          like_value("value", value_),
          per_example("scale", scale, real_),
          per_example("query_offset", query_offset, DataType::S32),
          is_causal};
}

Tensor Operands::like_query(std::string_view name, Buffer buffer, bool is_real) const {
  return tensor(name, buffer, is_real ? real_ : element_, query_length_, query_heads_,
                key_channels_, heads_first_);
}

Tensor Operands::like_key(std::string_view name, Buffer buffer) const {
  return tensor(name, buffer, element_, key_length_, key_heads_, key_channels_, heads_first_);
}

Tensor Operands::like_value(std::string_view name, Buffer buffer) const {
  return tensor(name, buffer, element_, key_length_, key_heads_, value_channels_, heads_first_);
}

Tensor Operands::like_out(std::string_view name, Buffer buffer) const {
  return tensor(name, buffer, element_, query_length_, query_heads_, value_channels_, heads_first_);
}

Tensor Operands::stats(Buffer buffer) const {
  return tensor("stats", buffer, real_, query_length_, query_heads_, 2, /*heads_first=*/true);
}

Tensor Operands::d_lse(Buffer buffer) const {
  if (buffer.element_count() == 0) return {};
  expect("d_lse", buffer, real_, {batch_size_, query_heads_, query_length_});
  const Dtype dtype = kernel_dtype("d_lse", real_);
  return {buffer.untyped_data(), dtype, 1, query_heads_ * query_length_, 1, query_length_};
}

Tensor Operands::tensor(std::string_view name, Buffer buffer, DataType type, int64_t length,
                        int64_t heads, int channels, bool heads_first) const {
  expect(name, buffer, type,
         {batch_size_, heads_first ? heads : length, heads_first ? length : heads, channels});
  return {buffer.untyped_data(),
          kernel_dtype(name, type),
          channels,
          length * heads * channels,
          heads_first ? channels : heads * channels,
          heads_first ? length * channels : channels};
}

PerExample Operands::per_example(std::string_view name, Buffer buffer, DataType type) const {
  const bool is_shared = buffer.element_count() == 1;
  expect(name, buffer, type, {is_shared ? 1 : batch_size_});
  return {buffer.untyped_data(), is_shared ? 0 : 1};
}

}  // namespace jaxflash::cpu
