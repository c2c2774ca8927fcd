// The backward, which recomputes the probabilities P tile by tile:
//
//   P = exp(score - max) / sum         dS = P * (d_out @ value^T - delta)
//   delta = rowsum(d_out * out) - d_lse
//   dv = P^T @ d_out                   dk = scale * dS^T @ query          dq = scale * dS @ key
//
// A task walks its rows a block at a time. It holds dq for that block, and dk and dv for its keys.
#pragma once

#include "cpu/simd/exp.h"
#include "cpu/simd/scores.h"

namespace jaxflash::cpu {
namespace {

// One thread's work space, and what it does with it.
template <class Real>
class Backward {
 public:
  explicit Backward(const BackwardCall& call)
      : call_(call),
        inputs_(call.inputs),
        key_channels_(inputs_.key.channels),
        value_channels_(inputs_.value.channels),
        block_rows_(std::min<int64_t>(inputs_.shape.rows(), kBlockRows)),
        tile_rows_(lesser(block_rows_, kTileRows)),
        tile_keys_(lesser(inputs_.shape.key_length, kTileKeys)),
        query_rows_(block_rows_, key_channels_),
        d_out_rows_(block_rows_, value_channels_),
        query_columns_(key_channels_, block_rows_),
        d_out_columns_(value_channels_, block_rows_),
        out_rows_(tile_rows_, value_channels_),
        out_columns_(value_channels_, tile_rows_),
        keys_(tile_keys_, key_channels_),
        values_(tile_keys_, value_channels_),
        probabilities_(tile_keys_, tile_rows_),
        d_scores_(tile_keys_, tile_rows_),
        dq_(block_rows_, key_channels_),
        dk_(tile_keys_, key_channels_),
        dv_(tile_keys_, value_channels_) {}

  void run(const BackwardTask& task) {
    const Problem<Real> problem(inputs_.shape, task.problem);
    const Scorer<Real> scorer(inputs_, problem.batch());
    RowSpan rows = task.rows;
    if (!task.finds_dq) rows = tiles_holding(scorer.mask().queries_for(task.keys));

    if (task.finds_dk_dv) {
      dk_.clear(task.keys.size());
      dv_.clear(task.keys.size());
    }
    for (; rows.begin < rows.end; rows.begin += kBlockRows) {
      problem.locate(rows, block_);
      run_block(task, problem, scorer);
    }
    if (task.finds_dk_dv) {
      problem.store_keys(dk_, scorer.scale(), call_.dk, task.keys);
      problem.store_keys(dv_, 1, call_.dv, task.keys);
    }
  }

 private:
  static constexpr int kBlockRows = kBackwardBlockTiles * kTileRows;

  RowSpan tiles_holding(Span queries) const {
    if (queries.empty()) return {0, 0};
    const Shape& shape = inputs_.shape;
    const int64_t first = queries.begin * shape.group_size / kTileRows;
    const int64_t last = (queries.end * shape.group_size - 1) / kTileRows;
    return {first * kTileRows, std::min((last + 1) * kTileRows, shape.rows())};
  }

  void run_block(const BackwardTask& task, const Problem<Real>& problem,
                 const Scorer<Real>& scorer) {
    for (int tile = 0; tile < block_.size; ++tile) start_rows(problem, tile);
    if (task.finds_dq) dq_.clear(block_rows_);

    const Span block_keys = scorer.mask().keys_for(block_.queries()).overlap(task.keys);
    const Span key_tiles = block_keys.tiles(kTileKeys);
    for (int number = key_tiles.begin; number < key_tiles.end; ++number) {
      const Span keys = key_tile(number, block_keys);
      problem.load_keys(inputs_.key, keys, keys_);
      problem.load_keys(inputs_.value, keys, values_);
      for (int tile = 0; tile < block_.size; ++tile) add_gradients(task, scorer, tile, keys);
    }

    if (!task.finds_dq) return;
    const Real factor = call_.raw_dq ? 1 : scorer.scale();
    for (int tile = 0; tile < block_.size; ++tile) store_dq(problem, tile, factor);
  }

  void start_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    const int first_row = tile * kTileRows;
    problem.load_rows(inputs_.query, rows, query_rows_.from(first_row));
    problem.load_rows(call_.d_out, rows, d_out_rows_.from(first_row));
    problem.load_rows(call_.out, rows, out_rows_);

