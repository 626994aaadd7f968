// Transposes one triangle of each matrix, for a caller whose layout is not the factorization's.
//
// With FACTOR the input is a finished lower factor: the output's other triangle gets zeros, and the first warps each
// read one matrix's `info`. Without it the input's upper triangle is wanted, and the rest of the output is left as it
// is. Every other warp owns 32x32 entries of the output, or, with GATHER, 1024 entries in a row, which suits tiny
// matrices. Warps never wait for each other.
//
// Compile-time parameters: DOUBLE (precision), FACTOR, GATHER, WARPS (per block).
#include "info/pivot.cuh"

#if DOUBLE
using Real = double;
#else
using Real = float;
#endif

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  u64 batch, n;
};

struct Staging {
  Real square[WARPS][32][33];  // the odd pitch spreads a column over all banks
};

// Whether this entry of the output is in the triangle.
DEVICE bool is_wanted(int row, int column) { return FACTOR ? column >= row : column <= row; }

DEVICE void transpose_square(const Arguments& args, u64 index) {
  const int n = args.n, lane = threadIdx.x % 32, across = (n + 31) / 32;
  const u64 matrix = index / (across * across);
  if (matrix >= args.batch) return;
  const int place = index - matrix * (across * across), top = place / across * 32, left = place % across * 32;
  const Real* source = args.input + (matrix * n + left) * n + top + lane;
  Real* target = args.output + (matrix * n + top) * n + left + lane;
  auto& square = shared_memory<Staging>().square[threadIdx.x / 32];
  if (is_wanted(top, left)) {
    Real entries[32];
#pragma unroll
    for (int k = 0; k < 32; ++k) entries[k] = left + k < n && top + lane < n ? source[u64(k) * n] : Real(0);
#pragma unroll
    for (int k = 0; k < 32; ++k) square[k][lane] = entries[k];
    __syncwarp();
  } else if (!FACTOR) {
    return;
  }
#pragma unroll
  for (int k = 0; k < 32; ++k)
    if (top + k < n && left + lane < n)
      target[u64(k) * n] = is_wanted(top + k, left + lane) ? square[lane][k] : Real(0);
}

DEVICE void gather_entries(const Arguments& args, u64 index) {
  const u32 n = args.n, size = n * n;
  const u64 start = 1024 * index / size * size, total = args.batch * size;  // the start of a matrix
  const u32 first = 1024 * index - start + threadIdx.x % 32;
  Real entries[32];
#pragma unroll
  for (int k = 0; k < 32; ++k) {
    const u32 at = first + 32 * k, within = at % size, row = within / n, column = within % n;
    const bool wanted = start + at < total && is_wanted(row, column);
    entries[k] = wanted ? args.input[start + (at - within + column * n + row)] : Real(0);
  }
#pragma unroll
  for (int k = 0; k < 32; ++k)
    if (start + first + 32 * k < total) args.output[start + first + 32 * k] = entries[k];
}

// One warp for each matrix, or with GATHER one lane.
DEVICE void read_info(const Arguments& args, u64 index) {
  constexpr int LANES = GATHER ? 1 : 32;
  const u64 n = args.n, matrix = (32 * index + threadIdx.x % 32) / LANES;
  if (matrix >= args.batch) return;
  const int first = first_unsound<LANES, 8>(args.input + matrix * n * n, n + 1, n);
  if (threadIdx.x % LANES == 0) args.info[matrix] = first < n ? first + 1 : 0;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) transpose_triangle(const Arguments args) {
  const u64 warp = u64(blockIdx.x) * WARPS + threadIdx.x / 32;
  const u64 readers = !FACTOR ? 0 : GATHER ? (args.batch + 31) / 32 : args.batch;
  if (warp < readers)
    read_info(args, warp);
  else if (GATHER)
    gather_entries(args, warp - readers);
  else
    transpose_square(args, warp - readers);
}
