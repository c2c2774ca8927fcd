// Operands that come with their tangents. A pair loads as one tile, so the loading warps of the
// forward and of the backward serve the kernels for tangents as they are.
#pragma once

#include "math/tangent_step.cuh"
#include "sm90/wgmma.cuh"

namespace jaxflash::sm90 {

struct PairedMap : TensorMap {
  TensorMap tangent;  // unset if it is zero
};

template <int kRows, int kCols, bool kHasTangent>
struct PairedTile : TmaTile<kRows, kCols, 1 + kHasTangent> {
  static constexpr bool kMoves = kHasTangent;
  using Part = PanelTile<kRows, kCols>;

  static JF_INLINE constexpr int first_col(int panel) { return panel % Part::kPanels * kPanelCols; }
  static JF_INLINE constexpr int map_of(int panel) { return panel / Part::kPanels; }

  JF_INLINE const Part& primal() const { return *reinterpret_cast<const Part*>(this); }
  JF_INLINE const Part& tangent() const { return (&primal())[1]; }
};

template <class Config>
struct PairedTiles {
  static constexpr int kBiasParts = 1 + Config::kMovesBias;
  using Queries = PairedTile<Config::kTileQ, Config::kHeadDim, Config::kMovesQuery>;
  using Keys = PairedTile<Config::kTileKv, Config::kHeadDim, Config::kMovesKey>;
  using Values = PairedTile<Config::kTileKv, Config::kValueDim, Config::kMovesValue>;
  using DOuts = PairedTile<Config::kTileQ, Config::kValueDim, Config::kMovesOutGradient>;
};

// Issues left * right^T if it is wanted, and its tangent, for 64 of the left rows.
template <int kDepth, bool kWantsProduct, int kCols, class Left, class Right>
JF_INLINE void issue_pair(Fragment<kCols>& product, Fragment<kCols>& tangent, const Left& left,
                          int first_row, const Right& right) {
  const auto rows = left.primal().summed_along_columns(first_row);
  const auto columns = right.primal().summed_along_columns();
  if constexpr (kWantsProduct) issue_product<kDepth, kOverwrite>(product, rows, columns);
  if constexpr (Left::kMoves)
    issue_product<kDepth, kOverwrite>(tangent, left.tangent().summed_along_columns(first_row),
                                      columns);
  if constexpr (Right::kMoves)
    issue_product<kDepth, Left::kMoves ? kAdd : kOverwrite>(tangent, rows,
                                                            right.tangent().summed_along_columns());
}

// Waits for all products, among them those that give these tiles.
template <class Config, int kCols>
JF_INLINE void await_pairs(MovingScores<kCols>& tiles) {
  await_products<0>(tiles.probs);
  if (Config::kMovesQuery || Config::kMovesKey) pin(tiles.excess);
}
template <class Config, int kCols>
JF_INLINE void await_pairs(MovingGradients<kCols>& tiles) {
  await_pairs<Config>(static_cast<MovingScores<kCols>&>(tiles));
  if (Config::kMovesScores) pin(tiles.d_scores);
  if (Config::kMovesValue || Config::kMovesOutGradient) pin(tiles.d_tangents);
}

// Adds the tangent of weights * tokens, as far as either moves.
template <class Element, int kCols, bool kWeightsMove, class Tokens>
struct PairedWeights {
  PackedFragment<Element, kCols> primal, tangent;

  JF_INLINE void pack(const Fragment<kCols>& weights, const Fragment<kCols>& tangents) {
    if (Tokens::kMoves) primal.pack(weights);
    if (kWeightsMove) tangent.pack(tangents);
  }

  template <int kChannels>
  JF_INLINE void issue_adding(Fragment<kChannels>& to, const Tokens& tokens) {
    if constexpr (kWeightsMove)
      issue_product<kCols, kAdd>(to, tangent, tokens.primal().summed_along_rows());
    if constexpr (Tokens::kMoves)
      issue_product<kCols, kAdd>(to, primal, tokens.tangent().summed_along_rows());
  }
};

template <class Element, int kCols, bool kWeightsMove, class Tokens>
JF_INLINE void pin(PairedWeights<Element, kCols, kWeightsMove, Tokens>& weights) {
  if (Tokens::kMoves) pin(weights.primal);
  if (kWeightsMove) pin(weights.tangent);
}

// From the products to the probabilities and the excess. `count` is the use of the bias's stages.
template <class Config, bool kTransposed, int kCols, class Shared, class Terms, class Centre>
JF_INLINE void find_scores(TangentStep<Config, kTransposed, kCols>& step,
                           MovingScores<kCols>& tiles, Shared& shared, u32 count, TilePlace within,
                           Terms& terms, Centre centre) {
  const auto& bias = shared.bias;
  step.to_probabilities(
      tiles.probs, bias.template read<kTransposed, kCols>(shared.bias_ring, count, within), terms);
  if constexpr (Config::kMovesScores)
    step.to_excess(tiles.excess, bias.template read_tangent<kTransposed, kCols>(count, within),
                   centre);
  bias.release(shared.bias_ring, count);
}

}  // namespace jaxflash::sm90
