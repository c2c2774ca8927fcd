// Hopper backward pass, in persistent blocks. A block keeps a tile of keys and values in shared
// memory and their gradients in registers, while the queries of every head that shares them go by:
//
//   probs = exp(q k^T - lse)      d_scores = probs * (d_out v^T - delta)
//   dv += probs^T d_out           dk += d_scores^T q           dq += d_scores k
//
// dq is summed in global memory (see sum_turns.cuh), unless it is left to query_gradient.cuh. The
// scale is applied to dk and dq once, at the end.
// In warpgroup 0, one warp claims work and loads k and v, one streams q and d_out, and two keep
// dq's turns. Two warpgroups compute, dividing a step as Config::Step says: NarrowStep,
// RelayStep, WideStep or FewKeysStep, each in its file of backward/. Where two blocks share a
// multiprocessor, each has one narrow group.
//
//   barriers    filled by             freed by
//   work        key warp              every other warp, after the item's last use
//   k, v        key warp              each consumer warp, after its last product with them
//   q, terms    query warp            each consumer warp, after the step's dk; first turn warp
//   bias        query warp            each consumer warp, after adding it
//   d_out       query warp            each consumer warp, after the step's dv
//   exchange    every consumer warp   each narrow one, after its dq, unless the order shows that
//               or relaying group 0   group 1, once it has started dk
//   granted     first turn warp       second turn warp, once every consumer warp has added
//   fetched     first turn warp       each consumer warp, after reading the sums
//   turns       each narrow group lets the other start its arithmetic
//   named ones  the first turn warp lets each narrow group start a step's dq
#pragma once

#include "sm90/backward/few_keys.cuh"
#include "sm90/backward/narrow.cuh"
#include "sm90/backward/relay.cuh"
#include "sm90/backward/wide.cuh"

namespace jaxflash::sm90 {

template <class Config, class Group>
JF_INLINE void consume_backward(Group group) {
  const BackwardParams& params = group.params;
  auto& shared = group.shared;
  group.start();
  for (u32 round = 0; !uniform(int(shared.work.wait(round).is_end)); ++round) {
    const auto& work = shared.work[round];
    group.clear();
    if (uniform(work.steps) > 0) {
      shared.k_ring.wait(group.key_use);
      shared.v_ring.wait(group.key_use);
#pragma unroll 1
      while (!group.run(work)) {
      }
      ++group.key_use;
    }
    bool has_sums = true;
    if constexpr (Config::kItemRuns > 1) {
      static_assert(DividedItems::kWarps == kBackwardWarps<Config>);
      if (!uniform(int(work.run.is_whole()))) has_sums = group.join(work.run);
    }
    if (has_sums)
      group.write(work.rows(params.dk), work.rows(params.dv), work.first_key(), work.example.scale,
                  params.problem.numbers.dropout_gain);
    group.end_item();
    shared.work.done(round).arrive();
  }
  group.finish();
}

// Config::Step has
//   Shared<Config>          the block's shared memory
//   Group<Config, kGroup>   what a computing warpgroup runs
//   kGroupsDiffer           whether the two need code of their own
//   kLeavesFence            whether the first turn warp fences what they exchange
template <class Config>
JF_INLINE void backward(const BackwardParams& params) {
  using Step = typename Config::Step;
  using Shared = typename Step::template Shared<Config>;
  using First = typename Step::template Group<Config, 0>;
  using Second = typename Step::template Group<Config, 1>;
  divide_roles<Config, Shared, Config::kLoaderRegisters>(
      [&](Shared& shared, int warp) {
        if (!elect_one()) asm volatile("exit;");  // so that one lane counts for its warp
        const BackwardProducer<Config, Shared> producer = {params, shared};
        if (warp == 3) producer.load_queries();
        if (warp == 2) producer.claim_and_load_keys();
        if (Config::kFindsDq && warp == 1) producer.take_turns();
        if (Config::kFindsDq && warp == 0) shared.turns.pass_on_each(params.scratch);
      },
      [&](Shared& shared, int warp) {
        if constexpr (!Step::kGroupsDiffer) {
          consume_backward<Config>(First{params, shared, warp});
        } else if (warp < kGroupWarps) {
          consume_backward<Config>(First{params, shared, warp});
        } else {
          consume_backward<Config>(Second{params, shared, warp});
        }
      });
}

}  // namespace jaxflash::sm90
