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
    const int queries = problem.query_rows, span = problem.page_table.cols * Config::kKeysInPage;
    const int keys = lesser(greater(problem.sequences.scalar<int>(example, 0), 0), span);
    const int high = Config::kIsCausal ? keys - queries : kMaxShift;
    return Sequence{0, queries, 0, span, {queries, keys, -kMaxShift, high}, keys - queries};
  } else {
    return problem.sequence(example);
  }
}

JF_INLINE float not_a_number() { return __int_as_float(0x7fffffff); }

// By a whole warp: whether the given length is out of range, or any of these keys has no page.
template <class Config, int kLoadsAtOnce>
JF_INLINE bool lacks_keys(const Problem& problem, int example, int length, Span keys) {
  const PageTable table = problem.pages_of(example, Config::kKeysInPage);
  const Span columns = keys.overlap({0, length}).tiles(Config::kKeysInPage);
  bool lacks = problem.sequences.scalar<int>(example, 0) != length;
#pragma unroll 1
  for (int first = columns.begin + lane_index(); first < columns.end; first += 32 * kLoadsAtOnce) {
    JF_UNROLL for (int n = 0; n < kLoadsAtOnce; ++n) {
      const int page = load_global(table.numbers.data + lesser(first + 32 * n, columns.end - 1));
      lacks |= u32(page) >= u32(table.pages);
    }
  }
  return __any_sync(kAllLanes, lacks);
}

}  // namespace jaxflash
