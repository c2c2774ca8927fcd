// Recomputes the probabilities P of a tile, and finds the gradients dS of its scores:
//
//   P = exp(score - max) / sum         dS = P * (dropout(d_out @ value^T) - delta)
//   delta = rowsum(d_out * out) - d_lse
#pragma once

#include "cpu/simd/scores.h"
#include "cpu/simd/sizes.h"

namespace jaxflash::cpu {
namespace {

// Holds one block of rows, and one tile of keys at a time.
template <class Real>
class ScoreGradients : protected WorkSizes {
 public:
  static constexpr int kBlockRows = kBackwardBlockTiles * kTileRows;

  // What a tile's gradients are made from. Rows whose data is null are zeros.
  struct Tile {
    const RowTile& rows;
    int first_row;  // within the block
    Span keys;
    View<Real> query_rows, d_out_rows;   // [row][channel]
    View<Real> key_rows;                 // [key][channel]
    View<Real> probabilities, d_scores;  // [key][row]; the first after dropout
  };

  explicit ScoreGradients(const BackwardCall& call)
      : WorkSizes(call.inputs, kBlockRows),
        call_(call),
        inputs_(call.inputs),
        scorer_(inputs_, tile_rows_, tile_keys_, call.tangents.move_products()),
        query_rows_(block_rows_, key_channels_),
        d_out_rows_(block_rows_, value_channels_),
        query_columns_(key_channels_, block_rows_),
        d_out_columns_(value_channels_, block_rows_),
        out_rows_(tile_rows_, value_channels_),
        out_columns_(value_channels_, tile_rows_),
        keys_(tile_keys_, key_channels_),
        values_(tile_keys_, value_channels_),
        probabilities_(tile_keys_, tile_rows_),
        d_scores_(tile_keys_, tile_rows_) {}

  const RowBlock<kBackwardBlockTiles>& block() const { return block_; }

  // Takes the first kBlockRows of `rows` as the block, and calls `use` with each visible Tile.
  template <class Use>
  void find(const Problem<Real>& problem, RowSpan rows, Span keys, Use use) {
    for_visible_tiles(
        problem, rows, keys, [](Span) {},
        [&](int tile, const TileMask& mask, int first_key) {
          const Tile found = differentiate(problem, tile, mask, first_key);
          drop(probabilities_);
          use(found);
        });
  }

  // Takes d_scores back through the soft cap, and calls `use` with each term of the gradients.
  template <class Use>
  void pull_back(const Tile& tile, Use use) {
    scorer_.times_cap_slopes(tile.rows.size, tile.keys.size(), tile.d_scores);
    use(tile);
  }

  // After `find` over all the keys: whether a row of the block sees any.
  bool sees_keys(int row) const { return is_started_[row / kTileRows] && sees_keys_[row]; }

 protected:
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

  template <class LoadMore, class Visit>
  void for_visible_tiles(const Problem<Real>& problem, RowSpan rows, Span keys, LoadMore load_more,
                         Visit visit) {
    problem.locate(rows, block_);
    std::fill_n(is_started_, block_.size, false);
    const auto load = [&](Span some) {
      problem.load_keys(inputs_.key, some, keys_);
      problem.load_keys(inputs_.value, some, values_);
      load_more(some);
    };
    problem.for_visible_tiles(block_, keys, load, visit);
  }

  // As for the last tile.
  void drop(View<Real> weights) const {
    if (dropout_) dropout_->apply(inputs_.sides.numbers.dropout_gain, weights);
  }

  void start_rows(const Problem<Real>& problem, int tile) {
    const RowTile& rows = block_.tiles[tile];
    const int first_row = tile * kTileRows;
    is_started_[tile] = true;
    problem.load_rows(inputs_.query, rows, query_rows_.from(first_row));
    problem.load_rows(call_.d_out, rows, d_out_rows_.from(first_row));
    problem.load_fine_rows(call_.out, call_.remainder, rows, out_rows_);

    for (int row = 0; row < rows.size; ++row) {
      const Real* stats = problem.real_row(call_.stats, rows, row);
      const int at = first_row + row;
      const bool is_empty = stats[1] <= std::numeric_limits<Real>::lowest();
      const bool sink_takes_all = stats[1] == 0 && stats[0] == problem.sink(rows.heads[row]);
      sees_keys_[at] = !is_empty && !sink_takes_all;
      max_[at] = sees_keys_[at] ? stats[0] : kInfinity;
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

  // The probabilities are those before dropout.
  [[gnu::noinline]] Tile differentiate(const Problem<Real>& problem, int tile, const TileMask& mask,
                                       int first_key) {
    if (!is_started_[tile]) start_rows(problem, tile);
    const RowTile& rows = block_.tiles[tile];
    const Span keys = mask.keys;
    const int first_row = tile * kTileRows;

    scorer_.compute(problem, rows, query_columns_.from(0, first_row), mask, keys_.from(first_key),
                    probabilities_);
    multiply(as_is(values_.from(first_key)), d_out_columns_.from(0, first_row),
             {keys.size(), value_channels_, rows.size}, d_scores_);
    if (inputs_.sides.seeds.data) dropout_.emplace(inputs_.sides, problem, rows, keys);
    drop(d_scores_);
    differentiate_softmax(first_row, rows.size, keys.size());
    return {rows,
            first_row,
            keys,
            query_rows_.from(first_row),
            d_out_rows_.from(first_row),
            keys_.from(first_key),
            probabilities_,
            d_scores_};
  }

  // Turns scores into P, and the gradients of P into dS, in place.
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

  const BackwardCall& call_;
  const Inputs& inputs_;

  Scorer<Real> scorer_;
  std::optional<TileDropout<Real>> dropout_;
  RowBlock<kBackwardBlockTiles> block_;
  bool is_started_[kBackwardBlockTiles] = {}, sees_keys_[kBlockRows] = {};
  Real max_[kBlockRows] = {}, inverse_sum_[kBlockRows] = {};
  Real out_dot_d_out_[kBlockRows] = {}, d_lse_[kBlockRows] = {};
  Matrix<Real> query_rows_, d_out_rows_;        // [row of the block][channel]
  Matrix<Real> query_columns_, d_out_columns_;  // [channel][row of the block]
  Matrix<Real> out_rows_, out_columns_;         // the same two forms, for one tile
  Matrix<Real> keys_, values_;                  // [key of a tile][channel]
  Matrix<Real> probabilities_, d_scores_;       // [key of a tile][row of a tile]
};

}  // namespace
}  // namespace jaxflash::cpu
