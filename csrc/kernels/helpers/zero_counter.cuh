// Zeroes a work counter. Unlike a memset, this lets the next kernel start early.
#pragma once

#include "core/ptx.cuh"

namespace jaxflash {

struct CounterParams {
  u32* counter;
};

template <class Config>
JF_INLINE void zero_counter(const CounterParams& params) {
  *params.counter = 0;
}

}  // namespace jaxflash
