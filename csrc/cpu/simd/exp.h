// The exponential of a vector, within about one unit in the last place, and tanh, within three.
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

// exp(x) = power * exp(remainder)
template <class Real>
struct Reduced {
  Vector<Real> power, remainder;
};

template <class Real>
[[gnu::always_inline]] inline Reduced<Real> reduce_by_ln2(Vector<Real> x) {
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
  return {(Vector<Real>)((Vector<Bits>)rounded << kFractionBits), r};
}

// For x <= 0 or NaN, as in a softmax. Results that would be about subnormal are zero.
template <class Real>
[[gnu::always_inline]] inline Vector<Real> exp_nonpositive(Vector<Real> x) {
  const auto [power, remainder] = reduce_by_ln2<Real>(x);
  return x < ExpConstants<Real>::kUnderflow ? Vector<Real>{} : exp_series<Real>(remainder) * power;
}

template <class Real>
struct Tanh {
  Vector<Real> value, derivative;
};

// With e = exp(-2|x|), tanh |x| = (1 - e) / (1 + e). The series gives 1 - e without cancellation.
template <class Real>
[[gnu::always_inline]] inline Tanh<Real> tanh_of(Vector<Real> x) {
  const Vector<Real> exponent = x < 0 ? x + x : -(x + x);
  const auto [power, remainder] =
      reduce_by_ln2<Real>(maximum(broadcast(ExpConstants<Real>::kUnderflow), exponent));
  const Vector<Real> excess = exp_series<Real, 1>(remainder) * remainder;
  const Vector<Real> one_minus_e = multiply_add(-power, excess, 1 - power);
  const Vector<Real> one_plus_e = multiply_add(power, excess, 1 + power);
  const Vector<Real> magnitude = one_minus_e / one_plus_e;
  return {x < 0 ? -magnitude : magnitude, (1 - magnitude) * (1 + magnitude)};
}

}  // namespace
}  // namespace jaxflash::cpu
