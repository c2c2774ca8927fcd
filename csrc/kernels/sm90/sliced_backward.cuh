// The last three products of Hopper's backward for wide heads; see sliced/panel.cuh:
//
//   dv += probs^T d_out      dk += d_scores^T q      dq = d_scores k
//
// An item is one slice of one tile of any of them. A tile's slices are claimed together, so that
// they meet its weights in L2. Where the panel lacks some of a key's queries, dk and dv are summed
// in float32, by one item in each launch, and so in a fixed order.
#pragma once

#include "core/store.cuh"
#include "sm90/sliced/panel.cuh"
#include "work/key_work.cuh"
#include "work/query_work.cuh"

namespace jaxflash::sm90 {
namespace sliced {

template <class Config>
struct MultiplyWeights {
  using Params = SlicedBackwardParams;
  using Tiles = Panel<Config, Params>;
  using OfKeys = Slices<Config, Config::kHeadDim>;  // or of queries
  using OfValues = Slices<Config, Config::kValueDim>;
  static constexpr u32 kKeyItems = OfValues::kCount + OfKeys::kCount;
  static_assert(Tiles::kParts == 2);
  enum Gradient { kDv, kDk, kDq };

  // Those that have any of the panel's heads, counted over the whole batch.
  static JF_INLINE Span key_heads(const Params& params) {
    return Tiles{params}.heads().tiles(u32(params.problem.heads) / params.problem.kv_heads);
  }
  static JF_INLINE u32 key_slots(const Params& params) {
    return Slots<kKeys, kRows>{params.problem}.count();
  }
  static JF_INLINE u32 key_items(const Params& params) {
    return key_heads(params).size() * key_slots(params) * kKeyItems;
  }
  static JF_INLINE u32 items(const Params& params) {
    return key_items(params) + Tiles{params}.query_tiles() * OfKeys::kCount;
  }

  struct Work {
    QueryWork<Config> queries;  // for dq
    KeyWork<Config> keys;       // for the others
    TileWalk<Config::kHasPattern> walk;
    const char* weights;  // of tile 0 and head 0 of the walk
    i64 tile_stride;
    Gradient gradient;
    int slice, steps;
    bool is_end;

    JF_INLINE bool describe(const Params& params, u32 index) {
      const u32 first_of_dq = key_items(params);
      const bool is_used = index < first_of_dq ? describe_keys(params, index)
                                               : describe_queries(params, index - first_of_dq);
      if (!is_used) return false;
      steps = walk.count();
      return steps > 0 || gradient == kDq || !Config::kSharesKeySums;
    }

    template <class Body>
    JF_INLINE void for_each(Body body) const {
      for_each_tile(walk, steps, body);
    }

   private:
    JF_INLINE bool describe_queries(const Params& params, u32 index) {
      const Tiles panel = {params};
      const WorkItem tile = panel.query_tile(index / OfKeys::kCount, OfKeys::kCount);
      gradient = kDq, slice = index % OfKeys::kCount;
      if (!queries.describe(params, tile)) return false;
      walk = {queries.key_tiles.tiles, 1, queries.key_tiles.line, 0};
      weights = panel.row(tile) + Tiles::kPlaneBytes;
      tile_stride = Tiles::kTileBytes;
      return true;
    }

    JF_INLINE bool describe_keys(const Params& params, u32 index) {
      const Problem& problem = params.problem;
      const Tiles panel = {params};
      const WorkOrder order = {u32(key_heads(params).size()), key_slots(params),
                               gridDim.x / kKeyItems + 1};
      const WorkItem item = order[index / kKeyItems];
      const int own = index % kKeyItems, key_head = key_heads(params).begin + item.head,
                slot = item.rank;
      gradient = own < OfValues::kCount ? kDv : kDk;
      slice = gradient == kDv ? own : own - OfValues::kCount;
      if (!keys.describe(params, {key_head, slot})) return false;
      const int group = keys.query_tiles.heads, first = keys.first_query_slot;
      const Span heads = panel.heads().overlap({key_head * group, (key_head + 1) * group});
      const Span tiles =
          keys.query_tiles.tiles.overlap({panel.slots().begin - first, panel.slots().end - first});
      keys.first_head = heads.begin - keys.batch * problem.heads;
      walk.start(tiles.empty() ? Span{0, 0} : tiles, params.by_keys, keys.example.example,
                 keys.first_head, heads.size(), slot);
      weights = panel.row(heads.begin, first) + i64(keys.key_tile) * Tiles::kTileBytes +
                (gradient == kDk) * Tiles::kPlaneBytes;
      tile_stride = panel.slot_bytes();
      return true;
    }
  };

