#include "cpu/schedule.h"

#include <algorithm>
#include <numeric>

namespace jaxflash::cpu {
namespace {

constexpr int kTasksPerThread = 4;  // enough to even out tasks of unequal length
constexpr int kMaxKeyTilesPerTask = 4;
constexpr int kWholeProducts = 5, kSplitProducts = 7;

// In multiply-adds: the least that repays waking a thread, and touching the shared task counter.
constexpr double kMinThreadCost = 1 << 20, kMinClaimCost = 1 << 19;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Roughly the multiply-adds of one problem's forward. Short sides are padded to count the copying.
double problem_cost(const Inputs& inputs, int example) {
  constexpr double kPadding = 8;
  const Band band = inputs.sides.sequence(example).band;
  return (inputs.shape.rows(band.query_length) + kPadding) * (band.key_length + kPadding) *
         (kPadding + inputs.key.channels + inputs.value.channels);
}

double forward_cost(const Inputs& inputs) {
  double cost = 0;
  for (int example = 0; example < inputs.shape.examples(); ++example)
    cost += problem_cost(inputs, example);
  return cost * inputs.shape.key_heads;
}

int useful_threads(double cost, int threads) {
  return static_cast<int>(std::clamp<double>(cost / kMinThreadCost, 1, threads));
}

Workload share_out(int64_t tasks, double cost, int threads) {
  return {tasks, 1 + static_cast<int64_t>(tasks * kMinClaimCost / cost),
          static_cast<int>(std::min<int64_t>(threads, tasks))};
}

// Long tasks copy less, and short ones balance better.
int tiles_per_task(int64_t tiles, int max_tiles, int threads) {
  return std::clamp<int64_t>(tiles / (threads * kTasksPerThread), 1, max_tiles);
}

// Under a causal mask the last rows see the most keys, so they go first.
RowSpan rows_from_end(int64_t index, int64_t rows, int64_t rows_per_task) {
  const int64_t begin = ((rows - 1) / rows_per_task - index) * rows_per_task;
  return {begin, std::min(begin + rows_per_task, rows)};
}

int64_t owned_rows(const Inputs& inputs, int example) {
  return inputs.shape.rows(inputs.sides.sequence(example).query_rows);
}

// Takes the last digit off a number whose digits count runs of `size` within `length`.
Span take_run(int64_t& number, int size, int length) {
  const int runs = divide_up(length, size), run = number % runs;
  number /= runs;
  return {run * size, run * size + lesser(size, length - run * size)};
}

}  // namespace

ForwardSchedule::ForwardSchedule(const Inputs& inputs, int threads)
    : inputs_(inputs), first_tasks_{0} {
  const Shape& shape = inputs.shape;
  const double cost = forward_cost(inputs);
  threads = useful_threads(cost, threads);
  const int64_t tiles =
      divide_up(shape.rows(shape.query_length), kTileRows) * shape.batch_size * shape.key_heads;
  rows_per_task_ = kTileRows * tiles_per_task(tiles, kForwardBlockTiles, threads);
  for (int example = 0; example < shape.examples(); ++example) {
    const int64_t tasks = divide_up(owned_rows(inputs, example), rows_per_task_) * shape.key_heads;
    first_tasks_.push_back(first_tasks_.back() + tasks);
  }
  workload_ = share_out(first_tasks_.back(), cost, threads);
}

ForwardTask ForwardSchedule::task(int64_t index) const {
  const auto first = std::upper_bound(first_tasks_.begin(), first_tasks_.end(), index) - 1;
  const int example = first - first_tasks_.begin();
  const int64_t rows = owned_rows(inputs_, example), parts = divide_up(rows, rows_per_task_);
  index -= *first;
  return {{example, static_cast<int>(index / parts)},
          rows_from_end(index % parts, rows, rows_per_task_)};
}

BackwardSchedule::BackwardSchedule(const Inputs& inputs, int threads) : inputs_(inputs) {
  const double forward = forward_cost(inputs), cost = forward * kWholeProducts / 2;
  threads = useful_threads(cost, threads);

  // The dearest go first, so that the cheapest can fill the gaps at the end.
  std::vector<int> examples(inputs.shape.examples());
  std::iota(examples.begin(), examples.end(), 0);
  std::stable_sort(examples.begin(), examples.end(),
                   [&](int a, int b) { return problem_cost(inputs, a) > problem_cost(inputs, b); });
  std::vector<ProblemId> to_split, without_scores;
  for (int example : examples) {
    const Band band = inputs.sides.sequence(example).band;
    const bool outlasts_the_rest =
        problem_cost(inputs, example) * kWholeProducts * threads > forward * kSplitProducts;
    auto& list = band.keys_for(band.queries()).empty() ? without_scores
                 : outlasts_the_rest                   ? to_split
                                                       : whole_problems_;
    for (int head = 0; head < inputs.shape.key_heads; ++head) list.push_back({example, head});
  }
  const int left_over = whole_problems_.size() % threads;
  if (int64_t{left_over} * kSplitProducts < threads * kWholeProducts) {
    to_split.insert(to_split.end(), whole_problems_.end() - left_over, whole_problems_.end());
    whole_problems_.resize(whole_problems_.size() - left_over);
  }
  whole_problems_.insert(whole_problems_.end(), without_scores.begin(), without_scores.end());
  split(to_split, threads);
  workload_ = share_out(whole_problems_.size() + parts_.size(), cost, threads);
}

BackwardTask BackwardSchedule::task(int64_t index) const {
  const int64_t wholes = whole_problems_.size();
  return index < wholes ? whole(whole_problems_[index]) : parts_[index - wholes];
}

BackwardTask BackwardSchedule::whole(ProblemId problem) const {
  const Sequence sequence = inputs_.sides.sequence(problem.example);
  return {
      problem, {0, inputs_.shape.rows(sequence.query_rows)}, {0, sequence.key_rows}, true, true};
}

void BackwardSchedule::split(const std::vector<ProblemId>& problems, int threads) {
  int64_t row_tiles = 0, key_tiles = 0;
  for (ProblemId problem : problems) {
    const Band band = inputs_.sides.sequence(problem.example).band;
    row_tiles += divide_up(inputs_.shape.rows(band.query_length), kTileRows);
    key_tiles += divide_up(band.key_length, kTileKeys);
  }
  const int rows_per_task = kTileRows * tiles_per_task(row_tiles, kBackwardBlockTiles, threads);
  const int keys_per_task = kTileKeys * tiles_per_task(key_tiles, kMaxKeyTilesPerTask, threads);
  for (ProblemId problem : problems) {
    const BackwardTask all = whole(problem);
    for (int part = 0; part < ceil_div(all.keys.end, keys_per_task); ++part) {
      parts_.push_back({problem, all.rows, keys_in(part, keys_per_task, all.keys), false, true});
    }
    for (int64_t part = 0; part < divide_up(all.rows.end, rows_per_task); ++part) {
      parts_.push_back(
          {problem, rows_from_end(part, all.rows.end, rows_per_task), all.keys, true, false});
    }
  }
}

BiasSchedule::BiasSchedule(const BackwardCall& call, int threads) : shape_(call.inputs.shape) {
  // The size of a task can change the order of its sums, so it must not follow the real number.
  constexpr int kAssumedThreads = 16;
  const Side& bias = call.inputs.sides.bias;
  const int64_t matrices = int64_t{shape_.examples() / call.d_bias.sharing.outer_examples} *
                           lesser(bias.heads, shape_.key_heads);
  const int64_t tiles = matrices *
                        (bias.rows == 1 ? 1 : divide_up(shape_.rows(bias.rows), kTileRows)) *
                        ceil_div(bias.cols, kTileKeys);
  const int key_tiles = tiles_per_task(tiles, kMaxBiasKeyTiles, kAssumedThreads);
  const int row_tiles = tiles_per_task(tiles / key_tiles, kBackwardBlockTiles, kAssumedThreads);
  key_heads_per_task_ = bias.heads == 1 ? shape_.key_heads : 1;
  queries_per_task_ =
      bias.rows == 1 ? shape_.query_length : greater(row_tiles * kTileRows / shape_.group_size, 1);
  keys_per_task_ = bias.cols == 1 ? shape_.key_length : key_tiles * kTileKeys;
  const int64_t tasks = matrices * ceil_div(shape_.query_length, queries_per_task_) *
                        ceil_div(shape_.key_length, keys_per_task_);
  const double cost = forward_cost(call.inputs);
  workload_ = share_out(tasks, cost, useful_threads(cost, threads));
}

BiasTask BiasSchedule::task(int64_t index) const {
  const Span keys = take_run(index, keys_per_task_, shape_.key_length);
  const Span queries = take_run(index, queries_per_task_, shape_.query_length);
  const Span key_heads = take_run(index, key_heads_per_task_, shape_.key_heads);
  return {static_cast<int>(index), key_heads, queries, keys};
}

}  // namespace jaxflash::cpu
