// The kernels for any processor: SSE2 on x86-64, NEON on ARM.
#include "cpu/simd/target.h"

namespace jaxflash::cpu {
namespace {

constexpr int kVectorBytes = 16, kStripVectors = 2;

template <class V>
V multiply_add(V a, V b, V c) {
  return a * b + c;
}

}  // namespace
}  // namespace jaxflash::cpu

#include "cpu/simd/kernels.h"

const jaxflash::cpu::Kernels jaxflash::cpu::kBaselineKernels = kKernels;
