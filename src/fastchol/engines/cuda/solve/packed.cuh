// The workspace of tiles.cu: operands in the order in which a block copies them. `tiles.py` has the same sizes.
#pragma once
#include "solve/sweep.cuh"

// A fragment as its warp holds it.
struct StoredFragment {
  static constexpr int PIECES = Entries::PIECES;
  uint4 pieces[PIECES][32];

  DEVICE void store(const Entries& fragment) {
    each<PIECES>([&](int i) { reinterpret_cast<Piece<Real>&>(pieces[i][lane_index()]) = fragment.piece(i); });
  }

  // From a stage of the ring.
  DEVICE Entries load() const {
    Entries fragment;
    each<PIECES>([&](int i) {
      const uint4 bits = load_shared(&pieces[i][lane_index()]);
      fragment.set_piece(i, reinterpret_cast<const Piece<Real>&>(bits));
    });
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
