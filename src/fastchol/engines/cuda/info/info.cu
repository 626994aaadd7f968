// LAPACK's `info`, read off finished factors: the place, from 1, of the first diagonal entry that is not finite and
// positive, or 0. LANES lanes own a matrix; warps never wait for each other.
//
// Compile-time parameters: DOUBLE (precision), PARTS (2 if complex), AMEND (`info` holds a library's verdict, which
// stands unless an earlier entry failed), WARPS (per block), LANES (1 or 32), BURST (loads in flight in each lane).
#include "info/pivot.cuh"

#if DOUBLE
using Real = double;
#else
using Real = float;
#endif

struct Arguments {
  const Real* factors;
  int* info;
  u64 batch, n;
};

// The bound of one block frees the registers for a whole burst.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) first_failed_pivot(const Arguments args) {
  const u64 matrix = (u64(blockIdx.x) * 32 * WARPS + threadIdx.x) / LANES;
  if (matrix >= args.batch) return;
  const int n = args.n;
  const int first = first_unsound<LANES, BURST>(args.factors + matrix * n * n * PARTS, u64(n + 1) * PARTS, n);
  if (threadIdx.x % LANES != 0) return;
  const int known = AMEND ? args.info[matrix] : 0;
  if (known == 0 || first < known) args.info[matrix] = first < n ? first + 1 : 0;
}
