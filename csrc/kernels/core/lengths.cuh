// Where a kernel finds each sequence's band.
//
// With Config::kReadsLengths, `Problem::sequences` holds only the caller's `kv_lengths`, unchecked.
// The kernel then does the work of Python's `sequences.table` and `page_checks.lacks_keys`, which
// saves decoding two launches. Every query is used, and the last lines up with the last key.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

template <class Config>
constexpr bool kReadsLengths = requires { requires Config::kReadsLengths; };

template <class Config>
JF_INLINE decltype(auto) sequence_of(const Problem& problem, int example) {
  if constexpr (kReadsLengths<Config>) {
    const int queries = problem.query_rows, span = problem.page_table.cols * Config::kPageSize;
    const int keys = lesser(greater(problem.sequences.scalar<int>(example, 0), 0), span);
    const int high = Config::kIsCausal ? keys - queries : kMaxShift;
    return Sequence{0, queries, 0, span, {queries, keys, -kMaxShift, high}, keys - queries};
  } else {
    return problem.sequence(example);
  }
}

// By a whole warp: whether the given length is out of range, or any of these keys has no page.
template <class Config>
JF_INLINE bool lacks_keys(const Problem& problem, int example, int length, Span keys) {
  const PageTable table = problem.pages_of(example, Config::kPageSize);
  const Span columns = keys.overlap({0, length}).tiles(Config::kPageSize);
  bool lacks = problem.sequences.scalar<int>(example, 0) != length;
#pragma unroll 2
  for (int column = columns.begin + lane_index(); column < columns.end; column += 32)
    lacks |= u32(load_global(table.numbers.data + column)) >= u32(table.pages);
  return __any_sync(kAllLanes, lacks);
}

}  // namespace jaxflash
