#include "cpu/parallel.h"

#include <cfenv>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jaxflash::cpu {
namespace {

// Outlives the call, because the pool may start a helper long after the work is done.
class Team {
 public:
  explicit Team(const std::function<void()>& work) : work_(&work) { std::fegetenv(&environment_); }

  void help() {
    std::unique_lock lock(mutex_);
    const std::function<void()>* work = work_;
    if (!work) return;
    ++helpers_;
    lock.unlock();

    // Whether subnormals are flushed must not depend on which thread takes a task.
    std::fenv_t own_environment;
    std::fegetenv(&own_environment);
    std::fesetenv(&environment_);
    attempt(*work);
    std::fesetenv(&own_environment);

    lock.lock();
    if (--helpers_ == 0) idle_.notify_one();
  }

  template <class Action>
  void attempt(const Action& action) {
    try {
      action();
    } catch (...) {
      std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  void disband() {
    std::unique_lock lock(mutex_);
    work_ = nullptr;
    idle_.wait(lock, [this] { return helpers_ == 0; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  const std::function<void()>* work_;
  int helpers_ = 0;
  std::exception_ptr failure_;
  std::fenv_t environment_;
};

}  // namespace

void run_in_parallel(xla::ffi::ThreadPool& pool, int threads, const std::function<void()>& work) {
  if (threads == 1) return work();
  const auto team = std::make_shared<Team>(work);
  team->attempt([&] {
    for (int helper = 1; helper < threads; ++helper) pool.Schedule([team] { team->help(); });
    work();
  });
  team->disband();
}

}  // namespace jaxflash::cpu
