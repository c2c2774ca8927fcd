// Which keys a query sees, in positions within one sequence. The CPU includes this too.
//
// Every mask is built from a Sequence and answers four questions:
//   visible(query, key)     whether one score counts
//   keys_for(queries)       a span that holds every key that any of these queries sees
//   queries_for(keys)       a span that holds every query that sees any of these keys
//   is_full(queries, keys)  whether every score of the tile counts, so that masking can be skipped
// Tiles may overhang the sequence. Queries outside it get arbitrary answers: kernels drop them.
#pragma once

#include "portable.h"

namespace jaxflash {

struct Span {
  int begin, end;

  JF_INLINE bool empty() const { return begin >= end; }
  JF_INLINE int size() const { return greater(end - begin, 0); }
  JF_INLINE Span overlap(Span other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  // The numbers of the tiles that this span touches. It must not start below zero.
  JF_INLINE Span tiles(int tile_size) const {
    return empty() ? Span{0, 0} : Span{begin / tile_size, ceil_div(end, tile_size)};
  }
};

// Lengths stay below this, so that sums of two positions fit in an int.
constexpr int kMaxLength = (1 << 30) - (1 << 10);

struct Sequence {
  int query_length, key_length;
  int query_offset;  // position of the first query among the keys; any value is safe
};

// Hides what lies past the end of the keys. Every kernel's mask includes it.
struct InBounds {
  int query_length, key_length;

  JF_INLINE explicit InBounds(Sequence s)
      : query_length(s.query_length), key_length(s.key_length) {}
  JF_INLINE bool visible(int, int key) const { return key < key_length; }
  JF_INLINE Span keys_for(Span) const { return {0, key_length}; }
  JF_INLINE Span queries_for(Span) const { return {0, query_length}; }
  JF_INLINE bool is_full(Span, Span keys) const { return keys.end <= key_length; }
};

// An offset of key_length or more hides nothing, which turns this mask off at run time.
struct Causal {
  int offset;

  JF_INLINE explicit Causal(Sequence s)
      : offset(greater(-s.query_length, lesser(s.query_offset, s.key_length))) {}
  JF_INLINE bool visible(int query, int key) const { return key <= query + offset; }
  JF_INLINE Span keys_for(Span queries) const { return {0, queries.end + offset}; }
  JF_INLINE Span queries_for(Span keys) const { return {keys.begin - offset, kMaxLength}; }
  JF_INLINE bool is_full(Span queries, Span keys) const {
    return visible(queries.begin, keys.end - 1);
  }
};

template <class First, class Second>
struct Both {
  First first;
  Second second;

  JF_INLINE explicit Both(Sequence s) : first(s), second(s) {}
  JF_INLINE bool visible(int query, int key) const {
    return first.visible(query, key) && second.visible(query, key);
  }
  JF_INLINE Span keys_for(Span queries) const {
    return first.keys_for(queries).overlap(second.keys_for(queries));
  }
  JF_INLINE Span queries_for(Span keys) const {
    return first.queries_for(keys).overlap(second.queries_for(keys));
  }
  JF_INLINE bool is_full(Span queries, Span keys) const {
    return first.is_full(queries, keys) && second.is_full(queries, keys);
  }
};

}  // namespace jaxflash
