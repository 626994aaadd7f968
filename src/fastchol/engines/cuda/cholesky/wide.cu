// 128 < n <= 256, in float32. One block factors one matrix, in two rounds of half the columns each.
//
// The first round has a warp for every strip. The UPPER ones factor their square, and the lower ones solve their strips
// against it and leave the results in shared memory. An upper warp that has had its turn on the chain then takes a
// strip of the remaining square, and subtracts those results as they come. In the second round they factor that square.
//
// Compile-time parameters: UPPER (half the strips, rounded up), RESIDENT (blocks to fit on a multiprocessor), ALIGNED
// (rows start on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "numerics/halves.cuh"
#include "tile/beneath.cuh"
#include "tile/strip.cuh"
#include "tile/trailing.cuh"

using Numerics = FullNumerics<true>;
using MatrixStrip = Strip<float, ALIGNED, READS_COLUMNS, WRITES_COLUMNS>;

struct Shared {
  DiagonalScratch<Numerics, UPPER> squares[2];
  MatrixStrip::Sorter sorters[2 * UPPER];
  alignas(16) float scales[32 * UPPER];
  SolvedStrips<Numerics, UPPER> beneath;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  int* info;
  u64 n;
};

extern "C" __global__ void __launch_bounds__(64 * UPPER, RESIDENT) cholesky_wide(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int strips = (int(args.n) + 15) / 16, lower = strips - UPPER;
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    const int warp = warp_index();
    if (round == 1 && warp >= lower) return;
    const int left = 16 * UPPER * round, top = left + 16 * warp;
    // The term is always zero. Without it, addresses would be made ahead of the loop, and spill.
    const int n = args.n + (warp >> 5);
    const float* input = args.input + u64(blockIdx.x) * (n * n);
    float* output = args.output + u64(blockIdx.x) * (n * n);
    const float diagonal = round == 0 && threadIdx.x < n ? __ldg(input + threadIdx.x * (n + 1)) : 1;
    auto& square = shared.squares[round];
    Floats fragments[UPPER];
    MatrixStrip strip(output + place_of<WRITES_COLUMNS>(top, left, n), n, top, left, shared.sorters);
    strip.load(fragments, input + place_of<READS_COLUMNS>(top, left, n));
    if (warp < UPPER) square.eliminations[warp].prepare();
    if (round == 0) {
      if (threadIdx.x < 32 * UPPER) shared.scales[threadIdx.x] = Numerics::scale_for(diagonal);
      shared.beneath.init(warp, lower);
      __syncthreads();
    }
    strip.scale(fragments, shared.scales + top, shared.scales + left);
    const auto keep = [&](int p, const Floats& fragment, bool left) { strip.store(p, fragment, left); };
    if (warp >= UPPER) {
      solve_beneath_tile(fragments, square, strips, [&](int p, const Split& x) {
        shared.beneath.share(p, warp - UPPER, x);
        keep(p, Numerics::value(x), true);
      });
      return;
    }
    if (round == 1) shared.beneath.subtract_from(fragments, warp);
    factor_tile(fragments, {}, square, warp, round ? lower : strips, Keeper(keep));
    strip.store_zeros(warp + 1, round ? lower : strips);
  }
  if (INFO && warp_index() == lower - 1) {  // it had the last strip
    int failure = shared.squares[0].first_failure(16 * UPPER);
    if (failure == 16 * UPPER) failure += shared.squares[1].first_failure(args.n - 16 * UPPER);
    if (lane_index() == 0) args.info[blockIdx.x] = failure < args.n ? failure + 1 : 0;
  }
}
