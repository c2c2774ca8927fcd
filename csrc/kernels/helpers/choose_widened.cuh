// Divides packed sequences between two forwards. Those with many queries get pages in a 16-bit copy
// of the cache, while it has room, and the others stay in place. It runs as one block.
#pragma once

#include "helpers/block_sums.cuh"
#include "helpers/widen_chosen.cuh"

namespace jaxflash {

struct ChooseWidenedParams {
  Sequence *of_copy, *in_place;  // tables, in each of which the other's sequences own no rows
  int* page_table;               // of the copy
  CopiedPage* pages;
  int columns, room;  // of that table, and the copy's pages
  int least_queries;
  Problem problem;
};

template <class Config>
JF_INLINE void choose_widened(const ChooseWidenedParams& params) {
  const Problem& problem = params.problem;
  const Span examples =
      Span{0, problem.batch * problem.sequences_per_batch}.part(threadIdx.x, Config::kThreads);
  const auto wanted_pages = [&](Band band) {
    const Span pages = keys_to_widen(band).tiles(kCopiedPageSize);
    return band.query_length >= params.least_queries && pages.size() <= params.room ? pages
                                                                                    : Span{0, 0};
  };
  for (int page = threadIdx.x; page < params.room; page += Config::kThreads)
    params.pages[page] = {CopiedPage::kUnused};
  u64 own[1] = {};
  for (int example = examples.begin; example < examples.end; ++example)
    own[0] += wanted_pages(problem.sequence(example).band).size();
  u64 taken = BlockSums<1, Config::kThreads>(own).before[0];

  for (int example = examples.begin; example < examples.end; ++example) {
    const Sequence sequence = problem.sequence(example), absent = {sequence.query_start};
    const Span pages = wanted_pages(sequence.band);
    const bool is_copied = !pages.empty() && taken + pages.size() <= params.room;
    params.of_copy[example] = is_copied ? sequence : absent;
    params.in_place[example] = is_copied ? absent : sequence;
    for (int n = 0; is_copied && n < pages.size(); ++n) {
      params.pages[taken + n] = {example, pages.begin + n};
      params.page_table[i64(example) * params.columns + pages.begin + n] = taken + n;
    }
    taken += pages.size();
  }
}

}  // namespace jaxflash
