// The forward: out = dropout(softmax(scores)) @ value, one block of rows to a task.
//
// Each key tile is copied once, as Real, and meets every row tile of the block that sees it.
#pragma once

#include "cpu/simd/scores.h"
#include "cpu/simd/sizes.h"
#include "cpu/simd/softmax.h"

namespace jaxflash::cpu {
namespace {

// One thread's work space, and what it does with it.
template <class Real>
class Forward : private WorkSizes {
 public:
  explicit Forward(const ForwardCall& call)
      : WorkSizes(call.inputs, kForwardBlockTiles * kTileRows),
        call_(call),
        inputs_(call.inputs),
        scorer_(inputs_, tile_rows_, tile_keys_),
        query_rows_(tile_rows_, key_channels_),
        query_columns_(key_channels_, block_rows_),
        keys_(tile_keys_, key_channels_),
        values_(tile_keys_, value_channels_),
        weights_(tile_keys_, tile_rows_),
        out_(block_rows_, value_channels_) {}

  void run(const ForwardTask& task) {
    const Problem<Real> problem(inputs_, task.problem);
    problem.locate(problem.within_length(task.rows), block_);
    out_.clear(task.rows.end - task.rows.begin);
    for (int tile = 0; tile < block_.size; ++tile) start_rows(problem, tile);

    const auto load = [&](Span keys) {
      problem.load_keys(inputs_.key, keys, keys_);
      problem.load_keys(inputs_.value, keys, values_);
    };
    problem.for_visible_tiles(block_, problem.band().keys(), load,
                              [&](int tile, const TileMask& mask, int first_key) {
                                attend(problem, tile, mask, first_key);
                              });

    for (int tile = 0; tile < block_.size; ++tile) finish_rows(problem, tile);
    problem.for_rows_past_length(task.rows, [&](const RowTile& rows, int row) {
      store_empty_row(problem, rows, row);
      store_stats(problem, rows, row, RowTotal<Real>{}, -std::numeric_limits<Real>::infinity());
    });
  }

 private:
  void start_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    problem.load_rows(inputs_.query, rows, query_rows_);
    transpose(query_rows_, rows.size, key_channels_, query_columns_.from(0, tile * kTileRows));
    softmax_[tile].reset();
  }

  void attend(const Problem<Real>& problem, int tile, const TileMask& mask, int first_key) {
    const RowTile& rows = block_.tiles[tile];
    const Span keys = mask.keys;
    const int first_row = tile * kTileRows;

    scorer_.compute(problem, rows, query_columns_.from(0, first_row), mask, keys_.from(first_key),
                    weights_);
    softmax_[tile].update(weights_, keys.size(), rows.size);
    if (inputs_.sides.seeds.data) {
      TileDropout<Real>(inputs_.sides, problem, rows, keys)
          .apply(inputs_.sides.numbers.dropout_gain, weights_);
    }
    const View<double> out = out_.from(first_row);
    for (int row = 0; row < rows.size; ++row) {
      const double rescale = softmax_[tile].rescale[row];
      if (rescale == 1) continue;
      for (int channel = 0; channel < value_channels_; ++channel) out[row][channel] *= rescale;
    }
    // Beside a sink key, delta is made of those bits; see remainder.h.
    accumulate</*kInPairs=*/true>(transposed(weights_), values_.from(first_key),
                                  {rows.size, keys.size(), value_channels_}, out);
  }

  void finish_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    for (int row = 0; row < rows.size; ++row) {
      const RowTotal<Real> total = softmax_[tile].finish(row, problem.sink(rows.heads[row]));
      // A row that saw no key may still have multiplied a NaN value by its weight of zero.
      if (total.normaliser == 0) {
        store_empty_row(problem, rows, row);
      } else {
        const double factor = total.normaliser * problem.value_scale(rows.heads[row]);
        store_row(problem, rows, row, out_[tile * kTileRows + row], factor);
      }
      store_stats(problem, rows, row, total, softmax_[tile].peak(row));
    }
  }

  void store_row(const Problem<Real>& problem, const RowTile& rows, int row, const double* totals,
                 double factor) {
    problem.store_row(totals, factor, call_.out, rows, row);
    if (!call_.remainder) return;
    uint16_t* to = call_.remainder + problem.row_offset(call_.out, rows, row);
    for (int i = 0, end = value_channels_; i < end; ++i)
      to[i] = remainder_of(bit_cast<u32>(static_cast<float>(totals[i] * factor)));
  }

  void store_empty_row(const Problem<Real>& problem, const RowTile& rows, int row) {
    problem.store_zeros(call_.out, rows, row);
    if (call_.remainder)
      std::fill_n(call_.remainder + problem.row_offset(call_.out, rows, row), value_channels_, 0);
  }

  void store_stats(const Problem<Real>& problem, const RowTile& rows, int row, RowTotal<Real> total,
                   Real peak) {
    Real* stats = problem.real_row(call_.stats, rows, row);
    stats[0] = total.max;
    stats[1] = total.log_sum;
    if (call_.peaks.data) *problem.real_row(call_.peaks, rows, row) = peak;
  }

  const ForwardCall& call_;
  const Inputs& inputs_;

  Scorer<Real> scorer_;
  RowBlock<kForwardBlockTiles> block_;
  OnlineSoftmax<Real> softmax_[kForwardBlockTiles];
  Matrix<Real> query_rows_;     // [row of a tile][channel]
  Matrix<Real> query_columns_;  // [channel][row of the block]
  Matrix<Real> keys_, values_;  // [key of a tile][channel]
  Matrix<Real> weights_;        // [key of a tile][row of a tile]
  Matrix<double> out_;          // [row of the block][channel], not yet divided by the sum
};

}  // namespace
}  // namespace jaxflash::cpu
