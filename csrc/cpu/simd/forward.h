// The forward: out = softmax(scores) @ value, one block of rows to a task.
//
// Each key tile is copied once, as Real, and meets every row tile of the block that sees it.
#pragma once

#include "cpu/simd/scores.h"
#include "cpu/simd/softmax.h"

namespace jaxflash::cpu {
namespace {

// One thread's work space, and what it does with it.
template <class Real>
class Forward {
 public:
  explicit Forward(const ForwardCall& call)
      : call_(call),
        inputs_(call.inputs),
        key_channels_(inputs_.key.channels),
        value_channels_(inputs_.value.channels),
        block_rows_(std::min<int64_t>(inputs_.shape.rows(), kForwardBlockTiles * kTileRows)),
        tile_rows_(lesser(block_rows_, kTileRows)),
        tile_keys_(lesser(inputs_.shape.key_length, kTileKeys)),
        query_rows_(tile_rows_, key_channels_),
        query_columns_(key_channels_, block_rows_),
        keys_(tile_keys_, key_channels_),
        values_(tile_keys_, value_channels_),
        weights_(tile_keys_, tile_rows_),
        out_(block_rows_, value_channels_) {}

  void run(const ForwardTask& task) {
    const Problem<Real> problem(inputs_.shape, task.problem);
    const Scorer<Real> scorer(inputs_, problem.batch());
    problem.locate(task.rows, block_);
    out_.clear(task.rows.end - task.rows.begin);
    for (int tile = 0; tile < block_.size; ++tile) start_rows(problem, tile);

    const Span block_keys = scorer.mask().keys_for(block_.queries());
    const Span key_tiles = block_keys.tiles(kTileKeys);
    for (int number = key_tiles.begin; number < key_tiles.end; ++number) {
      const Span keys = key_tile(number, block_keys);
      problem.load_keys(inputs_.key, keys, keys_);
      problem.load_keys(inputs_.value, keys, values_);
      for (int tile = 0; tile < block_.size; ++tile) attend(scorer, tile, keys);
    }

    for (int tile = 0; tile < block_.size; ++tile) finish_rows(problem, tile);
  }

 private:
  void start_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    problem.load_rows(inputs_.query, rows, query_rows_);
    transpose(query_rows_, rows.size, key_channels_, query_columns_.from(0, tile * kTileRows));
    softmax_[tile].reset();
  }

  void attend(const Scorer<Real>& scorer, int tile, Span loaded_keys) {
    const RowTile& rows = block_.tiles[tile];
    const Span keys = scorer.mask().keys_for(rows.queries()).overlap(loaded_keys);
    if (keys.empty()) return;
    const int first_row = tile * kTileRows, first_key = keys.begin - loaded_keys.begin;

    scorer.compute(rows, query_columns_.from(0, first_row), keys, keys_.from(first_key), weights_);
    softmax_[tile].update(weights_, keys.size(), rows.size);
    const View<double> out = out_.from(first_row);
    for (int row = 0; row < rows.size; ++row) {
      const double rescale = softmax_[tile].rescale[row];
      if (rescale == 1) continue;
      for (int channel = 0; channel < value_channels_; ++channel) out[row][channel] *= rescale;
    }
    accumulate(transposed(weights_), values_.from(first_key),
               {rows.size, keys.size(), value_channels_}, out);
  }

  void finish_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    for (int row = 0; row < rows.size; ++row) {
      const double sum = softmax_[tile].sum[row];
      double* out = out_[tile * kTileRows + row];
      // A row that saw no key may still have multiplied a NaN value by its weight of zero.
      if (sum == 0) std::fill_n(out, value_channels_, 0.0);
      problem.store_row(out, sum == 0 ? 0 : 1 / sum, call_.out, rows, row);
      Real* stats = problem.real_row(call_.stats, rows, row);
      stats[0] = softmax_[tile].max[row];
      stats[1] = std::log(sum);
    }
  }

  const ForwardCall& call_;
  const Inputs& inputs_;
  const int key_channels_, value_channels_, block_rows_, tile_rows_, tile_keys_;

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
