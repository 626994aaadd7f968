// Prepares the workspace of tiles.cu: a block turns one tile of T into operands, a warp 16 rows of it. Before a product
// it also packs that tile of the other factor. All blocks together clear the counters.
//
// Compile-time parameter: DOUBLE.
#include "solve/packed.cuh"

struct Arguments {
  View triangle;
  Sweep sweep;  // the first that follows
  Packed packed;
  u32* counters;
  u64 words;  // of counters
  u64 unit;
};

extern "C" __global__ void __launch_bounds__(32 * TILE_STEPS, DOUBLE ? 1 : 2) pack_triangle(const Arguments args) {
  const Packed& packed = args.packed;
  for (u64 i = blockIdx.x * 256ull + threadIdx.x; i < args.words; i += gridDim.x * 256ull) args.counters[i] = 0;
  const u32 tiles = packed.tiles, matrix = blockIdx.x / (tiles * tiles);
  const int row = blockIdx.x / tiles % tiles, column = blockIdx.x % tiles, warp = warp_index();
  if (column > row) return;
  const int top = TILE * row + 16 * warp, left = TILE * column, step = TILE_STEPS * column;

  RightOperand* blocks = packed.blocks(matrix, row, step) + warp;
  read_rows<TILE_STEPS>(
      args.triangle, matrix, top, left, args.sweep.n,
      [&](int p, const Entries& block) { blocks[p * TILE_STEPS].store(block); },
      [&](int p, const Entries& block) {
        blocks[p * TILE_STEPS].store(block * Real(-1));
        packed.pivots(matrix, step + p)->store(block, args.unit);
      });
  if (!args.sweep.multiply) return;
  Entries given[TILE_STEPS];
  args.sweep.window(args.sweep.sides, matrix, top, left).load(given);
#pragma unroll
  for (int p = 0; p < TILE_STEPS; ++p) packed.fragments(matrix * tiles + row, step + p)[warp].store(given[p]);
}
