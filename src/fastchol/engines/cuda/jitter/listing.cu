// Any n: writes `info` after an attempt, and lists each failed matrix, with its next jitter, for the dataflow kernel's
// redo launch. One warp owns a matrix.
//
// Compile-time parameter: DOUBLE.
#include "cholesky/protocol.cuh"
#include "info/pivot.cuh"
#include "warps.cuh"

using Real = Either<DOUBLE, double, float>;

constexpr int WARPS = 4;

struct Arguments {
  const Real* input;
  const Real* factors;
  int* info;
  Real* jitter;
  Control* control;
  u32* redo_list;
  u64 batch, n;
  u64 retries;   // made so far
  double size;   // of the next retry's jitter, or 0 after the last
  u64 relative;  // multiply it by the mean of the diagonal
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) list_failures(const Arguments args) {
  const u64 matrix = u64(blockIdx.x) * WARPS + warp_index(), start = matrix * args.n * args.n;
  if (matrix >= args.batch || (args.retries > 0 && args.info[matrix] == 0)) return;
  const int n = args.n, first = first_unsound(args.factors + start, args.n + 1, n);
  const bool retried = first < n && args.size > 0;
  double trace = 0;
  if (retried && args.relative) {
    for (int i = lane_index(); i < n; i += 32) trace += args.input[start + i * (args.n + 1)];
    each<5>([&](int i) { trace += __shfl_sync(ALL_LANES, trace, lane_index() ^ 1 << i); });
  }
  if (lane_index() > 0) return;
  args.info[matrix] = first < n ? first + 1 : 0;
  if (retried) {
    args.jitter[matrix] = args.relative ? args.size * (trace / n) : args.size;
    request_redo(args.control, args.redo_list, matrix);
  } else if (args.retries == 0) {
    args.jitter[matrix] = 0;
  }
}
