// LAPACK's `info`, read off a finished factor.
#pragma once
#include "ptx/base.cuh"

template <class Real>
DEVICE bool is_sound(Real pivot) {
  return pivot > 0 && pivot * 0 == 0;  // infinity times zero is NaN
}

// The place, from 0, of the first of `n` entries that is not finite and positive, or n. They lie `stride` apart.
// A whole warp calls it.
template <class Real>
DEVICE int first_unsound(const Real* diagonal, u64 stride, int n) {
  constexpr int BURST = 32;  // loads in flight in each lane
  int first = n;
  for (int start = threadIdx.x % 32; start < n; start += 32 * BURST) {
    Real entries[BURST];
#pragma unroll
    for (int k = 0; k < BURST; ++k) entries[k] = start + 32 * k < n ? diagonal[(start + 32 * k) * stride] : Real(1);
#pragma unroll
    for (int k = 0; k < BURST; ++k)
      if (!is_sound(entries[k]) && first == n) first = start + 32 * k;
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    const int other = __shfl_sync(0xffffffffu, first, threadIdx.x % 32 ^ distance);
    first = other < first ? other : first;
  }
  return first;
}
