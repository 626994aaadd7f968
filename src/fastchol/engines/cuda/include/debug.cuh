// Two switches that tests may set for any kernel: DELAYS and POLL_LIMIT. A third, MEETINGS, is in ptx/barriers.cuh.
#pragma once
#include "ptx/base.cuh"

#ifndef POLL_LIMIT
#define POLL_LIMIT (1 << 24)  // several seconds; an honest wait is under a millisecond
#endif

// Stands where warps hand something over. With DELAYS it holds them up now and then, so that races show.
DEVICE void dawdle() {
#ifdef DELAYS
  pause_at_random();
#endif
}
