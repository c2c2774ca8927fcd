// A work item of the kernels that keep a tile of one head's queries while keys go by.
#pragma once

#include "schedule.cuh"
#include "score.cuh"
#include "slots.cuh"
#include "tile_table.cuh"

namespace jaxflash {

template <class Config>
struct QueryWork {
  using QuerySlots = Slots<kQueries, Config::kTileQ>;

  ExampleValues example;
  HeadValues head;
  float sink;
  int batch, key_entry, value_entry, kv_head, first_query;
  TileWalk<Config::kHasPattern, true> key_tiles;

  static JF_INLINE WorkOrder order(const Problem& problem, u32 resident_blocks) {
    return {u32(problem.batch * problem.heads), QuerySlots{problem}.count(), resident_blocks};
  }

  // Returns false for an unused slot.
  template <class Params>
  JF_INLINE bool describe(const Params& params, WorkItem item) {
    const Problem& problem = params.problem;
    const QuerySlots slots = {problem};
    const int own_batch = u32(item.head) / problem.heads, own_head = u32(item.head) % problem.heads;
    const int slot = slots.count() - 1 - item.rank;
    const SlotOwner owner = slots.owner(own_batch, slot);
    if (!slots.is_used(owner)) return false;
    batch = own_batch;
    key_entry = problem.key_sharing.entry(own_batch);
    value_entry = problem.value_sharing.entry(own_batch);
    kv_head = u32(own_head) / (u32(problem.heads) / problem.kv_heads);
    first_query = owner.tile * Config::kTileQ - params.query_shift;
    example.load(problem, owner.example);
    head.template load<Config>(problem, owner.example, own_head);
    sink = problem.sinks.data ? problem.sinks.scalar<float>(owner.example, own_head) : -infinity();
    const Span keys = example.sequence.band.keys_for(queries(first_query, Config::kTileQ));
    key_tiles.start(keys.tiles(Config::kTileKv), params.by_queries, owner.example, own_head, 1,
                    slot);
    return true;
  }

  // Rows that the sequence does not own are never written, so they need no mask.
  JF_INLINE Span queries(int first, int count) const {
    return Span{first, first + count}.overlap({0, example.sequence.query_rows});
  }

  template <class T>
  JF_INLINE Rows<T> rows(const Tensor& result) const {
    return result.rows<T>(batch, head.head, example.sequence.query_start,
                          example.sequence.query_rows);
  }

  // Writes the statistics of a warp's queries, and gives the factors that normalise their output.
  JF_INLINE void finish(const Problem& problem, const OnlineSoftmax& softmax, RowStats* stats,
                        int first, float (&normalisers)[2]) const {
    const Sequence& sequence = example.sequence;
    stats += problem.head_index(batch, head.head) * problem.query_rows + sequence.query_start;
    softmax.finish({stats, 1, sequence.query_rows}, first, sink, sequence.band.query_length,
                   normalisers);
    if (Config::kHasDropout) {
      for (float& normaliser : normalisers) normaliser *= problem.dropout_gain;
    }
  }
};

}  // namespace jaxflash
