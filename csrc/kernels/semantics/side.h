// Side operands: every array of a call but query, key and value. The CPU includes this too.
#pragma once

#include "semantics/portable.h"

namespace jaxflash {

enum { kAnySize = 0 };  // in place of the rows or columns that an operand must have

// Indices past the end repeat the last row or column. That broadcasts an axis of size 1, and keeps
// an overhanging tile in bounds.
template <class T>
struct SideMatrix {
  const T* data;
  int rows, cols;

  JF_INLINE const T* row(int index) const {
    return data + i64(u32(index) < u32(rows) ? index : rows - 1) * cols;
  }
  JF_INLINE T at(int row_index, int col) const { return row(row_index)[lesser(col, cols - 1)]; }
};

// Which entry of an operand an example reads. Examples count through batch axes, which fall into at
// most four runs: the operand has the first and the third, and is shared along the other two.
struct Sharing {
  int outer_examples;  // in the last three runs
  int inner_entries;   // in the third
  int inner_examples;  // in the fourth

  JF_INLINE int entry(int example) const {
#ifdef JF_HAS_ONE_RUN  // for kernels whose start the divisions would delay
    return outer_examples == 1 ? example : 0;
#else
    const u32 outer = u32(example) / u32(outer_examples);
    if (inner_entries == 1) return outer;
    return outer * inner_entries + u32(example) / u32(inner_examples) % u32(inner_entries);
#endif
  }
};

// Shaped (entries, heads or 1, rows, cols). An example is one sequence: a batch element holds
// several when tokens are packed.
struct Side {
  const void* data;
  Sharing sharing;
  int heads, rows, cols;

  JF_INLINE int entry(int example) const { return sharing.entry(example); }
  JF_INLINE int own_head(int head) const { return lesser(head, heads - 1); }

  template <class T>
  JF_INLINE SideMatrix<T> matrix_of_entry(int own_entry, int head) const {
    const i64 index = i64(own_entry) * heads + own_head(head);
    return {static_cast<const T*>(data) + index * rows * cols, rows, cols};
  }
  template <class T>
  JF_INLINE SideMatrix<T> matrix(int example, int head) const {
    return matrix_of_entry<T>(entry(example), head);
  }
  template <class T>
  JF_INLINE T scalar(int example, int head) const {
    return *matrix<T>(example, head).data;
  }
};

}  // namespace jaxflash
