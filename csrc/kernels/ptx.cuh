// Number types, and wrappers for single instructions.
#pragma once

#include "params.h"

namespace jaxflash {

constexpr u32 kAllLanes = ~0u;
constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
constexpr float kLowest = -3.4028234663852886e38f;

JF_INLINE float infinity() { return __int_as_float(0x7f800000); }

struct Pair {
  float low, high;
};

// An element type is what the tensor cores multiply. Results are written as its Stored type.
struct Bfloat16 {
  using Stored = Bfloat16;
  static constexpr int kTerms = 1;
  static constexpr bool kIsExact = false;
  unsigned short bits;

  static JF_INLINE u32 pack(float low, float high) {
    u32 packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
  }
  static JF_INLINE Pair unpack(u32 packed) {
    return {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
  }
};

struct Float16 {
  using Stored = Float16;
  static constexpr int kTerms = 1;
  static constexpr bool kIsExact = false;
  unsigned short bits;

  static JF_INLINE u32 pack(float low, float high) {
    u32 packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
  }
  static JF_INLINE Pair unpack(u32 packed) {
    Pair pair;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(pair.low), "=f"(pair.high)
        : "r"(packed));
    return pair;
  }
};

// A float32 as a sum of bfloat16 terms, the largest first. Two hold 16 of its bits, and three all.
// A token has all the channels of one term, and then those of the next.
template <int kCount>
struct Float32Terms : Bfloat16 {
  using Stored = float;
  static constexpr int kTerms = kCount;
  static constexpr bool kIsExact = kCount == 3;  // so nothing else may lose bits either
};

// The products of two numbers' terms that are large enough to matter, from the smallest up.
struct TermPair {
  int left, right;

  static JF_INLINE constexpr int count(int terms) { return terms * (terms + 1) / 2; }
  static JF_INLINE constexpr TermPair of(int pair, int terms) {
    const int from_largest = count(terms) - 1 - pair;
    const int order = from_largest >= 3 ? 2 : from_largest >= 1, left = from_largest - count(order);
    return {left, order - left};
  }
};

JF_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JF_INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

JF_INLINE int lane_index() { return threadIdx.x % 32; }
JF_INLINE int warp_index() { return threadIdx.x / 32; }

// Tells the compiler that all lanes hold one value, so that it may live in a uniform register.
template <class T>
JF_INLINE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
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

JF_INLINE u32 transpose_matrix(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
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

JF_INLINE u32 load_acquire(const u32* address) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

JF_INLINE void increment_release(u32* address) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(address) : "memory");
}

}  // namespace jaxflash
