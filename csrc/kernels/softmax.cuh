// From a tile of query-key products to probabilities, in both passes.
#pragma once

#include "tile.cuh"

namespace jaxflash {

// Normally one fused multiply-add scales a product and subtracts the row's maximum. That rounds
// the maximum but not the product, an error that grows with the scores until the exponential
// overflows. Beyond this size, kernels round the score first and subtract exactly.
constexpr float kLargeScore = 256.f;

JF_INLINE float exact_difference(float product, float factor, float max) {
  return __fmul_rn(product, factor) - max;
}

template <int kCols, class Score>
JF_INLINE void apply_rewrite(Fragment<kCols>& products, const Score& score) {
  if (!score.rewrites()) return;
  JF_UNROLL for (int i = 0; i < products.kSize; ++i)
    products[i] = score.rewrite(products[i]);
}

// Replaces the hidden elements of a warp's tile. With kTransposed, its rows are keys and its
// columns are queries.
template <bool kTransposed, int kCols, class Mask>
JF_INLINE void apply_mask(Fragment<kCols>& tile, const Mask& mask, int first_query, int first_key,
                          float hidden) {
  const Span queries = {first_query, first_query + (kTransposed ? kCols : 16)};
  const Span keys = {first_key, first_key + (kTransposed ? 16 : kCols)};
  if (mask.is_full(queries, keys)) return;
  JF_UNROLL for (int i = 0; i < tile.kSize; ++i) {
    const int query = first_query + (kTransposed ? tile.col(i) : tile.row(i));
    const int key = first_key + (kTransposed ? tile.row(i) : tile.col(i));
    tile[i] = mask.visible(query, key) ? tile[i] : hidden;
  }
}

// The running softmax of a thread's two rows.
struct OnlineSoftmax {
  // A finite start keeps max - max at zero for a row that has seen no key.
  float max[2] = {kLowest, kLowest};
  float sum[2] = {0.f, 0.f};  // of this thread's columns only, until finish()
  float shrink[2];            // what the last update asks of the output so far

  // Replaces products with exp(score - max).
  template <int kCols>
  JF_INLINE void update(Fragment<kCols>& products, float factor) {
    float peak[2] = {products[0], products[2]};
    JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
      peak[products.half(i)] = fmaxf(peak[products.half(i)], products[i]);
    }
    float slope = factor * kLog2E, offset[2];
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const float next = fmaxf(max[r], __fmul_rn(max_over_row(peak[r]), factor));
      shrink[r] = fast_exp2((max[r] - next) * kLog2E);
      sum[r] *= shrink[r];
      max[r] = next;
      offset[r] = next * kLog2E;
    }
    if (__any_sync(kAllLanes, fmaxf(fabsf(max[0]), fabsf(max[1])) > kLargeScore)) {
      JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
        products[i] = exact_difference(products[i], factor, max[products.half(i)]);
      }
      slope = kLog2E;
      offset[0] = offset[1] = 0.f;
    }
    JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
      products[i] = fast_exp2(fmaf(products[i], slope, -offset[products.half(i)]));
      sum[products.half(i)] += products[i];
    }
  }

  JF_INLINE bool shrinks() const {
    return __any_sync(kAllLanes, fminf(shrink[0], shrink[1]) < 1.f);
  }

  // Writes the rows' statistics, and gives the factors that normalise the output.
  JF_INLINE void finish(Rows<RowStats> stats, int first_query, float (&normalisers)[2]) const {
    JF_UNROLL for (int r = 0; r < 2; ++r) {
      const float total = sum_over_row(sum[r]);
      normalisers[r] = total == 0.f ? 0.f : __fdividef(1.f, total);
      const int query = first_query + Fragment<8>::row_of_half(r);
      if (lane_index() % 4 == 0 && stats.has(query)) {
        *stats.at(query, 0) = {max[r], __log2f(total) * kLn2};
      }
    }
  }
};

// What the backward pass needs to know about a tile of queries.
template <int kQueries>
struct alignas(16) RowTerms {
  // The log2 of the softmax's denominator: infinite for a row that is empty or past the end. In a
  // tile with large scores it leaves the maximum out.
  float offset[kQueries];
  float delta[kQueries];  // sum(d_out * out) - d_lse
  float max[kQueries];
  int has_large_scores;

  // In both functions, `first` is the tile's place among these queries. Callers read
  // has_large_scores before they start products, which make shared memory slow.
  template <bool kTransposed, int kCols>
  JF_INLINE void to_probabilities(Fragment<kCols>& products, float factor, int first,
                                  bool large) const {
    float slope = factor * kLog2E;
    if (large) {
      JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
        const float top = max[first + query_of<kTransposed, kCols>(i)];
        products[i] = fminf(exact_difference(products[i], factor, top), 0.f);
      }
      slope = kLog2E;
    }
    JF_UNROLL for (int i = 0; i < products.kSize; ++i) {
      const float subtrahend = offset[first + query_of<kTransposed, kCols>(i)];
      products[i] = fast_exp2(fmaf(products[i], slope, -subtrahend));
    }
  }

  template <bool kTransposed, int kCols>
  JF_INLINE void to_score_gradients(Fragment<kCols>& d_probs, const Fragment<kCols>& probs,
                                    int first) const {
    JF_UNROLL for (int i = 0; i < probs.kSize; ++i) {
      d_probs[i] = probs[i] * (d_probs[i] - delta[first + query_of<kTransposed, kCols>(i)]);
    }
  }

 private:
  template <bool kTransposed, int kCols>
  static JF_INLINE int query_of(int i) {
    return kTransposed ? Fragment<kCols>::col(i) : Fragment<kCols>::row(i);
  }
};

}  // namespace jaxflash
