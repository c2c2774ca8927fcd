// The parts of a mask that are no band, and their combinations. The CPU includes this too.
//
// A pattern answers two questions, in positions within one sequence:
//   visible(query, key)      whether one score counts. Outside the sequence the answer is
//                            arbitrary, but safe to ask for if the key is not negative.
//   coverage(queries, keys)  whether any and whether all of a tile inside the sequence count. It
//                            may err towards `any` and away from `all`.
//
// Each kind is one struct, listed in LeafKinds. Its members are one side operand, which Python's
// `Mask` lays out, and then its static sizes. It declares what the CPU checks them against:
//   name()        the struct's own name, by which Python asks for it
//   kRows, kCols  the operand's shape
//   kSizeCount    how many sizes follow the operand: at most 2, each from 1 to kMaxShift
//   Value         the operand's element: int, u32, or unsigned char for bool
// These are no constexpr variables, since NVRTC would put each into every cubin.
#pragma once

#include "semantics/band.h"
#include "semantics/side.h"

namespace jaxflash {

struct Coverage {
  bool any, all;

  JF_INLINE Coverage both(Coverage other) const { return {any && other.any, all && other.all}; }
  JF_INLINE Coverage either(Coverage other) const { return {any || other.any, all || other.all}; }
  JF_INLINE Coverage negated() const { return {!all, !any}; }
  // Of two tiles taken as one. kNoTile changes nothing.
  JF_INLINE Coverage beside(Coverage other) const { return {any || other.any, all && other.all}; }
};
constexpr Coverage kNoTile = {false, true};

// low <= key - query <= high
struct Diagonals {
  static JF_INLINE constexpr const char* name() { return "Diagonals"; }
  enum { kRows = 1, kCols = 2, kSizeCount = 0 };
  using Value = int;
  SideMatrix<int> values;

  JF_INLINE bool visible(int query, int key) const {
    return key - query >= values.data[0] && key - query <= values.data[1];
  }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    const Band band = {queries.end, keys.end, values.data[0], values.data[1]};
    return {!band.keys_for(queries).overlap(keys).empty(), band.is_full(queries, keys)};
  }
};

// key < length
struct Prefix {
  static JF_INLINE constexpr const char* name() { return "Prefix"; }
  enum { kRows = 1, kCols = 1, kSizeCount = 0 };
  using Value = int;
  SideMatrix<int> values;

  JF_INLINE bool visible(int, int key) const { return key < *values.data; }
  JF_INLINE Coverage coverage(Span, Span keys) const {
    return {visible(0, keys.begin), visible(0, keys.end - 1)};
  }
};

// The key and the query's position lie in the same run of `size` tokens. The value is the offset.
struct Chunks {
  static JF_INLINE constexpr const char* name() { return "Chunks"; }
  enum { kRows = 1, kCols = 1, kSizeCount = 1 };
  using Value = int;
  SideMatrix<int> values;
  int size;

  JF_INLINE int of_key(int key) const { return u32(key) / u32(size); }
  JF_INLINE int of_query(int query) const {
    const int position = query + *values.data;
    return position < 0 ? -1 : of_key(position);
  }
  JF_INLINE bool visible(int query, int key) const { return of_query(query) == of_key(key); }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    const int first = of_query(queries.begin), last = of_query(queries.end - 1);
    return {first <= of_key(keys.end - 1) && last >= of_key(keys.begin),
            first == of_key(keys.end - 1) && last == of_key(keys.begin)};
  }
};

// Equal ids see each other. Each row describes 16 queries and then 16 keys: their ids and a
// summary. Padding is -1 among queries and -2 among keys, so it never matches.
struct Segments {
  static JF_INLINE constexpr const char* name() { return "Segments"; }
  static constexpr int kGroup = 16, kQueries = 0, kKeys = 20;
  enum { kRows = kAnySize, kCols = 2 * kKeys, kSizeCount = 0 };
  using Value = int;
  SideMatrix<int> values;

  struct Summary {
    int least_real, least, greatest;
    int hashes;  // one bit for each id, which tells ids apart that are in no order
  };

  JF_INLINE const int& id(int side, int token) const {
    return values.row(token >> 4)[side + (token & (kGroup - 1))];
  }
  JF_INLINE Summary summary(int side, int group) const {
    // So that a GPU loads all four at once.
    const auto* const own =
        static_cast<const int*>(__builtin_assume_aligned(values.row(group) + side + kGroup, 16));
    return {own[0], own[1], own[2], own[3]};
  }
  JF_INLINE Summary summary(int side, Span tokens) const {
    Summary all = {0x7fffffff, 0x7fffffff, -1, 0};
    const Span groups = tokens.tiles(kGroup);
    for (int first = groups.begin; first < groups.end; first += 8) {
      JF_UNROLL for (int n = 0; n < 8; ++n) {  // so that a GPU loads them all at once
        const Summary one = summary(side, lesser(first + n, groups.end - 1));
        all = {lesser(all.least_real, one.least_real), lesser(all.least, one.least),
               greater(all.greatest, one.greatest), all.hashes | one.hashes};
      }
    }
    return all;
  }
  JF_INLINE bool visible(int query, int key) const { return id(kQueries, query) == id(kKeys, key); }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    const Summary q = summary(kQueries, queries), k = summary(kKeys, keys);
    return {q.least_real <= k.greatest && k.least_real <= q.greatest && (q.hashes & k.hashes) != 0,
            q.least >= 0 && q.least == k.greatest && k.least == q.greatest};
  }
};

