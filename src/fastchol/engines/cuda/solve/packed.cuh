// The workspace of tiles.cu: operands in the order in which a block copies them. `tiles.py` has the same sizes.
#pragma once
#include "solve/sweep.cuh"

// A fragment as its warp holds it.
struct StoredFragment {
  Quad rows[2][32];

  DEVICE void store(const Entries& fragment) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows[half][lane_index()] = {fragment.at(half, 0), fragment.at(half, 1), fragment.at(half, 2), fragment.at(half, 3)};
  }

  DEVICE Entries load() const {
    const Quad both[2] = {rows[0][lane_index()], rows[1][lane_index()]};
    Entries fragment;
#pragma unroll
    for (int i = 0; i < 8; ++i) fragment.at(i / 4, i % 4) = both[i / 4].v[i % 4];
    return fragment;
  }
};

struct Packed {
  RightOperand* triangles;  // -T: for each row of tiles, each step's column of blocks
  Pivots* diagonals;        // for each step
  StoredFragment* bundles;  // the unknowns, or a product's factors: for each bundle of 128 lines, each step's fragments
  u64 tiles;                // along a side of T
  u64 kept;                 // the columns of tiles that `bundles` has room for

  DEVICE RightOperand* blocks(u64 matrix, u64 row, int step) const {
    return triangles + ((matrix * tiles * (tiles + 1) + row * (row + 1)) / 2 * TILE_STEPS + step) * TILE_STEPS;
  }
  DEVICE Pivots* pivots(u64 matrix, int step) const { return diagonals + matrix * tiles * TILE_STEPS + step; }
  DEVICE StoredFragment* fragments(u64 bundle, int step) const {
    return bundles + (bundle * kept * TILE_STEPS + step) * TILE_STEPS;
  }
};
