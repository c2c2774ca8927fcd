#include "cpu/operands.h"

#include "cpu/expect.h"

namespace jaxflash::cpu {

Operands::Operands(Buffer query, Buffer key, Buffer value, bool heads_first)
    : query_(query), key_(key), value_(value), heads_first_(heads_first) {
  const int length_axis = heads_first ? 2 : 1, head_axis = heads_first ? 1 : 2;
  expect_four_axes("query", query);
  expect_four_axes("key", key);
  expect_four_axes("value", value);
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

Inputs Operands::inputs(int64_t sequences) const {
  if (sequences < 1 || sequences > kMaxLength / batch_size_) {
    refuse("`sequences` is ", sequences, ", but must lie between 1 and ", kMaxLength / batch_size_,
           ".");
  }
  return {{batch_size_, static_cast<int>(sequences), key_heads_, query_heads_ / key_heads_,
           query_length_, key_length_},
          like_query("query", query_),
          like_key("key", key_),
          like_value("value", value_),
          /*sides=*/{}};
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

Tensor Operands::per_row(std::string_view name, Buffer buffer) const {
  if (is_absent(buffer)) return {};
  expect(name, buffer, real_, {batch_size_, query_heads_, query_length_});
  return {
      buffer.untyped_data(), kernel_dtype(name, real_), 1, int64_t{query_heads_} * query_length_, 1,
      query_length_};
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

}  // namespace jaxflash::cpu
