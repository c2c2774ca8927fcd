// Checks XLA's buffers against each other, and describes them for the kernels.
#pragma once

#include <string_view>

#include "cpu/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxflash::cpu {

// Takes the sizes of a call from its query, key and value. Every method throws
// std::invalid_argument for a buffer whose shape or dtype does not fit them.
class Operands {
 public:
  using Buffer = xla::ffi::AnyBuffer;

  Operands(Buffer query, Buffer key, Buffer value, bool heads_first);

  Inputs inputs(Buffer scale, Buffer query_offset, bool is_causal) const;

  Tensor like_query(std::string_view name, Buffer buffer, bool is_real = false) const;
  Tensor like_key(std::string_view name, Buffer buffer) const;
  Tensor like_value(std::string_view name, Buffer buffer) const;
  Tensor like_out(std::string_view name, Buffer buffer) const;
  Tensor stats(Buffer buffer) const;
  Tensor d_lse(Buffer buffer) const;

 private:
  using DataType = xla::ffi::DataType;

  Tensor tensor(std::string_view name, Buffer buffer, DataType type, int64_t length, int64_t heads,
                int channels, bool heads_first) const;
  PerExample per_example(std::string_view name, Buffer buffer, DataType type) const;

  Buffer query_, key_, value_;
  bool heads_first_;
  DataType element_, real_;
  int64_t batch_size_, query_heads_, key_heads_;
  int query_length_, key_length_, key_channels_, value_channels_;
};

}  // namespace jaxflash::cpu
