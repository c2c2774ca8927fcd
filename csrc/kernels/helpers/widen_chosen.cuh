// widen_pages.cuh for packed sequences: it fills the pages that choose_widened.cuh has given out.
#pragma once

#include "helpers/widen_pages.cuh"

namespace jaxflash {

constexpr int kCopiedPageSize = 128;

struct alignas(8) CopiedPage {
  static constexpr int kUnused = -1;
  int example;
  int place;  // among that sequence's pages
};

struct WidenChosenParams {
  WidenPagesParams arrays;  // whose `blocks_each` is for each page
  const CopiedPage* pages;
};

template <class Config>
JF_INLINE void widen_chosen(const WidenChosenParams& params) {
  const u32 number = blockIdx.x / params.arrays.blocks_each;
  const int within = blockIdx.x % params.arrays.blocks_each * Config::kTokens;
  const CopiedPage page = params.pages[number];
  if (page.example == CopiedPage::kUnused) return;
  widen_block<Config>(params.arrays, page.example, page.place * kCopiedPageSize + within, 0,
                      number * kCopiedPageSize + within);
}

}  // namespace jaxflash
