// A call may end in two branches of launches, of which the device picks one. The kernel before them
// leaves a word for each of its blocks, and the first branch runs unless any of those objects.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

// Aligned as any parameters may be, so that it is known where those end.
struct alignas(64) Branch {
  const u32* objections;
  int count;
  int is_second;
};

template <class Params>
struct InBranch : Params {
  Branch branch;
};

// By the whole block, which must end at once if this is false.
template <bool kFollowsChoice>
JF_INLINE bool is_taken(const Branch& branch) {
  if (kFollowsChoice) follow_last_kernel();
  u32 objects = 0;
#pragma unroll 1
  for (int n = threadIdx.x; n < branch.count; n += blockDim.x) objects |= branch.objections[n];
  if (bool(__syncthreads_or(objects)) == bool(branch.is_second)) return true;
  // The skipped kernels all pass while the last one that works still runs. Only one block of each
  // waits, so that the call does not end before that one.
  if (blockIdx.x == 0) let_next_kernel_start(), await_last_kernel();
  return false;
}

}  // namespace jaxflash
