// Cuts a call into tasks that write disjoint results.
//
// Tiles lie on a fixed grid, and each result sums its tiles in order within one task. So the bits
// depend neither on timing, nor on the number of threads, nor on the rest of the batch.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/call.h"
#include "cpu/tile.h"

namespace jaxflash::cpu {

// The most row tiles that share one copy of a key tile. More would spill out of the L2 cache.
constexpr int kForwardBlockTiles = 8, kBackwardBlockTiles = 4;
// The same for the key tiles whose bias gradients a task sums at once.
constexpr int kMaxBiasKeyTiles = 2;

// How tasks are handed to threads.
struct Workload {
  int64_t tasks;
  int64_t tasks_per_claim;
  int threads;
};

struct ProblemId {
  int example, key_head;
};

// The rows and keys of tasks include those that a sequence owns past its lengths.
struct ForwardTask {
  ProblemId problem;
  RowSpan rows;  // at most kForwardBlockTiles tiles
};

class ForwardSchedule {
 public:
  ForwardSchedule(const Inputs& inputs, int threads);

  Workload workload() const { return workload_; }
  ForwardTask task(int64_t index) const;

 private:
  const Inputs& inputs_;
  int64_t rows_per_task_;
  std::vector<int64_t> first_tasks_;  // of each example, and then the number of all
  Workload workload_;
};

// Finding dq takes all the keys, and finding dk and dv takes all the rows.
struct BackwardTask {
  ProblemId problem;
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
  BackwardTask whole(ProblemId problem) const;
  void split(const std::vector<ProblemId>& problems, int threads);

  const Inputs& inputs_;
  std::vector<ProblemId> whole_problems_;
  std::vector<BackwardTask> parts_;
  Workload workload_;
};

// A rectangle of one entry of the bias gradient, and all the scores that it is added to. Along an
// axis that the bias broadcasts, a task takes everything.
struct BiasTask {
  int entry;
  Span key_heads, queries, keys;
};

class BiasSchedule {
 public:
  BiasSchedule(const BackwardCall& call, int threads);

  Workload workload() const { return workload_; }
  BiasTask task(int64_t index) const;

 private:
  Shape shape_;
  int key_heads_per_task_, queries_per_task_, keys_per_task_;
  Workload workload_;
};

}  // namespace jaxflash::cpu
