// Hopper backward pass, in persistent blocks. A block keeps a tile of keys and values in shared
// memory and their gradients in registers, while the queries of every head that shares them go by:
//
//   probs = exp(q k^T - lse)      d_scores = probs * (d_out v^T - delta)
//   dv += probs^T d_out           dk += d_scores^T q           dq += d_scores k
//
// dq is added to float32 sums in global memory. The scale is applied to dk and dq once, at the end.
// In warpgroup 0, one warp claims work and streams q and d_out, one loads k and v, and two may keep
// dq's turns. Two warpgroups compute, dividing a step as backward_narrow.cuh or
// backward_wide.cuh does.
//
//   barriers    filled by             freed by
//   work        query warp            every other warp, after the item's last use
//   k, v        key warp              each group, after its last product with them
//   q, terms    query warp            each group, after the step's dk
//   d_out       query warp            each group, after the step's dv
//   exchanged   every consumer warp   the next step's exchange, as there are two buffers
#pragma once

#include "sm90/backward_narrow.cuh"
#include "sm90/backward_wide.cuh"

namespace jaxflash::sm90 {

template <class Config, class Group>
JF_INLINE void consume_backward(const BackwardParams& params, Group group) {
  const Problem& problem = params.problem;
  auto& shared = group.shared;
  u32 count = 0;
  for (u32 round = 0; !uniform(int(shared.work.wait(round).is_end)); ++round) {
    const BackwardWork& work = shared.work[round];
    const int first_key = uniform(work.first_key), last_tile = uniform(work.query_tiles.begin);
    const int tiles = uniform(work.query_tiles.size());
    const typename Config::Mask mask(problem.sequence(uniform(work.query_offset)));
    const typename Config::Score score = {uniform(work.scale)};
    group.clear();
    if (tiles > 0) {
      shared.k_ring.wait(work.key_use);
      shared.v_ring.wait(work.key_use);
      // Scratch is indexed in 32 bits here: the host limits the number of query tiles.
      u32 head_start = uniform(
          u32(QueryTileScratch<Config>::index_of(problem, work.batch, work.heads.begin, 0)));
#pragma unroll 1
      for (int heads_left = uniform(work.heads.size()); heads_left > 0; --heads_left) {
#pragma unroll 1
        for (int tile = last_tile + tiles - 1; tile >= last_tile; --tile) {
          group.run({count++,
                     heads_left == 1 && tile == last_tile,
                     tile * Config::kTileQ,
                     first_key,
                     {params.scratch, head_start + tile},
                     mask,
                     score});
        }
        head_start += QueryTileScratch<Config>::tiles(problem);
      }
    }
    using Gradient = typename Config::KeyGradient;
    group.write(params.dk.rows<Gradient>(work.batch, work.kv_head, problem.key_length),
                params.dv.rows<Gradient>(work.batch, work.kv_head, problem.key_length), first_key,
                work.scale);
    shared.work.done(round).arrive_as_warp();
  }
}

template <class Config, class Shared>
JF_INLINE void backward_over(const BackwardParams& params) {
  static_assert(sizeof(Shared) <= kSharedLimit);
  static_assert(Config::kThreads == kGroupThreads * (kBackwardGroups + 1));
  Shared& shared = shared_storage<Shared>();
  const int warp = uniform(threadIdx.x / 32) - kGroupWarps;
  if (threadIdx.x == 0) shared.init();
  publish_barriers();

  if (warp < 0) {
    Registers<kBackwardGroups>::become_producer();
    if (!elect_one()) return;
    const BackwardProducer<Config, Shared> producer = {params, shared};
    if (warp == -1) producer.claim_and_load_queries();
    if (warp == -2) producer.load_keys_and_values();
    if (Config::kReproducible && warp == -3) producer.take_dq_turns();
    if (Config::kReproducible && warp == -4) shared.dq_turns.pass_on_each();
  } else {
    Registers<kBackwardGroups>::become_consumer();
    if constexpr (!Config::kWide) {
      consume_backward<Config>(params, NarrowGroup<Config>{shared, warp});
    } else if (warp < kGroupWarps) {
      consume_backward<Config>(params, WideGroup<Config, 0>{shared, warp});
    } else {
      consume_backward<Config>(params, WideGroup<Config, 1>{shared, warp});
    }
  }
}

template <class Config>
JF_INLINE void backward(const BackwardParams& params) {
  if constexpr (Config::kWide) {
    backward_over<Config, WideShared<Config>>(params);
  } else {
    backward_over<Config, NarrowShared<Config>>(params);
  }
}

}  // namespace jaxflash::sm90
