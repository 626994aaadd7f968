// n <= 16 * STRIPS <= 128. One block factors one matrix as a single diagonal tile.
//
// Compile-time parameters: STRIPS, RESIDENT (blocks to fit on a multiprocessor), ALIGNED (rows start on 16 bytes).
#include "diagonal.cuh"

struct Shared {
  DiagonalScratch<STRIPS> scratch;
  float column_scales[16 * STRIPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  u64 n;
};

extern "C" __global__ void __launch_bounds__(32 * STRIPS, RESIDENT) cholesky_block(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  const u64 offset = blockIdx.x * args.n * args.n;
  Block blocks[STRIPS];
  Strip strip;
  shared.scratch.pivots[warp].prepare();
  strip.load(blocks, args.input + offset, args.output + offset, args.n, 0, 0, warp, shared.column_scales);
  factor_tile<true>(blocks, strip, shared.scratch, warp, STRIPS, [](int, const Split&) {}, [](const Block&) {});
}
