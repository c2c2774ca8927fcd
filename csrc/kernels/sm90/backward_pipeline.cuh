// The Hopper backward kernel's work items, shared memory and loading warps.
#pragma once

#include "key_work.cuh"
#include "sm90/bias.cuh"
#include "sm90/sum_turns.cuh"
#include "sm90/token_ring.cuh"

namespace jaxflash::sm90 {

constexpr int kBackwardGroups = 2, kBackwardWarps = kBackwardGroups * kGroupWarps;

template <class Config>
struct BackwardWork : KeyWork<Config> {
  int steps;
  bool is_end;
};

// One tile of queries of one head.
struct StepNote {
  TileNote tile;
  u32 scratch_index;
  HeadValues head;
};

template <class Config, class Exchange>
struct BackwardShared {
  static constexpr int kStages = 2;

  KeyTile<Config, Config::kTileKv> k[Config::kKeyStages];
  ValueTile<Config, Config::kTileKv> v[1];
  KeyTile<Config, Config::kTileQ> q[kStages];
  ValueTile<Config, Config::kTileQ> d_out[Config::kOutStages];
  // What the two groups compute for each other. While one still reads a step's, the other may
  // write the next step's.
  Exchange exchange[2];
  BiasStages<Config, 1> bias;
  RowTerms<Config::kTileQ> terms[kStages];
  StepNote notes[kStages];
  TokenRing<Config::kKeyStages> k_ring;
  TokenRing<1> v_ring;
  TokenRing<kStages> q_ring;
  TokenRing<Config::kOutStages> d_out_ring;
  Ring<1> bias_ring;
  Barrier exchanged[2];
  SumTurns<Config> turns;
  WorkQueue<BackwardWork<Config>> work;

  JF_INLINE void init() {
    k_ring.init(kBackwardWarps);
    v_ring.init(kBackwardWarps);
    q_ring.init(kBackwardWarps);
    d_out_ring.init(kBackwardWarps);
    exchanged[0].init(kBackwardWarps);
    exchanged[1].init(kBackwardWarps);
    if (bias.kIsPresent) bias_ring.init(kBackwardWarps);
    if (Config::kFindsDq) turns.init(kBackwardWarps);
    work.init(kBackwardWarps + 1 + Config::kFindsDq);
  }

  JF_INLINE const auto& keys(u32 use) const { return k[k_ring.stage(use)]; }
  JF_INLINE const auto& queries(u32 step) const { return q[q_ring.stage(step)]; }
  JF_INLINE const auto& gradients(u32 step) const { return d_out[d_out_ring.stage(step)]; }

  JF_INLINE void send_exchange(u32 step) {
    fence_for_async_reads();
    exchanged[step % 2].arrive_as_warp();
  }
  JF_INLINE void await_exchange(u32 step) { exchanged[step % 2].wait(step / 2 % 2); }
};

template <class Config, class Shared>
struct BackwardProducer {
  using Work = BackwardWork<Config>;
  using Scratch = QueryTileScratch<Config>;
  static constexpr int kTileQ = Config::kTileQ, kTileKv = Config::kTileKv;

  const BackwardParams& params;
  Shared& shared;

  JF_INLINE void load_keys_and_values(const Work& work, u32 use) const {
    const auto tile = [&](const Sharing& sharing) {
      return TokenTile::of_keys(params.problem, sharing.entry(work.batch), work.kv_head,
                                work.example.sequence, work.first_key());
    };
    const TokenTile keys = tile(params.problem.key_sharing);
    const TokenTile values = tile(params.problem.value_sharing);
    if (use > 0) {
      prefetch<ValueTile<Config, kTileKv>>(params.v, values.corner);
      prefetch<KeyTile<Config, kTileKv>>(params.k, keys.corner);
    }
    // In the order in which their stages become free.
    if (Config::kKeyStages > 1) shared.k_ring.load(shared.k, use, params.k, keys);
    shared.v_ring.load(shared.v, use, params.v, values);
    if (Config::kKeyStages == 1) shared.k_ring.load(shared.k, use, params.k, keys);
  }

