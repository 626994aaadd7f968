// n <= 128: every retry of the matrices whose factors failed, in one launch that also writes `info` and `jitter`.
//
// A thread owns a row, and a block as many whole matrices as its threads hold. Usually nothing has failed, and a block
// leaves after reading the diagonals. Otherwise it factors the failed matrices in shared memory, a column at a time,
// in plain arithmetic.
//
// Compile-time parameter: DOUBLE.
#include "info/pivot.cuh"
#include "warps.cuh"

using Real = Either<DOUBLE, double, float>;

constexpr int THREADS = 128;

struct Arguments {
  const Real* input;
  Real* factors;
  int* info;
  Real* jitter;
  u64 batch, n, tries;
  double size;   // of the first retry's jitter
  u64 relative;  // multiply it by the mean of the diagonal
};

DEVICE constexpr int triangle(int side) { return side * (side + 1) / 2; }

struct Shared {
  Real entries[triangle(THREADS)];  // the matrices' lower triangles, row after row
  int failed[THREADS];              // for each row
};

// All of the block's threads call this. Only those of a `wanted` matrix do more than keep the others company.
DEVICE void factor(Real* lower, const Real* input, Real shift, int n, int row, bool wanted) {
  Real* own = lower + triangle(row);
  if (wanted)
    for (int i = row; i < n; ++i) lower[triangle(i) + row] = input[i * n + row];
  Real pivot = wanted ? own[row] + shift : 0;
  for (int column = 0; column < n; ++column) {
    if (wanted && row == column) own[row] = sqrt(pivot);
    __syncthreads();
    if (!wanted || row <= column) continue;
    const Real* other = lower + triangle(column);
    Real sum = 0;
#pragma unroll 8
    for (int k = 0; k < column; ++k) sum = fma(own[k], other[k], sum);
    const Real entry = own[column] = (own[column] - sum) / other[column];
    pivot = fma(-entry, entry, pivot);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) retry_in_block(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int n = args.n, members = THREADS / n, member = threadIdx.x / n, row = threadIdx.x % n;
  const u64 matrix = u64(blockIdx.x) * members + member;
  const bool present = member < members && matrix < args.batch;
  const Real* input = args.input + matrix * n * n;
  Real *output = args.factors + matrix * n * n, *lower = shared.entries + member * triangle(n);

  bool failed = present && !is_sound(output[row * (n + 1)]), retried = false;
  int info;
  Real shift = 0;
  double size = args.size;
  for (u32 retry = 0;; ++retry, size *= 10) {
    shared.failed[threadIdx.x] = failed;
    __syncthreads();
    bool any = false;
    each<THREADS / 32>([&](int i) { any |= shared.failed[32 * i + lane_index()]; });
    info = 0;
    if (!__any_sync(ALL_LANES, any)) break;
    for (int i = n - 1; present && i >= 0; --i) info = shared.failed[member * n + i] ? i + 1 : info;
    if (retry == args.tries) break;
    if (info) {
      double trace = 0;
      for (int i = 0; args.relative && i < n; ++i) trace += input[i * (n + 1)];
      shift = args.relative ? size * (trace / n) : size;
      retried = true;
    }
    factor(lower, input, shift, n, row, info);
    failed = info && !is_sound(lower[triangle(row) + row]);
  }
  if (retried)
    for (int i = 0; i < n; ++i) output[i * n + row] = i < row ? 0 : lower[triangle(i) + row];
  if (present && row == 0) args.info[matrix] = info, args.jitter[matrix] = shift;
}
