// Work space: row-major matrices whose rows are padded to whole vectors.
#pragma once

#include "cpu/simd/target.h"

namespace jaxflash::cpu {
namespace {

constexpr int kCacheLineBytes = 64;

template <class T>
struct View {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  View from(int64_t row, int column = 0) const { return {(*this)[row] + column, stride}; }
};

// Kernels compute on the padding, and ignore what comes of it.
template <class T>
class Matrix : public View<T> {
 public:
  Matrix(int64_t rows, int columns) : View<T>{} {
    // An odd number of cache lines spreads a column over all the sets of the cache.
    const int64_t lines = ceil_div(columns, kPaddedColumns) * (kPaddedColumns / kLineColumns);
    this->stride = (lines | 1) * kLineColumns;
    clear(rows);
  }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  ~Matrix() { release(); }

  // Makes the first rows zero. If there were fewer, the matrix moves to make room.
  void clear(int64_t rows) {
    const size_t bytes = rows * this->stride * sizeof(T);
    if (rows > rows_) {
      void* larger = ::operator new(bytes, std::align_val_t{kCacheLineBytes});
      release();
      this->data = static_cast<T*>(larger);
      rows_ = rows;
    }
    std::memset(this->data, 0, bytes);
  }

 private:
  static constexpr int kLineColumns = kCacheLineBytes / sizeof(T);
  // Even a matrix of doubles must take the widest vector of floats.
  static constexpr int kPaddedColumns = kCacheLineBytes / sizeof(float);

  void release() { ::operator delete(this->data, std::align_val_t{kCacheLineBytes}); }

  int64_t rows_ = 0;
};

}  // namespace
}  // namespace jaxflash::cpu
