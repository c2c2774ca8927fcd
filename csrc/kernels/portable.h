// What the headers that both the CPU and the GPU include need from their compiler.
#pragma once

#ifdef __CUDACC__
#define JF_INLINE __device__ __forceinline__
#else
#define JF_INLINE inline
#endif

namespace jaxflash {

JF_INLINE constexpr int lesser(int a, int b) { return a < b ? a : b; }
JF_INLINE constexpr int greater(int a, int b) { return a > b ? a : b; }
JF_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace jaxflash