    for (int row = 0; row < rows.size; ++row) {
      const Real* stats = problem.real_row(call_.stats, rows, row);
      const int at = first_row + row;
      max_[at] = stats[0];
      sees_keys_[at] = stats[1] != -std::numeric_limits<Real>::infinity();
      inverse_sum_[at] = sees_keys_[at] ? std::exp(-stats[1]) : 0;
      d_lse_[at] =
          sees_keys_[at] && call_.d_lse.data ? *problem.real_row(call_.d_lse, rows, row) : 0;
      if (sees_keys_[at]) continue;
      // Whatever such a row holds, NaN included, must not reach dk and dv.
      std::fill_n(query_rows_[at], key_channels_, Real{0});
      std::fill_n(d_out_rows_[at], value_channels_, Real{0});
    }

    transpose(query_rows_.from(first_row), rows.size, key_channels_,
              query_columns_.from(0, first_row));
    transpose(d_out_rows_.from(first_row), rows.size, value_channels_,
              d_out_columns_.from(0, first_row));
    transpose(out_rows_, rows.size, value_channels_, out_columns_);
    // Rounded like d_out @ value^T, so that the two cancel exactly where one key has all the
    // weight.
    dot_columns(out_columns_, d_out_columns_.from(0, first_row), value_channels_, rows.size,
                out_dot_d_out_ + first_row);
  }

  void add_gradients(const BackwardTask& task, const Scorer<Real>& scorer, int tile,
                     Span loaded_keys) {
    const RowTile& rows = block_.tiles[tile];
    const Span keys = scorer.mask().keys_for(rows.queries()).overlap(loaded_keys);
    if (keys.empty()) return;
    const int first_row = tile * kTileRows, first_key = keys.begin - loaded_keys.begin;

    scorer.compute(rows, query_columns_.from(0, first_row), keys, keys_.from(first_key),
                   probabilities_);
    multiply(as_is(values_.from(first_key)), d_out_columns_.from(0, first_row),
             {keys.size(), value_channels_, rows.size}, d_scores_);
    differentiate_softmax(first_row, rows.size, keys.size());

    if (task.finds_dk_dv) {
      const int at = keys.begin - task.keys.begin;
      accumulate(as_is(probabilities_), d_out_rows_.from(first_row),
                 {keys.size(), rows.size, value_channels_}, dv_.from(at));
      accumulate(as_is(d_scores_), query_rows_.from(first_row),
                 {keys.size(), rows.size, key_channels_}, dk_.from(at));
    }
    if (task.finds_dq) {
      accumulate(transposed(d_scores_), keys_.from(first_key),
                 {rows.size, keys.size(), key_channels_}, dq_.from(first_row));
    }
  }

  // Turns scores into P, and d_out @ value^T into dS, in place.
  void differentiate_softmax(int first_row, int rows, int keys) {
    const View<Real> probabilities = probabilities_, d_scores = d_scores_;
    for (int row = 0; row < rows; row += kLanes<Real>) {
      const int at = first_row + row;
      const Vector<Real> max = load(max_ + at), inverse_sum = load(inverse_sum_ + at);
      const Vector<Real> out_dot_d_out = load(out_dot_d_out_ + at), d_lse = load(d_lse_ + at);
      for (int key = 0; key < keys; ++key) {
        const Vector<Real> probability =
            exp_nonpositive<Real>(load(probabilities[key] + row) - max) * inverse_sum;
        store(probabilities[key] + row, probability);
        store(d_scores[key] + row,
              probability * (load(d_scores[key] + row) - out_dot_d_out + d_lse));
      }
    }
  }

  void store_dq(const Problem<Real>& problem, int tile, Real factor) {
    const RowTile& rows = block_.tiles[tile];
    for (int row = 0; row < rows.size; ++row) {
      const int at = tile * kTileRows + row;
      if (!sees_keys_[at]) std::fill_n(dq_[at], key_channels_, 0.0);
      problem.store_row(dq_[at], factor, call_.dq, rows, row);
    }
  }

  const BackwardCall& call_;
  const Inputs& inputs_;
  const int key_channels_, value_channels_, block_rows_, tile_rows_, tile_keys_;

  RowBlock<kBackwardBlockTiles> block_;
  bool sees_keys_[kBlockRows] = {};
  Real max_[kBlockRows] = {}, inverse_sum_[kBlockRows] = {};
  Real out_dot_d_out_[kBlockRows] = {}, d_lse_[kBlockRows] = {};
  Matrix<Real> query_rows_, d_out_rows_;        // [row of the block][channel]
  Matrix<Real> query_columns_, d_out_columns_;  // [channel][row of the block]
  Matrix<Real> out_rows_, out_columns_;         // the same two forms, for one tile
  Matrix<Real> keys_, values_;                  // [key of a tile][channel]
  Matrix<Real> probabilities_, d_scores_;       // [key of a tile][row of a tile]
  Matrix<double> dq_;                           // [row of the block][channel]
  Matrix<double> dk_, dv_;                      // [key of the task][channel]
};

}  // namespace
}  // namespace jaxflash::cpu
