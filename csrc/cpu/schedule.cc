#include "cpu/schedule.h"

#include <algorithm>

namespace jaxflash::cpu {
namespace {

constexpr int kTasksPerThread = 4;  // enough to even out tasks of unequal length
constexpr int kMaxKeyTilesPerTask = 4;
constexpr int kWholeProducts = 5, kSplitProducts = 7;

// In multiply-adds: the least that repays waking a thread, and touching the shared task counter.
constexpr double kMinThreadCost = 1 << 20, kMinClaimCost = 1 << 19;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Roughly the multiply-adds of a forward. Short sides are padded to count the copying.
double cost(const Inputs& inputs) {
  constexpr double kPadding = 8;
  const Shape& shape = inputs.shape;
  return shape.problems() * (shape.rows() + kPadding) * (shape.key_length + kPadding) *
         (kPadding + inputs.key.channels + inputs.value.channels);
}

int useful_threads(double cost, int threads) {
  return static_cast<int>(std::clamp<double>(cost / kMinThreadCost, 1, threads));
}

Workload share_out(int64_t tasks, double cost, int threads) {
  return {tasks, 1 + static_cast<int64_t>(tasks * kMinClaimCost / cost),
          static_cast<int>(std::min<int64_t>(threads, tasks))};
}

// Long tasks copy less, and short ones balance better.
int task_length(int64_t problems, int64_t length, int tile_size, int max_tiles, int threads) {
  const int64_t tiles = problems * divide_up(length, tile_size);
  return tile_size * std::clamp<int64_t>(tiles / (threads * kTasksPerThread), 1, max_tiles);
}

// Under a causal mask the last rows see the most keys, so they go first.
RowSpan rows_from_end(int64_t index, int64_t rows, int64_t rows_per_task) {
  const int64_t begin = ((rows - 1) / rows_per_task - index) * rows_per_task;
  return {begin, std::min(begin + rows_per_task, rows)};
}

}  // namespace

ForwardSchedule::ForwardSchedule(const Inputs& inputs, int threads) : rows_(inputs.shape.rows()) {
  const int64_t problems = inputs.shape.problems();
  threads = useful_threads(cost(inputs), threads);
  rows_per_task_ = task_length(problems, rows_, kTileRows, kForwardBlockTiles, threads);
  tasks_per_problem_ = divide_up(rows_, rows_per_task_);
  workload_ = share_out(problems * tasks_per_problem_, cost(inputs), threads);
}

ForwardTask ForwardSchedule::task(int64_t index) const {
  return {index / tasks_per_problem_,
          rows_from_end(index % tasks_per_problem_, rows_, rows_per_task_)};
}

BackwardSchedule::BackwardSchedule(const Inputs& inputs, int threads) : shape_(inputs.shape) {
  const double total_cost = cost(inputs) * kWholeProducts / 2;
  threads = useful_threads(total_cost, threads);
  const int64_t left_over = shape_.problems() % threads;
  const int64_t split = left_over * kSplitProducts < threads * kWholeProducts ? left_over : 0;
  whole_problems_ = shape_.problems() - split;
  rows_per_task_ = task_length(split, shape_.rows(), kTileRows, kBackwardBlockTiles, threads);
  keys_per_task_ = task_length(split, shape_.key_length, kTileKeys, kMaxKeyTilesPerTask, threads);
  row_tasks_ = divide_up(shape_.rows(), rows_per_task_);
  key_tasks_ = ceil_div(shape_.key_length, keys_per_task_);
  workload_ = share_out(whole_problems_ + split * (key_tasks_ + row_tasks_), total_cost, threads);
}

BackwardTask BackwardSchedule::task(int64_t index) const {
  BackwardTask task{index, {0, shape_.rows()}, {0, shape_.key_length}, true, true};
  if (index < whole_problems_) return task;

  task.problem = whole_problems_ + (index - whole_problems_) / (key_tasks_ + row_tasks_);
  const int64_t part = (index - whole_problems_) % (key_tasks_ + row_tasks_);
  if (part < key_tasks_) {
    const int begin = static_cast<int>(part) * keys_per_task_;
    task.keys = task.keys.overlap({begin, begin + keys_per_task_});
    task.finds_dq = false;
  } else {
    task.rows = rows_from_end(part - key_tasks_, shape_.rows(), rows_per_task_);
    task.finds_dk_dv = false;
  }
  return task;
}

}  // namespace jaxflash::cpu
