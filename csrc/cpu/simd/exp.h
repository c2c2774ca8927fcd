// The exponential of a vector, within about one unit in the last place.
#pragma once

#include "cpu/simd/vector.h"

namespace jaxflash::cpu {
namespace {

// ln 2 comes in two parts. The first is short enough for its multiples to be exact.
template <class Real>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  using Bits = uint32_t;
  static constexpr int kDegree = 7;
  static constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f, kUnderflow = -87;
};

template <>
struct ExpConstants<double> {
  using Bits = uint64_t;
  static constexpr int kDegree = 13;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr double kUnderflow = -708;
};

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }

// The terms of exp's Taylor series from r^kTerm on, divided by r^kTerm.
template <class Real, int kTerm = 0>
[[gnu::always_inline]] inline Vector<Real> exp_series(Vector<Real> r) {
  constexpr Real kCoefficient = 1 / factorial(kTerm);
  if constexpr (kTerm == ExpConstants<Real>::kDegree) {
    return broadcast(kCoefficient);
  } else {
    return multiply_add(exp_series<Real, kTerm + 1>(r), r, broadcast(kCoefficient));
  }
}

// For x <= 0 or NaN, as in a softmax. Results that would be about subnormal are zero.
template <class Real>
[[gnu::always_inline]] inline Vector<Real> exp_nonpositive(Vector<Real> x) {
  using Constants = ExpConstants<Real>;
  using Bits = typename Constants::Bits;
  constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
  constexpr Real kLog2E = 1.4426950408889634;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr Real kRounder = (Bits{3} << (kFractionBits - 1)) + kExponentBias;

  const Vector<Real> rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Vector<Real> n = rounded - kRounder;
  Vector<Real> r = multiply_add(n, broadcast(-Constants::kLn2High), x);
  r = multiply_add(n, broadcast(-Constants::kLn2Low), r);
  const auto power = (Vector<Real>)((Vector<Bits>)rounded << kFractionBits);
  return x < Constants::kUnderflow ? Vector<Real>{} : exp_series<Real>(r) * power;
}

}  // namespace
}  // namespace jaxflash::cpu
