// Checks query, key, value and the arrays shaped after them, and describes them for the kernels.
#pragma once

#include <optional>

#include "cpu/buffers.h"
#include "cpu/call.h"

namespace jaxflash::cpu {

// Takes the sizes of a call from its query, key and value. Every method throws
// std::invalid_argument for an array whose shape or dtype does not fit them.
class Operands {
 public:
  Operands(const Buffers& arguments, bool heads_first);

  const Extents& batch_shape() const { return batch_shape_; }
  Inputs inputs(int64_t sequences) const;  // without their sides

  // These have the whole batch.
  Tensor like_query(const Array& array, bool is_real = false) const;
  Tensor like_key(const Array& array) const;
  Tensor like_value(const Array& array) const;
  Tensor like_out(const Array& array) const;
  Tensor stats(const Array& array) const;
  Tensor per_row(const std::optional<Array>& array) const;

 private:
  using DataType = xla::ffi::DataType;

  Tensor shared_keys(const Array& array, int channels) const;
  Tensor tensor(const Array& array, const Extents& batch_shape, DataType type, int64_t length,
                int64_t heads, int channels, bool heads_first) const;

  Array query_, key_, value_;
  bool heads_first_;
  DataType element_, real_;
  Extents batch_shape_;
  int batch_size_, query_heads_, key_heads_;
  int query_length_, key_length_, key_channels_, value_channels_;
};

}  // namespace jaxflash::cpu
