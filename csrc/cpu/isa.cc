#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace jaxflash::cpu {
namespace {

enum class Isa { kBaseline, kAvx2, kAvx512 };

Isa widest_allowed() {
  const char* setting = std::getenv("JAXFLASH_CPU_ISA");
  const std::string name = setting ? setting : "";
  if (name == "baseline") return Isa::kBaseline;
  if (name == "avx2") return Isa::kAvx2;
  if (name == "avx512" || name.empty()) return Isa::kAvx512;
  throw std::invalid_argument("JAXFLASH_CPU_ISA is '" + name +
                              "', but must be baseline, avx2 or avx512, or be left unset.");
}

const Kernels& widest_supported([[maybe_unused]] Isa limit) {
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  if (limit >= Isa::kAvx512 && has_avx2 && has_avx512) return kAvx512Kernels;
  if (limit >= Isa::kAvx2 && has_avx2) return kAvx2Kernels;
#endif
  return kBaselineKernels;
}

}  // namespace

const Kernels& best_kernels() {
  static const Kernels& kernels = widest_supported(widest_allowed());
  return kernels;
}

}  // namespace jaxflash::cpu
