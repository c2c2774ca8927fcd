// What the structs from Python's score_struct() and mask_struct() run in.
#pragma once

#include "core/ptx.cuh"
#include "semantics/operations.h"
#include "semantics/pattern.h"

namespace jaxflash {

// A batch element's and a head's numbers among all shards.
struct GlobalNumbers {
  int batch, head;

  template <class Config>
  static JF_INLINE int of_example(const Problem& problem, int example) {
    return Config::kReadsBatch ? problem.example_numbers.scalar<int>(example, 0) : 0;
  }
  template <class Config>
  static JF_INLINE int of_head(const Problem& problem, int example, int head) {
    return Config::kReadsHead ? problem.head_numbers.scalar<int>(example, head) : 0;
  }
};

// The `a` of those structs. Bit n of kSharedArrays says that all examples share array n.
template <u32 kSharedArrays>
struct FunctionArrays {
  const Problem& problem;
  int example;

  template <class T, int kArray>
  JF_INLINE T read(int offset) const {
    const Side& side = problem.arrays[kArray];
    const T* const data = kSharedArrays >> kArray & 1 ? static_cast<const T*>(side.data)
                                                      : side.matrix<T>(example, 0).data;
    if constexpr (sizeof(T) == 1) {
      return T(load_global(reinterpret_cast<const unsigned char*>(data) + u32(offset)));
    } else {
      return load_global(data + u32(offset));
    }
  }
  JF_INLINE int difference(int query, int key) const { return op::sub(query, key); }
  JF_INLINE float real_difference(int query, int key) const { return difference(query, key); }
};

// What a pattern's `at` takes beside the operands.
template <u32 kSharedArrays>
struct FunctionScope {
  FunctionArrays<kSharedArrays> arrays;
  GlobalNumbers numbers;
};

// A pattern's operands. Finding an example's entry of one takes a division, which is a third of the
// cost of masking a tile by segments. So the first one's is found beforehand.
struct PatternOperands {
  struct Operand {
    const Side& side;
    const int* entry;  // the example's, if known

    template <class T>
    JF_INLINE SideMatrix<T> matrix(int example, int head) const {
      return side.matrix_of_entry<T>(entry ? *entry : side.entry(example), head);
    }
    template <class T>
    JF_INLINE T scalar(int example, int head) const {
      return *matrix<T>(example, head).data;
    }
  };

  const Side* sides;
  int first_entry;

  JF_INLINE Operand operator[](int n) const { return {sides[n], n == 0 ? &first_entry : nullptr}; }
};

template <class Config, class Operands>
JF_INLINE auto pattern_of(const Problem& problem, const Operands& operands, int example, int head,
                          GlobalNumbers numbers) {
  return Config::Pattern::at(operands, example, head,
                             FunctionScope<Config::kSharedArrays>{{problem, example}, numbers});
}

// A mask function as a pattern. Its operand is the query offset.
template <class Function, u32 kSharedArrays, int kOperand>
struct FunctionLeaf {
  static constexpr int kParts = Function::kIsShort ? 1 : 2;
  FunctionScope<kSharedArrays> scope;
  int offset;

  template <class Operands>
  static JF_INLINE FunctionLeaf at(const Operands& operands, int example, int head,
                                   FunctionScope<kSharedArrays> scope) {
    return {scope, operands[kOperand].template scalar<int>(example, head)};
  }
  JF_INLINE bool visible(int query, int key) const {
    return Function::visible(scope.arrays, scope.numbers.batch, scope.numbers.head, query + offset,
                             key);
  }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    Coverage all = kNoTile;
#pragma unroll 1
    for (int key = keys.begin; key < keys.end && (all.all || !all.any); ++key) {
#pragma unroll 1
      for (int first = queries.begin; first < queries.end; first += 16) {
        JF_UNROLL for (int i = 0; i < 16; ++i) {
          const bool seen = visible(lesser(first + i, queries.end - 1), key);
          all.any |= seen, all.all &= seen;
        }
      }
    }
    return all;
  }
};

// The same with a second operand, which has the blocks that Python's classify() finds.
template <class Function, u32 kSharedArrays, int kOperand>
struct ClassifiedFunctionLeaf : FunctionLeaf<Function, kSharedArrays, kOperand> {
  using Base = FunctionLeaf<Function, kSharedArrays, kOperand>;
  static constexpr int kBlock = 64, kAny = 1, kAll = 2;
  SideMatrix<unsigned char> classes;

  template <class Operands>
  static JF_INLINE ClassifiedFunctionLeaf at(const Operands& operands, int example, int head,
                                             FunctionScope<kSharedArrays> scope) {
    return {Base::at(operands, example, head, scope),
            operands[kOperand + 1].template matrix<unsigned char>(example, head)};
  }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    const Span positions = {queries.begin + this->offset, queries.end + this->offset};
    if (positions.begin < 0 || (positions.end - 1) / kBlock >= classes.rows ||
        (keys.end - 1) / kBlock >= classes.cols)
      return {true, false};
    const Span rows = positions.tiles(kBlock), cols = keys.tiles(kBlock);
    Coverage all = kNoTile;
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int col = cols.begin; col < cols.end; ++col) {
        const int bits = classes.at(row, col);
        all = all.beside({bool(bits & kAny), bool(bits & kAll)});
      }
    }
    return all;
  }
};

}  // namespace jaxflash
