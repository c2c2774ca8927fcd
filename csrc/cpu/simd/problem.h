// Where the rows and keys of one problem lie in the call's arrays, and how they are copied.
#pragma once

#include "cpu/simd/matrix.h"

namespace jaxflash::cpu {
namespace {

// Up to kTileRows rows of a problem.
struct RowTile {
  int size;
  int positions[kTileRows];
  int64_t heads[kTileRows];

  Span queries() const { return {positions[0], positions[size - 1] + 1}; }
};

// The row tiles that share each copy of a key tile.
template <int kMaxTiles>
struct RowBlock {
  int size = 0;
  RowTile tiles[kMaxTiles];

  Span queries() const { return {tiles[0].queries().begin, tiles[size - 1].queries().end}; }
};

// The keys of `keys` that lie in tile number `tile`.
Span key_tile(int tile, Span keys) {
  return keys.overlap({tile * kTileKeys, (tile + 1) * kTileKeys});
}

// Calls `action` with a pointer to the tensor's elements, which are Real or narrower.
template <class Real, class Action>
void with_elements(const Tensor& tensor, Action action) {
  if constexpr (std::is_same_v<Real, float>) {
    if (tensor.dtype == Dtype::kFloat16) return action(static_cast<Float16*>(tensor.data));
    if (tensor.dtype == Dtype::kBfloat16) return action(static_cast<Bfloat16*>(tensor.data));
  }
  action(static_cast<Real*>(tensor.data));
}

template <class Element>
void prefetch(const Element* elements, int count) {
  for (int i = 0; i < count; i += kCacheLineBytes / sizeof(Element))
    __builtin_prefetch(elements + i);
}

template <class Element, class Real>
void convert(const Element* from, int count, Real* to) {
  for (int i = 0; i < count; ++i) to[i] = from[i];
}

template <class Real>
class Problem {
 public:
  Problem(const Shape& shape, int64_t index)
      : batch_(index / shape.key_heads),
        key_head_(index % shape.key_heads),
        group_size_(shape.group_size) {}

  int64_t batch() const { return batch_; }

  // Takes as many of the rows as the block holds.
  template <int kMaxTiles>
  void locate(RowSpan rows, RowBlock<kMaxTiles>& block) const {
    int position = rows.begin / group_size_;
    int64_t member = rows.begin % group_size_;
    for (block.size = 0; block.size < kMaxTiles && rows.begin < rows.end; rows.begin += kTileRows) {
      RowTile& tile = block.tiles[block.size++];
      tile.size = std::min<int64_t>(rows.end - rows.begin, kTileRows);
      for (int row = 0; row < tile.size; ++row) {
        tile.positions[row] = position;
        tile.heads[row] = key_head_ * group_size_ + member;
        if (++member == group_size_) member = 0, ++position;
      }
    }
  }

  // A row of an array whose elements are Real.
  Real* real_row(const Tensor& tensor, const RowTile& tile, int row) const {
    return static_cast<Real*>(tensor.data) + row_offset(tensor, tile, row);
  }

  void load_rows(const Tensor& tensor, const RowTile& tile, View<Real> to) const {
    read(tensor, tile.size, [&](int row) { return row_offset(tensor, tile, row); }, to);
  }

  void load_keys(const Tensor& tensor, Span keys, View<Real> to) const {
    const int64_t first = tensor.offset(batch_, keys.begin, key_head_);
    const int64_t stride = tensor.position_stride;
    read(tensor, keys.size(), [=](int key) { return first + key * stride; }, to);
  }

  void store_row(const double* totals, double factor, const Tensor& tensor, const RowTile& tile,
                 int row) const {
    write(totals, factor, tensor, row_offset(tensor, tile, row));
  }

  void store_keys(View<double> totals, double factor, const Tensor& tensor, Span keys) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      write(totals[key - keys.begin], factor, tensor, tensor.offset(batch_, key, key_head_));
    }
  }

 private:
  int64_t row_offset(const Tensor& tensor, const RowTile& tile, int row) const {
    return tensor.offset(batch_, tile.positions[row], tile.heads[row]);
  }

  template <class Offset>
  static void read(const Tensor& tensor, int rows, Offset offset_of, View<Real> to) {
    // The rows of one head lie too far apart for the processor to fetch them ahead by itself.
    constexpr int kRowsAhead = 8;
    with_elements<Real>(tensor, [=, channels = tensor.channels](const auto* elements) {
      for (int row = 0; row < rows; ++row) {
        if (row + kRowsAhead < rows) prefetch(elements + offset_of(row + kRowsAhead), channels);
        convert(elements + offset_of(row), channels, to[row]);
      }
    });
  }

  static void write(const double* totals, double factor, const Tensor& tensor, int64_t offset) {
    with_elements<Real>(tensor, [=, channels = tensor.channels](auto* elements) {
      using Element = std::remove_pointer_t<decltype(elements)>;
      for (int i = 0; i < channels; ++i) {
        elements[offset + i] = Element(static_cast<Real>(totals[i] * factor));
      }
    });
  }

  int64_t batch_, key_head_, group_size_;
};

}  // namespace
}  // namespace jaxflash::cpu
