// LAPACK's `info`, read off a finished factor's diagonal.
#pragma once
#include "tile/sound.cuh"

// The place, from 0, of the first of `n` entries that is not finite and positive, or n. They lie `stride` apart.
// TEAM neighbouring lanes share the work, and each keeps LOADS loads in flight.
template <int TEAM = 32, int LOADS = 8, class Real>
DEVICE int first_unsound(const Real* diagonal, u64 stride, int n) {
  static_assert(TEAM == 1 || TEAM == 32);
  int first = n;
  for (int base = 0; base < n; base += TEAM * LOADS) {
    const int start = base + threadIdx.x % TEAM;
    Real entries[LOADS];  // loaded without a condition, or the compiler waits for each in turn
#pragma unroll
    for (int k = 0; k < LOADS; ++k) entries[k] = diagonal[min(start + TEAM * k, n - 1) * stride];
#pragma unroll
    for (int k = 0; k < LOADS; ++k) first = min(first, is_sound(entries[k]) ? n : min(start + TEAM * k, n - 1));
  }
#pragma unroll
  for (int distance = TEAM / 2; distance > 0; distance /= 2) {
    const int other = __shfl_sync(0xffffffffu, first, threadIdx.x % 32 ^ distance);
    first = other < first ? other : first;
  }
  return first;
}
