// How the blocks of a launch share their work: tickets, and counters of finished steps, all in control words.
//
// Tickets name tasks in dependency order, so the oldest unfinished task can always run, however few blocks are
// resident. A writer raises a counter with `raise_release`. The words are zero between calls: the last block to leave
// clears them.
#pragma once
#include "debug.cuh"
#include "ptx/copies.cuh"
#include "ptx/memory.cuh"
#include "warps.cuh"

// A whole warp draws one ticket.
template <class Word>
DEVICE u32 draw_ticket(Word* drawn, Word addend = 1) {
  u32 ticket = 0;
  if (lane_index() == 0) ticket = atomicAdd(drawn, addend);
  return __shfl_sync(ALL_LANES, ticket, 0);
}

// A warp's view of the counters that its task reads behind.
struct Watch {
  const u32* counter;
  u32 seen, own_seen;  // the least of all lanes' counters, and this lane's
  u32 patience = POLL_LIMIT;

  // Each lane may name its own. What the warp has `known` of them can save a poll.
  DEVICE void follow(const u32* own, u32 known = 0) { counter = own, seen = own_seen = known; }
  DEVICE u32 seen_by(int lane) const { return __shfl_sync(ALL_LANES, own_seen, lane); }

  // For what an earlier launch has written.
  DEVICE void follow_nothing() { seen = ~0u; }

  // Whether all counters reached `steps`; bulk copies may then read what they count. After one wait has run out, the
  // block never waits again.
  DEVICE bool await(u32 steps) {
    dawdle();
    if (__builtin_expect(seen >= steps, 1)) return true;
    u32 polls = 0;
#pragma unroll 1
    do seen = __reduce_min_sync(ALL_LANES, own_seen = load_acquire(counter));
    while (seen < steps && ++polls < patience);
    if (seen < steps) patience = 0;
    __syncwarp();
    fence_async_global();
    return seen >= steps;
  }
};

// One warp of each block calls this once the block has stopped using tickets and counters.
DEVICE bool is_last_to_leave(u32* departed) {
  __threadfence();
  if (draw_ticket(departed) + 1 < gridDim.x) return false;
  __threadfence();
  return true;
}
