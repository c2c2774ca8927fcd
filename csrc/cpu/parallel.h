// Shares work between the calling thread and XLA's thread pool.
#pragma once

#include <functional>

#include "xla/ffi/api/ffi.h"

namespace jaxflash::cpu {

// Runs `work` on this thread, and on up to `threads - 1` others that come free before it returns
// here. So `work` must keep taking tasks until none is left. Only threads that have started are
// waited for, which is why a busy pool cannot cause a deadlock. Rethrows what any of them threw.
void run_in_parallel(xla::ffi::ThreadPool& pool, int threads, const std::function<void()>& work);

}  // namespace jaxflash::cpu
