// Barriers inside a block.
#pragma once
#include "ptx/base.cuh"

// Racecheck notes a barrier only once a warp has left it, which for a slow warp can be after the others' next accesses.
// So its tests set this to 2: the same warps then meet again at once, under another name, which orders nothing more.
#ifndef MEETINGS
#define MEETINGS 1
#endif

// Warps may meet from different places in the code, which the shorter `bar` forms do not allow.
DEVICE void barrier_sync(int name, int threads) {
  for (int i = 0; i < MEETINGS; ++i) asm volatile("barrier.sync %0, %1;" ::"r"(name + 8 * i), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int name, int threads) {
  for (int i = 0; i < MEETINGS; ++i)
    asm volatile("barrier.arrive %0, %1;" ::"r"(name + 8 * i), "r"(threads) : "memory");
}

// Under a predicate that is the same in every lane.
DEVICE void barrier_arrive_if(bool wanted, int name, int threads) {
  for (int i = 0; i < MEETINGS; ++i)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p barrier.arrive %1, %2; }" ::"r"(u32(wanted)),
                 "r"(name + 8 * i), "r"(threads)
                 : "memory");
}

// An mbarrier. Some thread must see each phase end before anyone arrives for the next.
struct PhaseBarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // Frees its memory for another use.
  DEVICE void retire() { asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }

  DEVICE void arrive() {
    asm volatile("{ .reg .b64 s; mbarrier.arrive.shared.b64 s, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  // Counts for a whole warp.
  DEVICE void arrive_32_times_if(bool wanted) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared.b64 _, [%1], 32; }" ::"r"(u32(wanted)),
        "r"(shared_address(this))
        : "memory");
#else
    if (!wanted) return;
    // Here an arrival with a count may not be the one that ends the phase.
    asm volatile("{ .reg .b64 s; mbarrier.arrive.noComplete.shared.b64 s, [%0], 31; }" ::"r"(shared_address(this))
                 : "memory");
    arrive();
#endif
  }

  DEVICE bool passed(u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }

  DEVICE void wait(u32 parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
#else
    while (!passed(parity)) __nanosleep(20);
#endif
  }
};
