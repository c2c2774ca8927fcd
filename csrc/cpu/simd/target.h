// What a file needs in order to compile the headers of this folder for one instruction set.
//
// The linker keeps any one copy of an inline function, so a copy built with -mavx512f could end up
// running on every processor. Instead, the wider set is on only between JF_BEGIN_TARGET and
// JF_END_TARGET, and all that is defined there has internal linkage. For that to hold, every header
// from outside this folder must be included here, and not by the other headers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <new>
#include <optional>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/half.h"
#include "cpu/isa.h"
#include "cpu/tile_mask.h"
#include "kernels/semantics/dropout.h"
#include "kernels/semantics/live.h"
#include "kernels/semantics/pages.h"
#include "kernels/semantics/remainder.h"

#define JF_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define JF_BEGIN_TARGET(features) \
  JF_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JF_END_TARGET JF_PRAGMA(clang attribute pop)
#else
#define JF_BEGIN_TARGET(features) JF_PRAGMA(GCC push_options) JF_PRAGMA(GCC target(features))
#define JF_END_TARGET JF_PRAGMA(GCC pop_options)
#endif
