// The estimate's two tests on the solutions x. One block owns a matrix, and a warp takes 16 rows at a time.
//
// An eigenvector within a few rows makes those rows large. One that spreads over all rows hides in each of them, but
// makes the probes' solutions lean the same way: the mean square of their inner products is the sum of e^-4 over the
// eigenvalues e, which the smallest dominate.
#include "estimate/arguments.cuh"
#include "ptx/bfloat16.cuh"

constexpr int THREADS = 1024;

struct Shared {
  float2 products[THREADS];
};

DEVICE float warp_sum(float value) {
  each<5>([&](int i) { value += __shfl_sync(ALL_LANES, value, lane_index() ^ 1 << i); });
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) judge_solutions(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int matrix = blockIdx.x, lane = lane_index(), count = args.tiles() * 32 * WARPS;
  const uint2* solutions = reinterpret_cast<const uint2*>(args.published(SOLUTIONS, matrix, 0));
  const bool own_square[2] = {lane / 4 == lane % 4 * 2, lane / 4 == lane % 4 * 2 + 1};

  // The lanes hold the 8x8 inner products of the probes' solutions, two each. Any NaN fails a comparison.
  float2 products{};
  bool passed = true;
  for (int first = threadIdx.x; first < count; first += 8 * THREADS) {
    uint2 x[8];
    each<8>([&](int i) { x[i] = first + i * THREADS < count ? solutions[first + i * THREADS] : uint2{}; });
    each<8>([&](int i) {
      float sums[4] = {};
      mma_bfloat16(sums, make_uint4(x[i].x, 0, x[i].y, 0), x[i].x, x[i].y);
      products.x += sums[0], products.y += sums[1];
      const float squares = warp_sum(own_square[0] ? sums[0] : own_square[1] ? sums[1] : 0);
      passed &= squares <= float(args.row_limit * args.row_limit) * (16 * PROBES);
    });
  }
  shared.products[threadIdx.x] = products;
  __syncthreads();
  if (threadIdx.x < 32) {
    for (int i = 32 + lane; i < THREADS; i += 32)
      products.x += shared.products[i].x, products.y += shared.products[i].y;
    const float squares = warp_sum(!own_square[0] * products.x * products.x + !own_square[1] * products.y * products.y);
    const float limit = args.spectrum_limit * args.spectrum_limit;
    passed &= squares <= limit * limit * args.n * (PROBES * (PROBES - 1));
  }
  if (!passed && lane == 0) request_redo(args.control, args.redo_list, matrix);
}
