// A persistent block has twelve warps: eight workers, which hold a strip of a tile each, and four helpers.
#pragma once
#include "debug.cuh"
#include "ptx/barriers.cuh"
#include "warps.cuh"

constexpr int WORKERS = 8, HELPERS = 4;
constexpr int BLOCK_THREADS = 32 * (WORKERS + HELPERS);

// Runs `worker(its number)` or `helper(its number)`. Every thread starts with 168 registers, and the helpers give GIFT
// of them to each worker's thread.
template <int GIFT, class Worker, class Helper>
DEVICE void take_role(int warp, Worker worker, Helper helper) {
  if (warp < WORKERS) {
    set_registers<168 + GIFT, true>();
    worker(warp);
  } else {
    set_registers<168 - GIFT * WORKERS / HELPERS, false>();
    helper(warp - WORKERS);
  }
}

// One arrival for all that the warp has done so far.
DEVICE void warp_arrive(PhaseBarrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
  dawdle();
}
