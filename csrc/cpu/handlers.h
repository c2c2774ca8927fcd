// The XLA FFI handlers of the CPU back end.
//
// Real is float64 for float64 inputs, and float32 otherwise. With heads_first, the arrays of rank 4
// other than stats have their two middle axes swapped.
//
//   query, dq    (B, T, N, D)         stats            (B, N, T, 2), Real: max, log(sum(exp(s -
//   max))) key, dk      (B, S, K, D)         d_lse, d_slopes  (B, N, T), Real value, dv    (B, S,
//   K, Dv)        d_bias           like the bias out, d_out   (B, T, N, Dv)
//
// The inputs are (query, key, value, scale, sequences, bias, slopes, sinks, seeds, patterns...),
// whose side operands are laid out as side.h says. An empty array stands for an option that is off,
// a cotangent that is zero or a gradient that is not wanted.
#pragma once

#include "xla/ffi/api/ffi.h"

// (inputs...) -> (out, stats)
// Attributes: version, heads_first, sequences, and those of sides.h.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCpuForward);

// (out, stats, d_out, d_lse, inputs...) -> (dq, dk, dv, d_bias, d_slopes)
// Attributes: the forward's, and raw_dq, which leaves dq in Real and not multiplied by the scale.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCpuBackward);
