// The first product of Hopper's forward for wide heads; see sliced/panel.cuh. For each tile apart:
//
//   probs = exp(q k^T - the row's maximum in that tile)
#pragma once

#include "sm90/sliced/first_kernel.cuh"

namespace jaxflash::sm90 {
namespace sliced {

template <class Config, class Base = FirstKernel<Config, SlicedForwardParams>>
struct FindProbs : Base {
  using Work = typename Base::Work;
  using Tiles = typename Base::Tiles;
  using Element = typename Config::Element;
  static_assert(Tiles::kTileBytes == Tiles::kPlaneBytes + kRows * sizeof(TileStats));
  using PartScorer = Scorer<Config, false, kDepth>;

  struct Group : Multiplier<Config, typename Base::Shared> {
    const SlicedForwardParams& params;

    JF_INLINE void find_probs(const Work& work, TileVisit visit) {
      const int warp = this->warp;
      // No product covers what follows this one, so its branches are decided first.
      const bool is_plain = PartScorer::kHasNoOptions && uniform(int(work.is_plain(visit, warp)));
      PerRow factor = work.example.scale;
      Fragment<Config::kTileKv> scores;
      this->template find_scores<Config::kHeadDim>(scores);
      FragmentBits kept[Tiles::kParts];
      if (!is_plain) {
        JF_UNROLL for (int part = 0; part < Tiles::kParts; ++part) {
          const TilePlace first = work.place(visit, warp, part);
          auto scorer = work.template prepared<PartScorer>(params.problem, visit, first);
          auto own = scores.template part<kDepth>(part);
          scorer.to_scores(own, work.bias(params.problem, first));
          scores.set_part(part, own);
          factor = scorer.factor(), kept[part] = scorer.kept();
        }
      }
      OnlineSoftmax<Element> softmax;
      const auto exponent = softmax.raise_max(scores, factor);
      JF_UNROLL for (int part = 0; part < Tiles::kParts; ++part) {
        auto own = scores.template part<kDepth>(part);
        __syncwarp();  // or ptxas puts all the stores last, where nothing overlaps them
        softmax.exponentiate(own, exponent);
        if (Config::kHasDropout) kept[part].replace_others(own, 0.f), softmax.count_kept(own);
        this->put_weights(own, work.block(visit, warp, part), Tiles::kToNextTerm);
      }
      auto* const stats = reinterpret_cast<TileStats*>(work.tile(visit) + Tiles::kPlaneBytes);
      JF_UNROLL for (int r = 0; r < 2; ++r) {
        const TileStats own = {softmax.max[r], sum_over_row(softmax.sum[r]),
                               Config::kHasDropout ? sum_over_row(softmax.kept[r]) : 0.f};
        if (lane_index() % 4 == 0) stats[16 * warp + Fragment<8>::row_of_half(r)] = own;
      }
    }

    JF_INLINE void run(const Work& work) {
      work.for_each([&](TileVisit visit, int) { find_probs(work, visit); });
    }
  };
};

}  // namespace sliced

template <class Config>
JF_INLINE void sliced_probs(const SlicedForwardParams& params) {
  sliced::run_block<Config, sliced::FindProbs<Config>>(params);
}

}  // namespace jaxflash::sm90
