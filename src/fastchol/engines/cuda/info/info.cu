// LAPACK's `info`, read off finished factors: the place, from 1, of the first diagonal entry that is not finite and
// positive, or 0. One warp owns a matrix; warps never wait for each other.
//
// Compile-time parameters: DOUBLE (precision), PARTS (2 if complex), AMEND (`info` holds a library's verdict, which
// stands unless an earlier entry failed), WARPS (per block), BURST (loads in flight in each lane).
#if DOUBLE
using Real = double;
#else
using Real = float;
#endif
using u64 = unsigned long long;

struct Arguments {
  const Real* factors;
  int* info;
  u64 batch, n;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) first_failed_pivot(const Arguments args) {
  const u64 matrix = u64(blockIdx.x) * WARPS + threadIdx.x / 32;
  if (matrix >= args.batch) return;
  const int n = args.n, lane = threadIdx.x % 32;
  const Real* factor = args.factors + matrix * n * n * PARTS;

  int first = n;
  for (int start = lane; start < n; start += 32 * BURST) {
    Real entries[BURST];
#pragma unroll
    for (int k = 0; k < BURST; ++k)
      entries[k] = start + 32 * k < n ? factor[u64(start + 32 * k) * (n + 1) * PARTS] : Real(1);
#pragma unroll
    for (int k = 0; k < BURST; ++k) {
      const bool sound = entries[k] > 0 && entries[k] * 0 == 0;  // infinity times zero is NaN
      if (!sound && first == n) first = start + 32 * k;
    }
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    const int other = __shfl_xor_sync(0xffffffffu, first, distance);
    first = other < first ? other : first;
  }
  if (lane != 0) return;
  const int known = AMEND ? args.info[matrix] : 0;
  if (known == 0 || first < known) args.info[matrix] = first < n ? first + 1 : 0;
}
