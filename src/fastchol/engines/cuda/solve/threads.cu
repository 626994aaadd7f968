// n <= 16, every operation in one launch. A thread owns a line and holds it in registers; a block owns whole matrices,
// or a part of one matrix's lines.
//
// The triangles wait in shared memory as lower ones, L. A line is solved with L, with its transpose, or with both.
//
// Compile-time parameters: N, THREADS, FACTOR (L is first made from the matrix), DOUBLE.
#include "ptx/copy_groups.cuh"
#include "solve/view.cuh"

// Odd pitches keep neighbouring threads in different banks.
constexpr int TRIANGLE_PITCH = N * (N + 1) / 2 | 1, LINE_PITCH = N | 1;

struct Arguments {
  const Real* triangles;
  View sides, result;
  int* info;  // FACTOR only
  u64 batch, lines;
  u64 matrices, parts;  // in a block; of a matrix. One of the two is 1
  u64 upper, unit;
  u64 forward, backward;  // solve with L; then with its transpose
  u64 identity;           // the right-hand sides are those of an inverse
  u64 gradient;           // they are a gradient for L, to be turned into one for L L'
  u64 symmetric;          // half of the result is mirrored
};

DEVICE constexpr int place(int row, int column) { return row * (row + 1) / 2 + column; }

// A thread keeps to one entry of the matrices, so it works out the place only once.
DEVICE void fetch_triangles(const Arguments& args, Real* to, const Real* from, int count) {
  constexpr int TOGETHER = N * N < THREADS ? THREADS / (N * N) : 1;
  for (int entry = threadIdx.x; entry < TOGETHER * N * N; entry += THREADS) {
    const int first = entry / (N * N), down = entry / N % N, across = entry % N;
    const int row = args.upper ? across : down, column = args.upper ? down : across;
    if (column > row) continue;
    Real* target = to + first * TRIANGLE_PITCH + place(row, column);
    const Real* source = from + entry;
#pragma unroll 4
    for (int matrix = first; matrix < count; matrix += TOGETHER) {
      copy_async_if<sizeof(Real)>(true, target, source);
      target += TOGETHER * TRIANGLE_PITCH, source += TOGETHER * N * N;
    }
  }
  commit_copies();
}

// Replaces a matrix by its factor, row by row. Returns LAPACK's `info`.
DEVICE int factor_in_place(Real* lower) {
  Real reciprocals[N];
  int info = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Real row[N];
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      Real rest = lower[place(i, j)];
#pragma unroll
      for (int k = 0; k < j; ++k) rest -= row[k] * (j < i ? lower[place(j, k)] : row[k]);
      row[j] = j < i ? rest * reciprocals[j] : sqrt(rest);
      lower[place(i, j)] = row[j];
    }
    reciprocals[i] = 1 / row[i];
    if (info == 0 && !(row[i] > 0 && row[i] * 0 == 0)) info = i + 1;  // infinity times zero is NaN
  }
  return info;
}

struct Line {
  const Real* lower;
  Real x[N], reciprocals[N];

  DEVICE void solve_forward() {
#pragma unroll
    for (int j = 0; j < N; ++j) {
#pragma unroll
      for (int k = 0; k < j; ++k) x[j] -= lower[place(j, k)] * x[k];
      x[j] *= reciprocals[j];
    }
  }

  DEVICE void solve_backward() {
#pragma unroll
    for (int j = N - 1; j >= 0; --j) {
#pragma unroll
      for (int k = N - 1; k > j; --k) x[j] -= lower[place(k, j)] * x[k];
      x[j] *= reciprocals[j];
    }
  }

  // Half the product with the transpose of L. An entry depends only on those from its own on.
  DEVICE void multiply() {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      x[j] *= lower[place(j, j)];
#pragma unroll
      for (int k = j + 1; k < N; ++k) x[j] += lower[place(k, j)] * x[k];
      x[j] *= Real(0.5);
    }
  }

  DEVICE void share(Real* lines) const {
#pragma unroll
    for (int j = 0; j < N; ++j) lines[threadIdx.x * LINE_PITCH + j] = x[j];
    __syncthreads();
  }

  // The threads of a matrix transpose it. Line `own` keeps its entries from `kept` on.
  DEVICE void transpose(Real* lines, int own, int kept) {
    share(lines);
#pragma unroll
    for (int j = 0; j < N; ++j)
      if (j < kept) x[j] = lines[(threadIdx.x - own + j) * LINE_PITCH + own];
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) solve_threads(const Arguments args) {
  const u32 parts = args.parts, across = parts > 1 ? THREADS : u32(args.lines);
  const u64 first = blockIdx.x / parts * args.matrices, top = u64(blockIdx.x % parts) * THREADS;
  const int count = min(args.matrices, args.batch - first), busy = min(u64(count * across), count * args.lines - top);
  const bool active = threadIdx.x < busy;
  const int matrix = active ? threadIdx.x / across : 0, own = threadIdx.x % across;
  Real* lines = &shared_memory<Real>();
  Real* triangles = lines + THREADS * LINE_PITCH;

  fetch_triangles(args, triangles, args.triangles + first * N * N, count);
  Line line{triangles + matrix * TRIANGLE_PITCH};
  const Real* from = args.sides.at(first + matrix, top + own, 0);
#pragma unroll
  for (int j = 0; j < N; ++j) line.x[j] = active && !args.identity ? __ldg(from + j * args.sides.across) : j == own;
  wait_for_groups<0>();
  __syncthreads();
  if constexpr (FACTOR) {
    if (threadIdx.x < count) {
      const int info = factor_in_place(triangles + threadIdx.x * TRIANGLE_PITCH);
      if (top == 0) args.info[first + threadIdx.x] = info;
    }
    __syncthreads();
  }
#pragma unroll
  for (int j = 0; j < N; ++j) line.reciprocals[j] = args.unit ? 1 : 1 / line.lower[place(j, j)];

  if (args.gradient) {
    line.multiply();
    line.transpose(lines, own, active ? own : 0);
    line.solve_backward();
    line.transpose(lines, own, active ? N : 0);
  }
  if (args.forward) line.solve_forward();
  if (args.backward) line.solve_backward();
  if (args.symmetric) line.transpose(lines, own, active ? own : 0);

  if (args.result.across == 1 && args.result.down == N) {
    // The block's lines lie end to end, and leave as one run.
    line.share(lines);
    Real* to = args.result.at(first, top, 0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 entry = threadIdx.x + i * THREADS;
      if (entry < busy * N) to[entry] = lines[entry + entry / N * (LINE_PITCH - N)];
    }
  } else if (active) {
    Real* to = args.result.at(first + matrix, top + own, 0);
#pragma unroll
    for (int j = 0; j < N; ++j) to[j * args.result.across] = line.x[j];
  }
}
