// Launch arguments: one struct for each kernel. The launch list fills them by offset, and each
// kernel's generated source asserts that both sides agree on every field.
#pragma once

#include "mask.h"
#include "score.h"

namespace jaxflash {

// NVRTC has no <cstddef>.
#define JF_OFFSET(Type, field) __INTADDR__(&((Type*)0)->field)

using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;

// Describes (batch, heads, length, channels) to the copy engine, whatever the order in memory.
struct alignas(64) TensorMap {
  char bytes[128];
};

// The rows of one head. Those outside [0, length) do not exist.
template <class T>
struct Rows {
  T* data;
  i64 stride;
  int length;

  JF_INLINE bool has(int row) const { return u32(row) < u32(length); }
  JF_INLINE T* at(int row, int channel) const { return data + row * stride + channel; }
};

struct Tensor {
  void* data;
  i64 batch_stride, head_stride, row_stride;  // in elements

  template <class T>
  JF_INLINE Rows<T> rows(int batch, int head, int length) const {
    return {static_cast<T*>(data) + batch * batch_stride + head * head_stride, row_stride, length};
  }
};

template <class T>
struct PerExample {
  const T* values;
  i64 stride;  // 0 if all examples share one value

  JF_INLINE T operator[](int batch) const { return values[batch * stride]; }
};

struct Problem {
  PerExample<float> scale;
  PerExample<int> query_offset;
  int batch, heads, kv_heads, query_length, key_length;

  JF_INLINE Sequence sequence(int offset) const { return {query_length, key_length, offset}; }
  JF_INLINE i64 head_index(int example, int head) const { return i64(example) * heads + head; }
};

// Kept apart because their sum loses the second when scores are huge.
struct alignas(8) RowStats {
  float max, log_sum;
};

struct ForwardParams {
  TensorMap q, k, v;
  Tensor out;
  RowStats* stats;  // (batch, heads, query_length)
  u32* work_counter;
  Problem problem;
};

// Scratch that the three kernels of the backward pass share; see backward_scratch.cuh.
struct BackwardScratch {
  void* row_terms;
  float* dq_sums;
  u32* dq_turns;
  u32* work_counter;
};

struct PrepareParams {
  Tensor out, d_out;
  const RowStats* stats;
  const float* d_lse;  // (batch, heads, query_length), or null
  BackwardScratch scratch;
  Problem problem;
};

struct BackwardParams {
  TensorMap q, k, v, d_out;
  Tensor dk, dv;
  BackwardScratch scratch;
  Problem problem;
  int group_splits;  // parts into which the query heads of one key head are divided
};

struct FinishParams {
  Tensor dq;
  BackwardScratch scratch;
  Problem problem;
};

}  // namespace jaxflash