  JF_INLINE void claim_and_load_keys() const {
    prefetch_map(params.k);
    prefetch_map(params.v);
    const WorkOrder order = Work::order(params, gridDim.x);
    u32 round = 0, key_use = 0;
    for (u32 index; (index = claim(params.scratch.work_counter)) < order.size();) {
      Work& work = shared.work.reserve(round);
      if (!work.describe(params, order[index])) continue;
      work.steps = work.query_tiles.count();
      shared.work.publish(round);
      if (work.steps > 0) load_keys_and_values(work, key_use++);
      shared.work.await_request(round++);
    }
    shared.work.close(round);
  }

  JF_INLINE void load_step(const Work& work, u32 step, int head, TileNote tile) const {
    const Problem& problem = params.problem;
    const int first_query = tile.tile() * kTileQ;
    const auto rows =
        TokenTile::of_queries(problem, work.batch, head, work.example.sequence, first_query);
    StepNote note = {tile, work.scratch_index(problem, head, tile.tile())};
    note.head.load<Config>(problem, work.example.example, head);
    const u32 stage = shared.q_ring.stage(step);
    Barrier& full = shared.q_ring.acquire(step);
    shared.notes[stage] = note;
    full.expect(sizeof shared.terms[0]);
    start_load(&shared.terms[stage], Scratch{params.scratch, note.scratch_index}.terms(),
               sizeof shared.terms[0], full);
    shared.q_ring.start(shared.q, step, params.q, rows);
    if (Config::kOutStages == 1) prefetch<ValueTile<Config, kTileQ>>(params.d_out, rows.corner);
    shared.d_out_ring.acquire(step);
    shared.d_out_ring.start(shared.d_out, step, params.d_out, rows);
    shared.q_ring.finish(shared.q, step, rows);
    shared.d_out_ring.finish(shared.d_out, step, rows);
    shared.bias.load(shared.bias_ring, step, {params.bias, problem, work.example.example, head},
                     {first_query, work.first_key()});
  }

  JF_INLINE void load_queries() const {
    prefetch_map(params.q);
    prefetch_map(params.d_out);
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      int left = work.steps;
      if (left == 0) return shared.work.request_in_time(0, 0);
      work.query_tiles.for_each([&](int tile, int member, bool pattern_is_full) {
        shared.work.request_in_time(left, work.steps);
        const Span keys = {work.first_key(), work.first_key() + kTileKv};
        const bool band_is_full = work.example.sequence.band.is_full(work.queries(tile), keys);
        load_step(work, step++, work.first_head + member,
                  TileNote::of(tile, --left == 0, band_is_full, pattern_is_full));
      });
    });
  }

  JF_INLINE void take_turns() const {
    u32 step = 0;
    shared.work.for_each([&](const Work& work) {
      for (const u32 end = step + work.steps; step != end; ++step) {
        // The stage stays until we are done with it, as its step cannot end before it has a turn.
        shared.q_ring.wait(step);
        const StepNote& note = shared.notes[shared.q_ring.stage(step)];
        const Visitors& visitors = shared.terms[shared.q_ring.stage(step)].visitors;
        DqTarget<Config>& target = shared.turns.reserve(step);
        if (work.key_tile == visitors.last) {
          const Sequence& sequence = work.example.sequence;
          target = {params.dq.rows<typename Config::QueryGradient>(
                        work.batch, note.head.head, sequence.query_start, sequence.query_rows),
                    note.tile.tile() * kTileQ, work.example.scale};
        }
        shared.turns.grant(step, params.scratch, note.scratch_index, visitors, work.key_tile);
      }
    });
    shared.turns.close(step);
  }
};

}  // namespace jaxflash::sm90
