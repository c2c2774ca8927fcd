// The one custom call behind every GPU kernel. docs/kernels.md describes its launch list.
#pragma once

#include "xla/ffi/api/ffi.h"

// Loads the call's kernels ahead of execution, which XLA may be capturing in a graph.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCudaLoad);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxflashCudaLaunch);
