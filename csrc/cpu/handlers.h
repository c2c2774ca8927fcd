// The XLA FFI handlers of the CPU back end.
//
// Real is float64 for float64 inputs, and float32 otherwise. With heads_first, the arrays of rank 4
// other than stats have their two middle axes swapped.
//
//   query, dq    (B, T, N, D)         scale         (1,) or (B,), Real
//   key, dk      (B, S, K, D)         query_offset  (1,) or (B,), int32
//   value, dv    (B, S, K, Dv)        stats         (B, N, T, 2), Real: max, log(sum(exp(s - max)))
//   out, d_out   (B, T, N, Dv)        d_lse         (B, N, T) or empty, Real
#pragma once

#include "xla/ffi/api/ffi.h"

// (query, key, value, scale, query_offset) -> (out, stats)
// Attributes: version, heads_first, is_causal.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCpuForward);

// (query, key, value, scale, query_offset, out, stats, d_out, d_lse) -> (dq, dk, dv)
// Attributes: the forward's, and raw_dq, which leaves dq in Real and not multiplied by the scale.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCpuBackward);