  using Shared = Stages<256, Work>;

  struct Left : Loader<Config, Shared> {
    const Params& params;

    JF_INLINE const char* tile(const Work& work, TileVisit visit) const {
      return work.weights + visit.tile * work.tile_stride + visit.head * Tiles{params}.head_bytes();
    }

    JF_INLINE void run(const Work& work) {
      const int along = work.gradient == kDq ? Tiles::kToNextKeys : Tiles::kToOtherQueries;
      const int across = Tiles::kToNextKeys + Tiles::kToOtherQueries - along;
      work.for_each([&](TileVisit visit, int) {
#pragma unroll 1
        for (int half = 0; half < 2; ++half)
          this->load_weights(tile(work, visit) + half * along * kBlockBytes, across,
                             Tiles::kToNextTerm);
      });
    }
  };

  struct Right : Loader<Config, Shared> {
    const Params& params;

    JF_INLINE void load(const Work& work, TileVisit visit, int first) {
      if (work.gradient == kDq) {
        const QueryWork<Config>& own = work.queries;
        const auto rows =
            TokenTile::of_keys(params.problem, own.key_entry, own.kv_head, own.example.sequence,
                               first)
                .template with_dead_rows<kDepth>(Config::kHasDeadKeys, own.key_words_at());
        return this->template load_slice<OfKeys>(params.k, rows, work.slice);
      }
      const KeyWork<Config>& own = work.keys;
      const auto rows =
          TokenTile::of_queries(params.problem, own.batch, own.first_head + visit.head,
                                own.example.sequence, first)
              .template with_dead_rows<kDepth>(Config::kHasDeadQueries, own.query_words_at());
      work.gradient == kDk ? this->template load_slice<OfKeys>(params.q, rows, work.slice)
                           : this->template load_slice<OfValues>(params.d_out, rows, work.slice);
    }

    JF_INLINE void run(const Work& work) {
      if (work.steps == 0) this->shared.work.request_in_time(0, 0);
      work.for_each([&](TileVisit visit, int left) {
        this->shared.work.request_in_time(left, work.steps);
#pragma unroll 1
        for (int half = 0; half < 2; ++half) load(work, visit, visit.tile * kRows + half * kDepth);
      });
    }
  };

  struct Group : Multiplier<Config, Shared> {
    const Params& params;

    template <class Result, bool kOfKeys, class Target>
    JF_INLINE void sum(const Work& work, Target rows, int first_token, float factor) {
      Fragment<Result::kWidth> sums;
      sums.clear();
      this->add_stages(sums, 2 * uniform(work.steps), [&](TermPair) {
        const auto tokens = this->template tokens<Result>();
        if constexpr (kOfKeys) {
          start_product<kDepth, kAdd>(sums, this->weights().summed_along_rows(), tokens);
        } else {
          start_product<kDepth, kAdd>(sums, this->weights().summed_along_columns(0), tokens);
        }
      });
      sums.scale(factor);
      store_tokens(sums, rows.from_channel(work.slice * Result::kWidth),
                   first_token + 16 * this->warp, Result::width(work.slice));
    }

    JF_INLINE void run(const Work& work) {
      const int gradient = uniform(int(work.gradient));
      if (gradient == kDq) {
        const QueryWork<Config>& own = work.queries;
        sum<OfKeys, false>(work, own.template rows<typename Config::QueryGradient>(params.dq),
                           own.first_query, Config::kAppliesScale ? own.example.scale : 1.f);
      } else if (gradient == kDk) {
        sum<OfKeys, true>(work, work.keys.rows(params.dk), work.keys.first_key(),
                          work.keys.example.scale);
      } else {
        sum<OfValues, true>(work, work.keys.rows(params.dv), work.keys.first_key(),
                            params.problem.numbers.dropout_gain);
      }
    }
  };
};

}  // namespace sliced

template <class Config>
JF_INLINE void sliced_backward(const SlicedBackwardParams& params) {
  sliced::run_block<Config, sliced::MultiplyWeights<Config>>(params);
}

}  // namespace jaxflash::sm90
