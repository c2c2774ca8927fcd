// How the warps of a block divide the work and hand data to each other.
#pragma once

#include "core/elements.cuh"

namespace jaxflash {

constexpr int kGroupThreads = 128, kGroupWarps = 4;

// Divides a block's registers among the roles of divide_roles(). Consumers get all that the others
// can spare. The totals must fit what the launch allocated, or the consumers wait for ever.
template <int kGroups, int kBlocks, int kLeastForProducer, int kLeastForConverter, int kConverters>
struct Registers {
  static constexpr int kMost = 240, kConsumers = kGroups - 1 - kConverters;
  static constexpr int kAtLaunch = 512 / (kBlocks * kGroups) / 8 * 8, kAll = kAtLaunch * kGroups;
  static constexpr int kConsumer = lesser(
      (kAll - kLeastForProducer - kConverters * kLeastForConverter) / kConsumers / 8 * 8, kMost);
  static constexpr int kSpare = kAll - kConsumer * kConsumers;
  static constexpr int kProducer = greater(kSpare / (1 + kConverters) / 8 * 8, kLeastForProducer);
  static constexpr int kConverter = (kSpare - kProducer) / greater(kConverters, 1) / 8 * 8;
  static_assert(kProducer <= kSpare && kConverter >= kLeastForConverter);

  // Two groups on a multiprocessor have all that a thread can use from the start.
  template <int kCount>
  static JF_INLINE void take() {
    if constexpr (kBlocks * kGroups > 2 && kCount > kAtLaunch) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
    } else if constexpr (kBlocks * kGroups > 2) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
    }
  }
};

// True in one lane. Unlike a test of the lane's number, this lets the code that it guards keep its
// values in uniform registers, of which the producers have more than ordinary ones.
JF_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Makes this thread's writes to shared memory visible to the tensor cores and TMA.
JF_INLINE void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  u64 state;

  JF_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  JF_INLINE void arrive(bool condition = true) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            shared_address(this)),
        "r"(int(condition))
        : "memory");
  }
  JF_INLINE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  JF_INLINE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Keeps the phase open until this thread's start_copy() calls so far are complete.
  JF_INLINE void await_copies_too() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // One arrival for the whole warp, after all its lanes' writes.
  JF_INLINE void arrive_as_warp() {
    __syncwarp();
    arrive(lane_index() == 0);
  }
  // By one thread, at a barrier where every lane of the other warps arrives.
  JF_INLINE void arrive_for_warp() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 32;" ::"r"(shared_address(this))
                 : "memory");
  }
  JF_INLINE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "@!p bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

template <class Config>
JF_INLINE constexpr int resident_blocks() {
  if constexpr (requires { Config::kBlocks; }) {
    return Config::kBlocks;
  } else {
    return 1;
  }
}

// Runs a block: produce(shared, warp) in warpgroup 0, convert(shared, warp) in the next
// kConverters, and consume(shared, warp) in the others. Each role's warps count from 0.
template <class Config, class Shared, int kLeastForProducer, int kLeastForConverter = 0,
          int kConverters = 0, class Produce, class Consume, class Convert = DoNothing>
JF_INLINE void divide_roles(Produce produce, Consume consume, Convert convert = {}) {
  using Budget = Registers<Config::kThreads / kGroupThreads, resident_blocks<Config>(),
                           kLeastForProducer, kLeastForConverter, kConverters>;
  constexpr bool kConverts = kConverters > 0;
  constexpr int kFirstConsumer = (1 + kConverters) * kGroupWarps;
  Shared& shared = shared_storage<Config, Shared>();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init();
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();

  if (warp < kGroupWarps) {
    Budget::template take<Budget::kProducer>();
    produce(shared, warp);
  } else if (!kConverts || warp >= kFirstConsumer) {
    Budget::template take<Budget::kConsumer>();
    consume(shared, warp - kFirstConsumer);
  } else if constexpr (kConverts) {
    Budget::template take<Budget::kConverter>();
    convert(shared, warp - kGroupWarps);
  }
}

// The barriers of a ring of buffers. Both sides count its uses from the start of the kernel. Every
// lane frees a stage for itself, which is no slower than one for all, and which racecheck follows.
template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  static JF_INLINE u32 stage(u32 use) { return use % kStages; }

  JF_INLINE void init(int reading_warps, int writers = 1) {
    JF_UNROLL for (int i = 0; i < kStages; ++i)
      full[i].init(writers), empty[i].init(32 * reading_warps);
  }
  // Waits until the stage is free, and returns the barrier on which to announce its contents.
  JF_INLINE Barrier& acquire(u32 use) {
    empty[stage(use)].wait(use / kStages % 2 ^ 1);
    return full[stage(use)];
  }
  JF_INLINE void wait(u32 use) { full[stage(use)].wait(use / kStages % 2); }
  // By each warp that reads the stage, once its last product with it has completed.
  JF_INLINE void release(u32 use, bool condition = true) { empty[stage(use)].arrive(condition); }
  JF_INLINE void release_for_warp(u32 use) { empty[stage(use)].arrive_for_warp(); }
};

// Carries claimed work from the warp that claims it to all the others.
template <class Work>
struct WorkQueue {
  static constexpr int kSlots = 4;
  // Steps before an item's loads end at which the next is claimed. Sooner would balance worse, and
  // later would leave no time to look it up.
  static constexpr int kLeadSteps = 4;
  Ring<kSlots> ring;
  Barrier requested;
  Work slots[kSlots];

  JF_INLINE void init(int readers) { ring.init(readers), requested.init(1); }

  // Work is filled in place, since the claiming warp has too few registers to hold it.
  JF_INLINE Work& reserve(u32 round) {
    ring.acquire(round);
    return slots[ring.stage(round)];
  }
  JF_INLINE void publish(u32 round, bool is_end = false) {
    slots[ring.stage(round)].is_end = is_end;
    ring.full[ring.stage(round)].arrive();
  }
  JF_INLINE void close(u32 round) { reserve(round), publish(round, true); }

  // One loading warp calls this before each step, or once for an item that has none.
  JF_INLINE void request_in_time(int steps_left, int steps) {
    requested.arrive(steps_left == lesser(steps, kLeadSteps));
  }
  JF_INLINE void await_request(u32 round) { requested.wait(round % 2); }

  // Readers keep the slot until they have finished its work, which spares them the registers.
  JF_INLINE const Work& operator[](u32 round) const { return slots[ring.stage(round)]; }
  JF_INLINE const Work& wait(u32 round) {
    ring.wait(round);
    return (*this)[round];
  }
  JF_INLINE Barrier& done(u32 round) { return ring.empty[ring.stage(round)]; }

  // For a reader that is one thread, or else a whole warp.
  template <bool kIsWarp = false, class Body>
  JF_INLINE void for_each(Body body) {
    for (u32 round = 0; !wait(round).is_end; ++round) {
      body((*this)[round]);
      kIsWarp ? done(round).arrive() : done(round).arrive_for_warp();
    }
  }
};

// Lets warpgroups go through a part of their step in turn, from group 0 on, so that one's softmax
// runs under another's products. Left alone, they would do the same thing at the same time.
template <int kGroups>
struct Turns {
  int group;

  JF_INLINE void start() const {
    if (group == kGroups - 1) pass();
  }
  JF_INLINE void wait() const {
    if (kGroups > 1) meet<2 * kGroupThreads>(1 + group);
  }
  JF_INLINE void pass() const {
    if (kGroups > 1) arrive<2 * kGroupThreads>(group == kGroups - 1 ? 1 : 2 + group);
  }
};

}  // namespace jaxflash
