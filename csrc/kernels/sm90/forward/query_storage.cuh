// Work items and shared memory of the Hopper kernels that keep a tile of queries while keys and
// values go by.
#pragma once

#include "async/pages.cuh"
#include "sm90/bias.cuh"
#include "sm90/forward/convert.cuh"
#include "sm90/forward/segment_masks.cuh"
#include "sm90/forward/token_scales.cuh"
#include "sm90/forward/weight_sums.cuh"
#include "work/query_work.cuh"

namespace jaxflash::sm90 {

template <class Config>
struct QueryItem : QueryWork<Config> {
  struct NoPages {};
  using Pages =
      Choose<Config::kPageSize == 0, NoPages, PagedRows<const unsigned short, Config::kPageSize>>;

  // Worked out once, since every instruction of a loading warp delays a computing one.
  Span whole_tiles;  // of which the band hides nothing
  Pages key_pages, value_pages;
  int steps;
  bool is_end;

  template <class Params, class Item>
  JF_INLINE bool describe(const Params& params, Item item) {
    if (!QueryWork<Config>::describe(params, item)) return false;
    const Band& band = this->example.sequence.band;
    Span queries = this->queries(this->first_row(), Config::kTileQ);
    if (Config::kClearsPadding && queries.begin < band.query_length)
      queries.end = lesser(queries.end, band.query_length);
    whole_tiles = band.keys_for_each(queries).whole_tiles(Config::kTileKv);
    steps = this->key_tiles.count();
    if constexpr (Config::kPageSize > 0) {
      using Column = typename Pages::Value;
      key_pages = this->template pages<Column>(params.problem, params.key_cache, this->key_entry);
      value_pages =
          this->template pages<Column>(params.problem, params.value_cache, this->value_entry);
    }
    return true;
  }

  // With Config::kClearsPadding, a forward masks no tile for the sake of rows past the length.
  template <int kChannels>
  JF_INLINE void clear_padding(Fragment<kChannels>& out, int first) const {
    const int rows = this->example.sequence.band.query_length * Config::kPackedHeads - first;
    if (Config::kClearsPadding && uniform(rows) < 16) {
      JF_UNROLL for (int i = 0; i < out.kSize; ++i)
        out[i] = out.row(i) < rows ? out[i] : 0.f;
    }
  }

  // Whether a group may leave out a tile. Under a causal mask, group 0 often sees none of the
  // first.
  JF_INLINE bool lets_skip(TileNote note, int group) const {
    if (!note.band_cuts() || note.is_last()) return false;
    const Span queries = this->queries(this->first_row() + 64 * group, 64);
    return uniform(this->example.sequence.band.keys_for(queries).end) <=
           note.tile() * Config::kTileKv;
  }

  JF_INLINE TileNote note(TileVisit visit, int steps_left) const {
    return TileNote::of(visit.tile, steps_left == 1, whole_tiles.has(visit.tile),
                        visit.pattern_is_full);
  }

  // Calls body(visit, steps left with this one). Queries that see nothing take one wholly masked
  // step, which writes their zeros.
  template <class Body>
  JF_INLINE void for_each_key_tile(Body body) const {
    TileVisit visit = {this->key_tiles.tiles.begin, 0, false};
    if (steps > 0) visit = this->key_tiles.first();
#pragma unroll 1
    for (int left = greater(steps, 1); left > 0; --left) {
      body(visit, left);
      if (left > 1) visit = this->key_tiles.after(visit);
    }
  }
};

// For a group that gathers: gives the rows of each of an item's tiles in turn, and then none. Each
// tile is looked up while the one before it loads.
template <class Config, int kWarps = kGroupWarps>
class UpcomingRows {
  using Gather = RowGather<Config::kTileKv, kWarps>;

 public:
  JF_INLINE UpcomingRows(const QueryItem<Config>& work, int warp)
      : work_(work), warp_(warp), visit_(work.key_tiles.first()) {
    look_up();
  }

  JF_INLINE Gather next() {
    const Gather rows(warp_, work_.key_pages, found_);
    look_up();
    return rows;
  }

 private:
  JF_INLINE void look_up() {
    found_.key = -1;
    if (!work_.key_tiles.has(visit_)) return;
    found_ = {warp_, work_.key_pages, work_.live_keys(0), visit_.tile * Config::kTileKv};
    visit_ = work_.key_tiles.after(visit_);
  }

  const QueryItem<Config>& work_;
  const int warp_;
  TileVisit visit_;
  typename Gather::Lookup found_;
};

// Keys or values on their way to the products. With kArrivals, they land as 8 bits in stages of
// that kind, and the converting warps fill the others.
template <class Config, class Tile, int kStages, class Arrival, int kArrivals>
struct Feed {
  struct Room {
    Tile ready[kStages];
    Arrival arrived[kArrivals];

    JF_INLINE auto& landing() { return arrived; }
  };

  // Apart from the tiles, whose alignment would pad them to a kilobyte.
  struct Rings : Ring<kStages> {
    TokenRing<kArrivals> arrived;

    JF_INLINE void init(int readers, int loaders) {
      Ring<kStages>::init(readers, Config::kConvertingWarps);
      arrived.init(Config::kConvertingWarps, loaders);
    }

