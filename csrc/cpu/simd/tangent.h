// The forward's tangent, from the forward's results. A prime marks a tangent:
//
//   lse' = rowsum(P * scores')
//   out' = dropout(P * scores') @ value + dropout(P) @ value' - lse' * out
#pragma once

#include "cpu/simd/moving_product.h"
#include "cpu/simd/scores.h"
#include "cpu/simd/sizes.h"

namespace jaxflash::cpu {
namespace {

// One thread's work space, and what it does with it.
template <class Real>
class Tangent : private WorkSizes {
 public:
  explicit Tangent(const TangentCall& call)
      : WorkSizes(call.inputs, kBlockRows),
        call_(call),
        inputs_(call.inputs),
        tangents_(call.tangents),
        scorer_(inputs_, tile_rows_, tile_keys_),
        products_(tangents_.query, tangents_.key, key_channels_, block_rows_, tile_keys_),
        rows_(tile_rows_, greater(key_channels_, value_channels_)),
        query_columns_(key_channels_, block_rows_),
        keys_(tile_keys_, key_channels_),
        values_(tile_keys_, value_channels_),
        value_tangents_(tile_keys_, value_channels_),
        weights_(tile_keys_, tile_rows_),
        totals_(block_rows_, value_channels_) {}

  void run(const ForwardTask& task) {
    const Problem<Real> problem(inputs_, task.problem);
    problem.locate(problem.within_length(task.rows), block_);
    totals_.clear(task.rows.end - task.rows.begin);
    for (int tile = 0; tile < block_.size; ++tile) start_rows(problem, tile);

    const auto load = [&](Span keys) {
      problem.load_keys(inputs_.key, keys, keys_);
      products_.load_keys(problem, keys);
      if (moves_scores()) problem.load_keys(inputs_.value, keys, values_);
      if (tangents_.value.data) problem.load_keys(tangents_.value, keys, value_tangents_);
    };
    problem.for_visible_tiles(block_, problem.band().keys(), load,
                              [&](int tile, const TileMask& mask, int first_key) {
                                attend(problem, tile, mask, first_key);
                              });

    for (int tile = 0; tile < block_.size; ++tile) finish_rows(problem, tile);
    problem.for_rows_past_length(task.rows, [&](const RowTile& rows, int row) {
      problem.store_zeros(call_.out_tangent, rows, row);
      store_lse(problem, rows, row, 0);
    });
  }

 private:
  static constexpr int kBlockRows = kForwardBlockTiles * kTileRows;

  bool moves_scores() const { return tangents_.move_products() || tangents_.bias.data; }

  void start_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    const int first_row = tile * kTileRows;
    problem.load_rows(inputs_.query, rows, rows_);
    transpose(rows_, rows.size, key_channels_, query_columns_.from(0, first_row));
    products_.load_rows(problem, rows, first_row, [](int) { return true; });
    for (int row = 0; row < rows.size; ++row) {
      const Real* stats = problem.real_row(call_.stats, rows, row);
      const bool is_empty = stats[1] <= std::numeric_limits<Real>::lowest();
      const int at = first_row + row;
      max_[at] = is_empty ? std::numeric_limits<Real>::infinity() : stats[0];
      inverse_sum_[at] = is_empty ? 0 : std::exp(-stats[1]);
    }
    std::fill_n(weight_ + first_row, kTileRows, 0.0);
    std::fill_n(lse_ + first_row, kTileRows, 0.0);
  }

  void attend(const Problem<Real>& problem, int tile, const TileMask& mask, int first_key) {
    const RowTile& rows = block_.tiles[tile];
    const int first_row = tile * kTileRows, keys = mask.keys.size();
    const View<Real> weights = weights_;
    scorer_.compute(problem, rows, query_columns_.from(0, first_row), mask, keys_.from(first_key),
                    weights);
    View<Real> moved = {};
    if (moves_scores()) {
      moved = products_.find(keys_, first_key, keys, query_columns_, first_row, rows.size,
                             problem.scale());
      scorer_.to_tangents(problem, rows, mask, tangents_.bias, moved);
    }
    for (int row = 0; row < rows.size; row += kLanes<Real>) {
      const int at = first_row + row;
      const Vector<Real> max = load(max_ + at), inverse_sum = load(inverse_sum_ + at);
      for (int key = 0; key < keys; ++key) {
        const Vector<Real> weight =
            exp_nonpositive<Real>(load(weights[key] + row) - max) * inverse_sum;
        store(weights[key] + row, weight), add_widened(weight_ + at, weight);
        if (!moved.data) continue;
        const Vector<Real> product = weight * load(moved[key] + row);
        store(moved[key] + row, product), add_widened(lse_ + at, product);
      }
    }

    std::optional<TileDropout<Real>> dropout;
    if (inputs_.sides.seeds.data) dropout.emplace(inputs_.sides, problem, rows, mask.keys);
    const auto add = [&](View<Real> factors, View<Real> values) {
      if (dropout) dropout->apply(inputs_.sides.numbers.dropout_gain, factors);
      accumulate</*kInPairs=*/true>(transposed(factors), values.from(first_key),
                                    {rows.size, keys, value_channels_}, totals_.from(first_row));
    };
    if (moved.data) add(moved, values_);
    if (tangents_.value.data) add(weights, value_tangents_);
  }

  void finish_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    problem.load_fine_rows(call_.out, call_.remainder, rows, rows_);
    for (int row = 0; row < rows.size; ++row) {
      const int at = tile * kTileRows + row, head = rows.heads[row];
      const double sink = std::exp(double{problem.sink(head)} - max_[at]) * inverse_sum_[at];
      double lse = lse_[at];
      if (tangents_.sinks.data && sink != 0)
        lse += sink * tangents_.sinks.scalar<Real>(problem.example(), head);
      // It would come to 1 if the statistics were not rounded.
      const double weight = weight_[at] + sink;
      store_lse(problem, rows, row, weight == 0 ? 0 : lse / weight);
      // A row that saw no key may still have multiplied a NaN value by its weight of zero.
      if (weight_[at] == 0) {
        problem.store_zeros(call_.out_tangent, rows, row);
        continue;
      }
      for (int i = 0, end = value_channels_; i < end; ++i) totals_[at][i] -= lse * rows_[row][i];
      problem.store_row(totals_[at], 1 / weight, call_.out_tangent, rows, row);
    }
  }

  // A row's largest score counts as a constant.
  void store_lse(const Problem<Real>& problem, const RowTile& rows, int row, Real tangent) {
    Real* stats = problem.real_row(call_.stats_tangent, rows, row);
    stats[0] = 0, stats[1] = tangent;
  }

  const TangentCall& call_;
  const Inputs& inputs_;
  const Tangents& tangents_;

  Scorer<Real> scorer_;
  MovingProduct<Real> products_;
  RowBlock<kForwardBlockTiles> block_;
  Real max_[kBlockRows] = {}, inverse_sum_[kBlockRows] = {};
  double weight_[kBlockRows], lse_[kBlockRows];
  Matrix<Real> rows_;                            // [row of a tile][channel], of query or out
  Matrix<Real> query_columns_;                   // [channel][row of the block]
  Matrix<Real> keys_, values_, value_tangents_;  // [key of a tile][channel]
  Matrix<Real> weights_;                         // [key of a tile][row of a tile]
  Matrix<double> totals_;                        // [row of the block][channel]
};

}  // namespace
}  // namespace jaxflash::cpu
