// Checks query, key, value and the arrays shaped after them, and describes them for the kernels.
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

  Inputs inputs(int64_t sequences) const;  // without their sides

  Tensor like_query(std::string_view name, Buffer buffer, bool is_real = false) const;
  Tensor like_key(std::string_view name, Buffer buffer) const;
  Tensor like_value(std::string_view name, Buffer buffer) const;
  Tensor like_out(std::string_view name, Buffer buffer) const;
  Tensor stats(Buffer buffer) const;
  Tensor per_row(std::string_view name, Buffer buffer) const;  // which may be absent

 private:
  using DataType = xla::ffi::DataType;

  Tensor tensor(std::string_view name, Buffer buffer, DataType type, int64_t length, int64_t heads,
                int channels, bool heads_first) const;

  Buffer query_, key_, value_;
  bool heads_first_;
  DataType element_, real_;
  int batch_size_, query_heads_, key_heads_;
  int query_length_, key_length_, key_channels_, value_channels_;
};

}  // namespace jaxflash::cpu
