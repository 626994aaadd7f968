// n <= 16 * STEPS <= 128, many lines, one sweep. A block owns 16 * STEPS lines of one matrix. Each warp prepares 16 rows
// of T in shared memory, and then takes its own strip through all steps without waiting for another.
//
// Compile-time parameters: STEPS, RESIDENT (blocks to fit on a multiprocessor), DOUBLE.
#include "solve/sweep.cuh"

// The blocks of T lie column after column, each column from its diagonal down.
DEVICE constexpr int column_start(int p) { return p * STEPS - p * (p - 1) / 2; }

struct Shared {
  RightOperand blocks[column_start(STEPS)];

  // A solve keeps these in the place of the block on the diagonal.
  DEVICE Pivots& pivots(int p) { return reinterpret_cast<Pivots&>(blocks[column_start(p)]); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Pivots) <= sizeof(RightOperand));
static_assert(STEPS % 2 == 0);

struct Arguments {
  View triangle;
  Sweep sweep;
  u64 unit;
  u64 parts;  // blocks for each matrix
};

extern "C" __global__ void __launch_bounds__(32 * STEPS, RESIDENT) solve_strips(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const Sweep& sweep = args.sweep;
  const int warp = warp_index(), steps = (u32(sweep.n) + 15) / 16;
  const i64 matrix = blockIdx.x / u32(args.parts), top = 16 * (i64(blockIdx.x % u32(args.parts)) * STEPS + warp);

  read_rows<STEPS>(
      args.triangle, matrix, 16 * warp, 0, sweep.n,
      [&](int p, const Entries& block) { shared.blocks[column_start(p) + warp - p].store(block); },
      [&](int p, const Entries& block) {
        if (sweep.multiply) shared.blocks[column_start(p)].store(block * Real(-1));
        else shared.pivots(p).store(block, args.unit);
      });
  const int first = sweep.extent == FROM_DIAGONAL ? warp : 0, end = sweep.extent == TO_DIAGONAL ? warp + 1 : steps;
  Entries strip[STEPS], given[1];
  sweep.start(strip, matrix, top, 16 * first);
  if (sweep.multiply) sweep.window(sweep.sides, matrix, top, 0).load(given);
  __syncthreads();
  if (top >= sweep.lines) return;

  const Results results(sweep, matrix, top, 0);
#pragma unroll 1
  for (int p = first; p < end; ++p) {
    const Entries x = sweep.multiply ? given[0] : shared.pivots(p).solve(strip[0]);
    if (sweep.multiply) sweep.window(sweep.sides, matrix, top, 16 * (p + 1)).load(given);
    results.store(p, finish_step(strip, x, shared.blocks + column_start(p), end - 1 - p, sweep.multiply));
  }
#pragma unroll 1
  for (int p = 0; p < first && sweep.zeros; ++p) results.straight.store(p, Entries{});
}
