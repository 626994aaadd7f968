// n <= 16 * STEPS <= 128, many lines, all sweeps of an operation. A block owns 16 * STEPS lines of one matrix. Each
// warp prepares 16 rows of T in shared memory, and then takes its own strip through all steps without waiting for
// another. One sweep hands over to the next in the result's memory.
//
// Compile-time parameters: STEPS (even), RESIDENT (blocks to fit on a multiprocessor), SHARED_BYTES, DOUBLE.
#include "solve/sweep.cuh"

using Shared = Triangle<STEPS>;
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Pass {
  View triangle;
  Sweep sweep;
  u64 prepare;  // its triangle is not that of the pass before
};

struct Arguments {
  Pass passes[3];  // only the first may multiply
  u64 count, unit;
  u64 parts;  // blocks for each matrix
};

DEVICE void prepare(Shared& shared, const Pass& pass, bool unit, i64 matrix, int warp) {
  Entries fragments[STEPS];
  load_rows(fragments, pass.triangle, matrix, 16 * warp, 0, pass.sweep.n);
  shared.pivots[warp].store(pick(fragments, warp), unit);
  each<STEPS>([&](int p) {
    if (p < warp + int(pass.sweep.multiply)) shared.column(p)[warp - p].store(fragments[p] * Real(-1));
  });
}

// The other factor is read a step ahead.
DEVICE void multiply_strip(Shared& shared, const Sweep& sweep, i64 matrix, int warp) {
  Entries strip[STEPS] = {}, given[1];
  sweep.window(sweep.sides, matrix, 16 * warp, 0).load(given);
  __syncthreads();
#pragma unroll 1
  for (int p = 0; p <= warp; ++p) {
    const Entries x = given[0];
    sweep.window(sweep.sides, matrix, 16 * warp, 16 * (p + 1)).load(given);
    const Entries result = finish_step(strip, x, shared.column(p), warp - p, true) * Real(-0.5);
    Results(sweep, matrix, 16 * warp, 0).store(p, result);
  }
}

DEVICE void solve_strip(Shared& shared, const Sweep& sweep, i64 matrix, i64 top, int warp) {
  const int first = sweep.extent == FROM_DIAGONAL ? warp : 0;
  const int end = sweep.extent == TO_DIAGONAL ? warp + 1 : (u32(sweep.n) + 15) / 16;
  Entries strip[STEPS];
  sweep.start(strip, matrix, top, 16 * first);
  __syncthreads();
  if (top >= sweep.lines) return;
  const Results results(sweep, matrix, top, 0);
#pragma unroll 1
  for (int p = first; p < end; ++p) {
    const Entries x = shared.pivots[p].solve(strip[0]);
    results.store(p, x);
    if (p + 1 < end) finish_step(strip, x, shared.column(p), end - 1 - p, false);
  }
#pragma unroll 1
  for (int p = 0; p < first && sweep.zeros; ++p) results.straight.store(p, Entries{});
}

extern "C" __global__ void __launch_bounds__(32 * STEPS, RESIDENT) solve_strips(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  const u32 matrix = blockIdx.x / u32(args.parts), strip = blockIdx.x % u32(args.parts) * STEPS + warp;
#pragma unroll 1
  for (int index = 0; index < int(args.count); ++index) {
    const Pass& pass = args.passes[index];
    if (index > 0) __syncthreads();
    if (pass.prepare) prepare(shared, pass, args.unit, matrix, warp);
    if (pass.sweep.multiply)
      multiply_strip(shared, pass.sweep, matrix, warp);
    else
      solve_strip(shared, pass.sweep, matrix, 16ll * strip, warp);
  }
}
