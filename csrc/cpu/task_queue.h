// Hands each task number to exactly one of the threads that ask.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/schedule.h"

namespace jaxflash::cpu {

class TaskQueue {
 public:
  struct Claim {
    int64_t begin, end;
  };

  explicit TaskQueue(Workload workload) : workload_(workload) {}

  // Returns false once no task is left.
  bool claim(Claim& tasks) {
    tasks.begin = next_.fetch_add(workload_.tasks_per_claim, std::memory_order_relaxed);
    tasks.end = std::min(tasks.begin + workload_.tasks_per_claim, workload_.tasks);
    return tasks.begin < tasks.end;
  }

 private:
  const Workload workload_;
  std::atomic<int64_t> next_{0};
};

}  // namespace jaxflash::cpu
