// The XLA FFI handlers of the CPU back end.
//
// B stands for one or more batch axes. Real is float64 for float64 inputs, and float32 otherwise.
// With heads_first, heads come before length in the arrays on the left.
//
//   query, dq    (B, T, N, D)     stats            (B, N, T, 2), Real: max, log(sum(exp(s - max)))
//   key, dk      (B, S, K, D)     d_lse, d_slopes  (B, N, T), Real
//   value, dv    (B, S, K, Dv)    d_bias           like the bias, with leading batch axes whole
//   out, d_out   (B, T, N, Dv)    remainder        like out, uint16: see remainder.h
//
// The inputs are query, key, value and the sides: scale, sequences, bias, slopes, sinks, seeds,
// live_keys and up to 64 patterns, each (B, sequences, heads, rows, cols). All but the query
// may be shared along batch axes, as side.h says. Left out are an option that is off, a d_lse that
// is zero and a remainder or a gradient that is not wanted.
//
// With the attribute fused_kv_heads, which is K, the query has N + 2 K heads: its own, the key's
// and the value's. So has dq, and there is no key, value, dk or dv.
//
// With the attribute tangent, a call gives the tangents of its results. It then takes those of
// query, key, value, bias and sinks, named as in key_tangent, and leaves out those that are zero.
// The forward also takes its own results. The backward also takes the tangents of stats, d_out and
// d_lse, and has the result scratch, which is like d_lse.
//
// The attributes argument_names, argument_axes, result_names and result_axes say which buffer is
// which: see buffers.h. A buffer or an attribute that a handler does not know is an error, so a new
// option needs no new version.
#pragma once

#include "xla/ffi/api/ffi.h"

// inputs -> out, stats, remainder, peaks
// The last is like d_lse, and holds each row's largest visible score, if that is wanted.
// More attributes: version, heads_first, sequences, pattern (see sides.h) and the members of
// numbers.h.
//
// Only the forward takes these:
//   - The attribute page_size with the side page_table. Key and value are then a cache: see
//   pages.h.
//   - The attribute value_dim in place of the value, which is then the key's first channels.
//   - Key and value in float8_e4m3fn, and with them the query, which makes out bfloat16.
//   - With pages, key and value in int8, and key_token_scales and value_token_scales, which are
//     float32 (B, S, K, 1) and multiply them.
//   - A scale for each head, and the side value_scale, which multiplies out.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCpuForward);

// inputs, out, stats, remainder, d_out, d_lse -> dq, dk, dv, d_bias, d_slopes
// Attributes: the forward's, and raw_dq, which leaves dq in Real and not multiplied by the scale.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCpuBackward);

// pages (B, I, K, D), slots (B, tokens, axes in I), new (B, tokens, K, D) -> pages, in place
// B may be no axes. A slot has an index for each axis of I, such as a page and a row, and one that
// is out of range drops its token. No exported program has this call, so it needs no version and
// trusts its shapes.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCpuStore);
