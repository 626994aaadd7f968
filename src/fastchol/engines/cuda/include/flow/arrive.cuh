// How a whole warp arrives at a phase barrier.
#pragma once
#include "debug.cuh"
#include "ptx/barriers.cuh"
#include "warps.cuh"

// One arrival for all that the warp has done so far.
DEVICE void warp_arrive(PhaseBarrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
  dawdle();
}