// One bool for each block of scores.
struct Blocks {
  static JF_INLINE constexpr const char* name() { return "Blocks"; }
  enum { kRows = kAnySize, kCols = kAnySize, kSizeCount = 2 };
  using Value = unsigned char;
  SideMatrix<unsigned char> values;
  int query_size, key_size;

  JF_INLINE bool visible(int query, int key) const {
    return values.at(u32(query) / u32(query_size), u32(key) / u32(key_size));
  }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    const Span rows = queries.tiles(query_size), cols = keys.tiles(key_size);
    Coverage all = kNoTile;
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int col = cols.begin; col < cols.end; ++col) {
        const bool kept = values.at(row, col);
        all = all.beside({kept, kept});
      }
    }
    return all;
  }
};

// A boolean array, 32 keys to a word.
struct Bits {
  static JF_INLINE constexpr const char* name() { return "Bits"; }
  enum { kRows = kAnySize, kCols = kAnySize, kSizeCount = 0 };
  using Value = u32;
  SideMatrix<u32> values;

  JF_INLINE bool visible(int query, int key) const {
    return values.at(query, key >> 5) >> (key & 31) & 1;
  }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    u32 seen = 0, hidden = 0;
    for (int word = keys.begin / 32; word * 32 < keys.end; ++word) {
      const Span own = keys.overlap({word * 32, word * 32 + 32});
      const u32 asked = ~0u >> (32 - own.size()) << (own.begin & 31);
      for (int first = queries.begin; first < queries.end; first += 16) {
        JF_UNROLL for (int i = 0; i < 16; ++i) {
          const u32 bits = values.at(lesser(first + i, queries.end - 1), word);
          seen |= bits & asked, hidden |= ~bits & asked;
        }
      }
    }
    return {seen != 0, hidden == 0};
  }
};

// A boolean array among a sequence's first `size` queries and `size` adjacent keys. Every other
// score counts. Each row holds the index of the first of those keys, and then 32 keys to a word.
struct NewTokens {
  static JF_INLINE constexpr const char* name() { return "NewTokens"; }
  enum { kRows = kAnySize, kCols = kAnySize, kSizeCount = 1 };
  using Value = u32;
  SideMatrix<u32> values;
  int size;

  JF_INLINE bool visible(int query, int key) const {
    const u32 place = u32(key) - *values.data;  // an older key wraps past `size`
    return query >= size || place >= u32(size) ||
           (values.at(query, 1 + (place >> 5)) >> (place & 31) & 1);
  }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    const i64 first = int(*values.data);
    return {true, queries.begin >= size || keys.end <= first || keys.begin >= first + size};
  }
};

template <class... Kinds>
struct KindList {};

// Exported CPU programs store each kind's number, so a new kind goes at the end of the list.
enum { kBothKind = 0, kEitherKind = 1, kFirstLeafKind = 2 };
using LeafKinds = KindList<Diagonals, Prefix, Chunks, Segments, Blocks, Bits, NewTokens>;

// The rest is for kernels that know their pattern when they are compiled. `at` builds it for one
// head of one example from the call's pattern operands. Only mask functions need a scope.

struct Everything {
  static constexpr int kParts = 1;

  template <class Operands, class... Scope>
  static JF_INLINE Everything at(const Operands&, int, int, Scope...) {
    return {};
  }
  JF_INLINE bool visible(int, int) const { return true; }
  JF_INLINE Coverage coverage(Span, Span) const { return {true, true}; }
};

template <class Kind, int kOperand, int... kSizes>
struct Leaf : Kind {
  static constexpr int kParts = 1;

  template <class Operands, class... Scope>
  static JF_INLINE Leaf at(const Operands& operands, int example, int head, Scope...) {
    return {{operands[kOperand].template matrix<typename Kind::Value>(example, head), kSizes...}};
  }
};

template <class Inner>
struct Not {
  static constexpr int kParts = Inner::kParts;
  Inner inner;

  template <class Operands, class... Scope>
  static JF_INLINE Not at(const Operands& operands, int example, int head, Scope... scope) {
    return {Inner::at(operands, example, head, scope...)};
  }
  JF_INLINE bool visible(int query, int key) const { return !inner.visible(query, key); }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    return inner.coverage(queries, keys).negated();
  }
};

template <class First, class Second, bool kBoth>
struct Combined {
  static constexpr int kParts = First::kParts + Second::kParts;
  First first;
  Second second;

  template <class Operands, class... Scope>
  static JF_INLINE Combined at(const Operands& operands, int example, int head, Scope... scope) {
    return {First::at(operands, example, head, scope...),
            Second::at(operands, example, head, scope...)};
  }
  // Both sides are always asked, since a branch for each score would cost more than it saves.
  JF_INLINE bool visible(int query, int key) const {
    const bool a = first.visible(query, key), b = second.visible(query, key);
    return kBoth ? a & b : a | b;
  }
  JF_INLINE Coverage coverage(Span queries, Span keys) const {
    const Coverage a = first.coverage(queries, keys), b = second.coverage(queries, keys);
    return kBoth ? a.both(b) : a.either(b);
  }
};

template <class First, class Second>
using Both = Combined<First, Second, true>;
template <class First, class Second>
using Either = Combined<First, Second, false>;

}  // namespace jaxflash
