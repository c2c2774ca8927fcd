// Instructions that C++ has no words for, and the few idioms that every kernel builds from them.
#pragma once

#include "core/params.h"

namespace jaxflash {

constexpr u32 kAllLanes = ~0u;
constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
constexpr float kLowest = -3.4028234663852886e38f, kLeastNormal = 1.1754943508222875e-38f;

JF_INLINE float infinity() { return __int_as_float(0x7f800000); }

JF_INLINE void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

JF_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900 && !defined(JF_ENDS_CALL)
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel may start while the one before it ends, which saves some microseconds. This waits for
// that one, and then lets the next start. So all earlier ones have ended when a kernel starts, and
// it must call this before it writes to global memory, or reads what the last one wrote.
//
// The wait does not hold back a load through the read-only cache (`__ldg`). So our kernels use
// none, and a call's last kernel does not let XLA's, which do, start early.
JF_INLINE void follow_last_kernel() { await_last_kernel(), let_next_kernel_start(); }

template <class T>
JF_INLINE T load_global(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

JF_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JF_INLINE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
JF_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JF_INLINE RowStats row_stats(float max, float sum) {
  return {max, sum == 0.f ? kLowest : fast_log2(sum) * kLn2};
}

JF_INLINE int lane_index() { return threadIdx.x % 32; }
// The same, for warps with few registers. Nothing that depends on it is kept across a loop.
JF_INLINE int fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}
JF_INLINE int warp_index() { return threadIdx.x / 32; }

// Tells the compiler that all lanes hold one value, so that it may live in a uniform register.
template <class T>
JF_INLINE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Over this lane and those before it.
template <class T>
JF_INLINE T running_sum(T value) {
  JF_UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, lanes);
    if (lane_index() >= lanes) value += earlier;
  }
  return value;
}

template <class Config, class Shared>
JF_INLINE Shared& shared_storage() {
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

JF_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Loads four 8 x 8 matrices. Lanes 8m to 8m + 7 give the addresses of matrix m's rows.
template <bool kTransposed>
JF_INLINE void load_matrices(u32* to, u32 row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// An L2 policy for what is read once, so that it pushes nothing else out.
JF_INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Copies 16, 8 or 4 bytes in the background, or writes zeros.
template <int kBytes = 16, bool kIsReadOnce = false>
JF_INLINE void start_copy(u32 to, const void* from, bool exists = true) {
  if constexpr (kBytes == 16 && kIsReadOnce) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
        "l"(from), "r"(exists ? 16 : 0), "l"(evict_first())
        : "memory");
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? kBytes : 0), "n"(kBytes)
                 : "memory");
  }
}

JF_INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a group of copies, which may be empty.
JF_INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kNewestGroups>
JF_INLINE void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kNewestGroups) : "memory");
}

// At a named barrier, for which kThreads threads count in all.
template <int kThreads>
JF_INLINE void meet(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}
template <int kThreads>
JF_INLINE void arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

JF_INLINE u32 transpose_matrix(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// Left to itself, the compiler splits some of these stores into four.
JF_INLINE void store_to_global(void* address, uint4 x, bool condition = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(
          address),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(int(condition)));
}

// For what should be the first to leave L2.
JF_INLINE void store_streaming(void* address, u32 x) {
  asm volatile("st.global.cs.b32 [%0], %1;" ::"l"(address), "r"(x) : "memory");
}

JF_INLINE void add_to_global(float2* address, float2 x) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(x.x), "f"(x.y)
               : "memory");
}

JF_INLINE void add_to_global(float4* address, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(x.x), "f"(x.y),
               "f"(x.z), "f"(x.w)
               : "memory");
}

// Does at most one of the two, with no branch.
JF_INLINE void store_or_add(float4* address, float4 x, bool stores, bool adds) {
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %5, 0; setp.ne.b32 q, %6, 0;"
      "@p st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};"
      "@q red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(address),
      "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(int(stores)), "r"(int(adds))
      : "memory");
}

JF_INLINE u64 load_relaxed(const u64* address) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

JF_INLINE u64 load_acquire(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

JF_INLINE u32 increment_ordered(u32* address) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(old)
               : "l"(address)
               : "memory");
  return old;
}

JF_INLINE void raise_to(u32* address, u32 value, bool condition) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.max.u32 [%0], %1;}" ::"l"(address),
      "r"(value), "r"(int(condition)));
}

JF_INLINE void add_relaxed(u64* address, u64 amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(amount) : "memory");
}

JF_INLINE void increment_release(u64* address) {
  asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(address) : "memory");
}

}  // namespace jaxflash
