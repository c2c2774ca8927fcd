#include "cpu/segment_reach.h"

#include <algorithm>

#include "kernels/semantics/pattern.h"

namespace jaxflash::cpu {

constexpr int kGroup = Segments::kGroup;

SegmentReach::SegmentReach(const Side& ids, int examples) : ids_(ids) {
  const int entries = ids.entry(examples - 1) + 1;
  queries_ = bounds_of(Segments::kQueries, entries);
  keys_ = bounds_of(Segments::kKeys, entries);
}

Span SegmentReach::keys_for(int example, Span queries) const {
  return search(keys_, example, Segments::kQueries, queries);
}

Span SegmentReach::queries_for(int example, Span keys) const {
  return search(queries_, example, Segments::kKeys, keys);
}

std::vector<SegmentReach::Bounds> SegmentReach::bounds_of(int side, int entries) const {
  const int groups = ids_.rows;
  std::vector<Bounds> all(i64{entries} * groups);
  for (i64 first = 0; first < i64{entries} * groups; first += groups) {
    Bounds* bounds = all.data() + first;
    for (int group = 0; group < groups; ++group) {
      const int* row = static_cast<const int*>(ids_.data) + (first + group) * ids_.cols;
      const auto own = Segments{{row, 1, ids_.cols}}.summary(side, {0, kGroup});
      const int before = group == 0 ? own.greatest : bounds[group - 1].greatest_so_far;
      bounds[group] = {greater(before, own.greatest), own.least_real};
    }
    for (int group = groups - 1; group > 0; --group) {
      int& least = bounds[group - 1].least_to_come;
      least = lesser(least, bounds[group].least_to_come);
    }
  }
  return all;
}

Span SegmentReach::search(const std::vector<Bounds>& others, int example, int side,
                          Span tokens) const {
  if (others.empty()) return {0, kMaxLength};
  const auto own = Segments{ids_.matrix<int>(example, 0)}.summary(side, tokens);
  const auto first = others.begin() + i64{ids_.entry(example)} * ids_.rows;
  const auto tokens_while = [&](auto holds) {
    const i64 groups = std::partition_point(first, first + ids_.rows, holds) - first;
    // Tokens past the operand's last group repeat it.
    return groups == ids_.rows ? kMaxLength : int(std::min<i64>(groups * kGroup, kMaxLength));
  };
  return {tokens_while([&](Bounds x) { return x.greatest_so_far < own.least_real; }),
          tokens_while([&](Bounds x) { return x.least_to_come <= own.greatest; })};
}

}  // namespace jaxflash::cpu
