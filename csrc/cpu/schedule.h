// Cuts a call into tasks that write disjoint results.
//
// Tiles lie on a fixed grid, and each result sums its tiles in order within one task. So the bits
// depend neither on timing, nor on the number of threads, nor on the rest of the batch.
#pragma once

#include <cstdint>

#include "cpu/call.h"
#include "kernels/mask.h"

namespace jaxflash::cpu {

constexpr int kTileRows = 64, kTileKeys = 128;

// The most row tiles that share one copy of a key tile. More would spill out of the L2 cache.
constexpr int kForwardBlockTiles = 8, kBackwardBlockTiles = 4;

struct RowSpan {
  int64_t begin, end;
};

// How tasks are handed to threads.
struct Workload {
  int64_t tasks;
  int64_t tasks_per_claim;
  int threads;
};

struct ForwardTask {
  int64_t problem;
  RowSpan rows;  // at most kForwardBlockTiles tiles
};

class ForwardSchedule {
 public:
  ForwardSchedule(const Inputs& inputs, int threads);

  Workload workload() const { return workload_; }
  ForwardTask task(int64_t index) const;

 private:
  int64_t rows_, rows_per_task_, tasks_per_problem_;
  Workload workload_;
};

// Finding dq takes all the keys, and finding dk and dv takes all the rows.
struct BackwardTask {
  int64_t problem;
  RowSpan rows;
  Span keys;
  bool finds_dq, finds_dk_dv;
};

// A problem done as one task costs five products a tile. Those that would leave too many threads
// idle are split into tasks for dq and tasks for dk and dv, which cost seven between them.
class BackwardSchedule {
 public:
  BackwardSchedule(const Inputs& inputs, int threads);

  Workload workload() const { return workload_; }
  BackwardTask task(int64_t index) const;

 private:
  Shape shape_;
  int64_t whole_problems_;
  int64_t rows_per_task_, row_tasks_;
  int keys_per_task_, key_tasks_;
  Workload workload_;
};

}  // namespace jaxflash::cpu
