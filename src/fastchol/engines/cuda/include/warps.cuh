// Lanes, warps, and the barriers by which the warps of a block meet.
#pragma once
#include "ptx/base.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

// Every named barrier of the library, so that no two uses share a number.
enum NamedBarrier { WHOLE_BLOCK, TASK_STARTED, PIVOTS_READY, PANEL_READY, EXPRESS_READY, SUMS_TRADED };

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is uniform, so branches on it need no reconvergence.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

// An unrolled loop from 0 to COUNT - 1.
template <int COUNT, class Visit>
DEVICE void each(Visit visit) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) visit(i);
}

template <bool FIRST, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

// std::conditional_t, which NVRTC lacks.
template <bool FIRST, class First, class Second>
using Either = typename Choice<FIRST, First, Second>::Type;
