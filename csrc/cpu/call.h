// One checked call, as the kernels see it: free of XLA's types.
#pragma once

#include <cstdint>

namespace jaxflash::cpu {

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64 };

// A (batch, position, head, channel) array whose channels are adjacent. Strides count elements.
struct Tensor {
  void* data;
  Dtype dtype;
  int channels;
  int64_t batch_stride, position_stride, head_stride;

  int64_t offset(int64_t batch, int position, int64_t head) const {
    return batch * batch_stride + position * position_stride + head * head_stride;
  }
};

// One value for each example, or one for all of them.
struct PerExample {
  const void* data;
  int stride;

  template <class T>
  T at(int64_t batch) const {
    return static_cast<const T*>(data)[batch * stride];
  }
};

// A problem is one key head of one example. Its rows are the queries of all the heads that share
// that key head, ordered by position and then by head, so that they share each tile of keys too.
struct Shape {
  int64_t batch_size, key_heads, group_size;
  int query_length, key_length;

  int64_t problems() const { return batch_size * key_heads; }
  int64_t rows() const { return query_length * group_size; }
};

struct Inputs {
  Shape shape;
  Tensor query, key, value;
  PerExample scale, query_offset;
  bool is_causal;
};

struct ForwardCall {
  Inputs inputs;
  Tensor out, stats;
};

struct BackwardCall {
  Inputs inputs;
  Tensor out, stats, d_out;
  Tensor d_lse;  // its data is null when the log-sum-exp has no cotangent
  Tensor dq, dk, dv;
  bool raw_dq;
};

}  // namespace jaxflash::cpu
