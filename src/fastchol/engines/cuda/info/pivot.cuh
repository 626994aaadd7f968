// LAPACK's `info`, read off a finished factor's diagonal.
#pragma once
#include "tile/sound.cuh"

// The place, from 0, of the first of `n` entries that is not finite and positive, or n. They lie `stride` apart.
// TEAM neighbouring lanes share the work, and each keeps LOADS loads in flight.
template <int TEAM = 32, int LOADS = 8, class Real>
DEVICE int first_unsound(const Real* diagonal, u64 stride, int n) {
  static_assert(TEAM == 1 || TEAM == 32);
  int first = n;
  for (int start = threadIdx.x % TEAM; start < n; start += TEAM * LOADS) {
    Real entries[LOADS];
#pragma unroll
    for (int k = 0; k < LOADS; ++k) entries[k] = start + TEAM * k < n ? diagonal[(start + TEAM * k) * stride] : Real(1);
#pragma unroll
    for (int k = 0; k < LOADS; ++k)
      if (!is_sound(entries[k]) && first == n) first = start + TEAM * k;
  }
#pragma unroll
  for (int distance = TEAM / 2; distance > 0; distance /= 2) {
    const int other = __shfl_sync(0xffffffffu, first, threadIdx.x % 32 ^ distance);
    first = other < first ? other : first;
  }
  return first;
}
