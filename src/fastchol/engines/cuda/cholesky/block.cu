// n <= 16 * STRIPS <= 128. One block factors one matrix as a single diagonal tile.
//
// Compile-time parameters: STRIPS, RESIDENT (blocks to fit on a multiprocessor), FOUR_PRODUCTS (fragment.cuh),
// GATHER (see below), ALIGNED (rows start on 16 bytes).
#include "diagonal.cuh"

struct Shared {
  DiagonalScratch<STRIPS> scratch;
  Transposer transposers[STRIPS];
  alignas(16) float scales[16 * STRIPS];
#if GATHER
  // Ragged stores cost a read of each sector that they cut, so a strip gathers here and leaves as one run.
  alignas(16) float gathered[STRIPS][16 * 16 * STRIPS + 4];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  u64 n;
};

// Copies floats between two addresses that lie alike against 16 bytes.
DEVICE void copy_run(float* to, float* from, int count) {
  const int lane = lane_index(), head = min(count, int(-reinterpret_cast<u64>(to) / 4 % 4)), tail = (count - head) % 4;
  if (lane < head) to[lane] = from[lane];
  for (int at = head + 4 * lane; at < count - tail; at += 128) store_once_if(true, to + at, four_at(from + at));
  if (lane < tail) to[count - 1 - lane] = from[count - 1 - lane];
}

extern "C" __global__ void __launch_bounds__(32 * STRIPS, RESIDENT) cholesky_block(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index(), n = args.n, top = 16 * warp, row = top + lane_index() % 16;
  const float* input = args.input + blockIdx.x * args.n * args.n;
  float* output = args.output + blockIdx.x * args.n * args.n + top * n;
#if GATHER
  float* target = shared.gathered[warp] + reinterpret_cast<u64>(output) / 4 % 4;
#else
  float* target = output;
#endif
  const float diagonal = row < n ? __ldg(input + row * (n + 1)) : 1.0f;
  Block blocks[STRIPS];
  Strip strip(target, n, top, 0, shared.transposers);
  strip.load(blocks, input + top * n);
  strip.store_zeros(warp + 1, STRIPS);
  shared.scratch.pivots[warp].prepare();
  if (lane_index() < 16) shared.scales[row] = scale_for(diagonal);
  __syncthreads();
  strip.scale(blocks, shared.scales + top, shared.scales);
  factor_tile<true>(
      blocks, shared.scratch, warp, STRIPS, [](int, const Split&) {}, [] {},
      [&](int p, const Block& block) { strip.store(p, block); });
  if constexpr (GATHER) {
    __syncwarp();
    copy_run(output, target, min(16, n - top) * n);
  }
}
