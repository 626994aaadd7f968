// Prepares the estimate's sweeps: a block inverts one diagonal tile of a factor, and blanks what the sweeps will poll.
//
// A thread owns a column of the inverse, and finds it by substitution, 16 rows at a time.
#include "estimate/arguments.cuh"

struct Shared {
  // Above the diagonal, the factor's tile transposed. On and below it, the inverse as far as it is known.
  alignas(16) float entries[TILE][TILE + 4];
  float reciprocals[TILE];  // of the factor's diagonal
};

extern "C" __global__ void __launch_bounds__(TILE) invert_tiles(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int matrix = blockIdx.x / args.tiles(), tile = blockIdx.x % args.tiles(), column = threadIdx.x;
  each<2>([&](int sweep) {
    each<2 * 32 * WARPS / TILE>([&](int i) { args.published(sweep, matrix, tile)[TILE * i + column] = UNWRITTEN; });
    if (blockIdx.x == 0 && column == 0) args.tickets[sweep] = 0;
  });

  const float* corner = args.factors + args.offset(matrix, TILE * tile, TILE * tile);
  const int rows = int(args.n) - TILE * tile;
  shared.reciprocals[column] = column < rows ? 1 / corner[column * (args.n + 1)] : 0;
#pragma unroll 1
  for (int top = 0; top < TILE; top += 64) {
    float loaded[64];
    each<64>([&](int i) { loaded[i] = top + i > column && top + i < rows ? corner[(top + i) * args.n + column] : 0; });
    each<64>([&](int i) { shared.entries[column][top + i] = loaded[i]; });
  }
  __syncthreads();

#pragma unroll 1
  for (int top = 0; top < TILE; top += 16) {
    float x[16];
    each<16>([&](int i) { x[i] = top + i == column; });
#pragma unroll 4
    for (int k = 0; k < top; ++k) {
      const float known = column <= k ? shared.entries[k][column] : 0;
      each<16>([&](int i) { x[i] -= shared.entries[k][top + i] * known; });
    }
    each<16>([&](int k) {
      x[k] *= shared.reciprocals[top + k];
      each<16>([&](int i) {
        if (i > k) x[i] -= shared.entries[top + k][top + i] * x[k];
      });
    });
    each<16>([&](int i) {
      if (column <= top + i) shared.entries[top + i][column] = x[i];
      args.inverse(matrix, tile)[TILE * (top + i) + column] = x[i];
    });
  }
}