    // By each converting warp, which then fences and announces the stage.
    template <class Element>
    JF_INLINE void convert(Room& room, u32 step, const float* scales, int warp) {
      arrived.wait(step);
      this->acquire(step);
      sm90::convert<Config, Element>(room.ready[this->stage(step)],
                                     room.arrived[arrived.stage(step)], scales, warp);
      arrived.release(step);
    }
    JF_INLINE void announce(u32 step) { this->full[this->stage(step)].arrive_as_warp(); }
    JF_INLINE auto& landing() { return arrived; }
  };
};

template <class Config, class Tile, int kStages, class Arrival>
struct Feed<Config, Tile, kStages, Arrival, 0> {
  struct Room {
    Tile ready[kStages];

    JF_INLINE auto& landing() { return ready; }
  };
  struct Rings : TokenRing<kStages> {
    JF_INLINE TokenRing<kStages>& landing() { return *this; }
  };
};

template <class Config, class Tile, class Arrival>
struct Feed<Config, Tile, 0, Arrival, 0> {
  struct Room {};
  using Rings = Ring<1>;
};

template <class Config>
struct PlainTiles {
  static constexpr int kBiasParts = 1;
  using Queries = KeyTile<Config, Config::kTileQ>;
  using Keys = KeyTile<Config, Config::kTileKv>;
  using Values =
      Choose<kUnitsInStages<Config>, ValuesAndUnits<Config>, ValueTile<Config, Config::kTileKv>>;
};

template <class Config, class Tiles = PlainTiles<Config>>
struct QueryShared {
  using Element = typename Config::Element;
  static constexpr int kTileKv = Config::kTileKv, kBiasStages = Config::kBiasStages;
  static constexpr int kGroups = Config::kTileQ / 64;
  static constexpr int kWarps = kGroups * kGroupWarps;
  // Without stages of their own, values are read from the keys'.
  static constexpr bool kLoadsValues = Config::kValueStages > 0;

  using Keys = Feed<Config, typename Tiles::Keys, Config::kKeyStages,
                    PanelTile<kTileKv, Config::kHeadDim / 2>, Config::kKeyArrivals>;
  using Values =
      Feed<Config,
           Choose<sizeof(Element) == 1,
                  TransposedValues<kTileKv, Config::kValueDim + 8 * Config::kSumsByProduct>,
                  typename Tiles::Values>,
           Config::kValueStages, PanelTile<kTileKv, Config::kValueDim / 2>, Config::kValueArrivals>;
  // Three computing groups leave no registers for a converting one. The key warp then loads values
  // too, so that the value and bias warps can convert.
  static constexpr bool kConvertsWhileLoading = Config::kConvertingWarps == 2;
  static constexpr bool kGathers = Config::kPageSize > 0 && Config::kRunRows == 0;

  typename Tiles::Queries q[Config::kQueryStages];
  typename Keys::Room k;
  typename Values::Room v;
  Units<Config> units;
  BiasStages<Config, kBiasStages, Tiles::kBiasParts> bias;
  [[no_unique_address]] TokenScales<Config> scales;
  [[no_unique_address]] SegmentMasks<Config> masks;
  TileNote notes[Config::kKeyStages + Config::kKeyArrivals];
  TokenRing<Config::kQueryStages> q_ring, d_out_ring;
  typename Keys::Rings k_ring;
  typename Values::Rings v_ring;
  Ring<kBiasStages> bias_ring;
  WorkQueue<QueryItem<Config>> work;

  JF_INLINE void init() {
    q_ring.init(kWarps);
    d_out_ring.init(kWarps);
    k_ring.init(kWarps, kGathers ? kGroupWarps : 1 + 32 * kMasksAhead<Config>);
    v_ring.init(kWarps, kGathers ? kGroupWarps : 1);
    if (bias.kIsPresent) bias_ring.init(kWarps);
    scales.init();
    constexpr int kLoaders =
        1 + (kLoadsValues && !kConvertsWhileLoading) +
        (Config::Bias::kIsPresent || Config::kScalesTokens || kMasksAhead<Config>);
    work.init(kWarps + Config::kConvertingWarps + (kGathers ? kGroupWarps : kLoaders));
  }

  JF_INLINE TileNote& note(u32 step) { return notes[step % (sizeof notes / sizeof(TileNote))]; }
  JF_INLINE void await_keys(u32 step) {
    k_ring.wait(step);
    if (kGathers && Config::kKeyArrivals == 0) fence_for_async_reads();
  }
  JF_INLINE void await_values(u32 step) {
    v_ring.wait(step);
    if (kGathers && Config::kValueArrivals == 0) fence_for_async_reads();
  }
  // By a group that has waited for the step's keys.
  JF_INLINE void skip(u32 step, Turns<kGroups> turns) {
    k_ring.release(step);
    if (kLoadsValues) v_ring.wait(step), v_ring.release(step);
    bias.skip(bias_ring, step);
    turns.wait(), turns.pass();
  }
  JF_INLINE const auto& keys(u32 step) const { return k.ready[k_ring.stage(step)]; }
  JF_INLINE const auto& values(u32 step) const { return v.ready[v_ring.stage(step)]; }
};

}  // namespace jaxflash::sm90
