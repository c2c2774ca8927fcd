// Turns each example's segment ids into packed sequences, one for each run of equal ids. Kernels
// then start their tiles where the documents start, and need no pattern.
//
// A block objects (see branch.cuh) if that would change the mask, or takes too many sequences.
#pragma once

#include "core/ptx.cuh"
#include "semantics/live.h"
#include "semantics/pattern.h"

namespace jaxflash {

struct DocumentsParams {
  Sequence* table;  // (examples, sequences)
  u32* objections;  // (blocks)
  int sequences;    // at most one for each thread
  Problem problem;  // whose examples are one sequence each, with as many keys as queries
};

template <class Config>
struct DocumentFinder {
  static constexpr int kPadding = -1;

  // Adjacent tokens.
  struct Four {
    int4 queries, keys;  // their ids
    int before;          // the id of the query before them
    u32 dead;
  };
  struct Run {
    int start, id;
  };
  struct Shared {
    Run runs[Config::kThreads];  // in no order
    int count;
  };

  const DocumentsParams& params;
  Shared& shared;
  const int example;
  const Problem& problem = params.problem;
  const Sequence whole = problem.sequence(example);
  const Segments segments = {problem.patterns[0].matrix<int>(example, 0)};

  JF_INLINE Four load(int first) const {
    const auto ids = [&](int side) {
      return load_global(reinterpret_cast<const int4*>(&segments.id(side, first)));
    };
    return {
        ids(Segments::kQueries), ids(Segments::kKeys),
        load_global(&segments.id(Segments::kQueries, greater(first - 1, 0))),
        dead_bits<Config::kHasDeadQueries>(problem.live_queries, first, whole.band.query_length) |
            dead_bits<Config::kHasDeadKeys>(problem.live_keys, first, whole.band.key_length)};
  }

  // Returns false if a token's two ids differ, or if it is dead for another reason than its id.
  JF_INLINE bool note_runs(Four four, int first) const {
    const int of_queries[] = {four.queries.x, four.queries.y, four.queries.z, four.queries.w};
    const int of_keys[] = {four.keys.x, four.keys.y, four.keys.z, four.keys.w};
    int last = id_of(four.before, first - 1);
    bool is_regular = true;
    JF_UNROLL for (int n = 0; n < 4; ++n) {
      const int token = first + n, id = id_of(of_queries[n], token);
      is_regular &= id == id_of(of_keys[n], token) & (id == kPadding | !(four.dead >> n & 1));
      if (token < problem.query_rows && (token == 0 || id != last)) note({token, id});
      last = id;
    }
    return is_regular;
  }

  // By the whole block. Each load is in flight while the tokens before it are looked at.
  JF_INLINE bool note_all_runs() const {
    const int rows = problem.query_rows;
    const auto load_within = [&](int first) { return load(lesser(first, rows - 1 & -4)); };
    bool is_regular = true;
    Four next = load_within(4 * threadIdx.x);
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < rows; first += 4 * Config::kThreads) {
      const Four four = next;
      next = load_within(first + 4 * Config::kThreads);
      is_regular &= note_runs(four, first);
    }
    return is_regular;
  }

  // Each thread writes one sequence. Returns false if its id has another run, or if some run is
  // left without one.
  JF_INLINE bool write_sequence() const {
    const int rows = problem.query_rows, count = shared.count;
    if (count > params.sequences) return false;
    Sequence* const table = params.table + i64(example) * params.sequences;
    if (threadIdx.x >= count) {
      if (threadIdx.x < params.sequences) table[threadIdx.x] = sequence({rows, rows}, kPadding);
      return true;
    }
    const Run own = shared.runs[threadIdx.x];
    int earlier = 0, end = rows, alike = 0;
    for (int n = 0; n < count; ++n) {
      const Run other = shared.runs[n];
      earlier += other.start < own.start, alike += other.id == own.id;
      if (other.start > own.start) end = lesser(end, other.start);
    }
    table[earlier] = sequence({own.start, end}, own.id);
    return own.id == kPadding || alike == 1;
  }

 private:
  JF_INLINE int id_of(int given, int token) const {
    const int end = greater(whole.band.query_length, whole.band.key_length);
    return given < 0 || token >= end ? kPadding : given;
  }

  // Of four tokens, as far as they are within the length.
  template <bool kHasAny>
  JF_INLINE u32 dead_bits(const Side& live, int first, int length) const {
    if (!kHasAny) return 0;
    const u32 word = load_global(live.matrix<u32>(example, 0).data + first / 32);
    return ~word >> first % 32 & (1 << lesser(greater(length - first, 0), 4)) - 1;
  }

  JF_INLINE void note(Run run) const {
    const int place = atomicAdd(&shared.count, 1);
    if (place < params.sequences) shared.runs[place] = run;
  }

  // Queries and keys start together, so the diagonals stay. A query of padding still sees its sink,
  // but may hold anything, which must not reach a gradient.
  JF_INLINE Sequence sequence(Span tokens, int id) const {
    const bool has_keys = id != kPadding, has_queries = has_keys || !Config::kHasDeadQueries;
    Band band = whole.band;
    band.query_length = has_queries ? tokens.overlap(whole.band.queries()).size() : 0;
    band.key_length = has_keys ? tokens.overlap(whole.band.keys()).size() : 0;
    return {tokens.begin, tokens.size(), tokens.begin, tokens.size(), band, whole.query_offset};
  }
};

template <class Config>
JF_INLINE void find_documents(const DocumentsParams& params) {
  using Finder = DocumentFinder<Config>;
  __shared__ typename Finder::Shared shared;
  bool is_regular = true;
#pragma unroll 1
  for (int example = blockIdx.x; example < params.problem.batch; example += gridDim.x) {
    const Finder finder = {params, shared, example};
    if (threadIdx.x == 0) shared.count = 0;
    __syncthreads();
    is_regular &= finder.note_all_runs();
    __syncthreads();
    is_regular = __syncthreads_and(is_regular & finder.write_sequence());
  }
  if (threadIdx.x == 0) params.objections[blockIdx.x] = !is_regular;
}

}  // namespace jaxflash
