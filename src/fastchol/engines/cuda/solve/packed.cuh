// The workspace of tiles.cu: operands in the order in which a block copies them. `tiles.py` has the same sizes.
#pragma once
#include "solve/sweep.cuh"
#if !DOUBLE
#include "solve/narrow.cuh"
#endif

using Fragments = Entries[TILE_STEPS];  // 16 rows of a tile

// A fragment as its warp holds it.
struct StoredFragment {
  static constexpr int PIECES = Entries::PIECES;
  uint4 pieces[PIECES][32];

  DEVICE void store(const Entries& fragment) {
    each<PIECES>([&](int i) {
      reinterpret_cast<Piece<Real>&>(pieces[i][lane_index()]) =
          piece_of<Real>([&](int k) { return fragment.at(half_of(i, k), column_of(i, k)); });
    });
  }

  // From a stage of the ring.
  DEVICE Entries load() const {
    Entries fragment;
    each<PIECES>([&](int i) {
      const uint4 bits = load_shared(&pieces[i][lane_index()]);
      each<PIECE<Real>>([&](int k) {
        fragment.at(half_of(i, k), column_of(i, k)) = entry_of(reinterpret_cast<const Piece<Real>&>(bits), k);
      });
    });
    return fragment;
  }

 private:
  // Of entry k of piece i. Doubles lie in the order of a left operand's registers, or each product would copy them.
  static DEVICE constexpr int half_of(int i, int k) { return DOUBLE ? k : i; }
  static DEVICE constexpr int column_of(int i, int k) { return DOUBLE ? i : k; }
};

// One tile of -T as right operands, and what its readers need to know of it.
struct PackedTile {
  union {
    RightOperand wide[TILE_STEPS][TILE_STEPS];  // below the diagonal: each step's column of fragments
#if !DOUBLE
    NarrowOperand narrow[TILE_STEPS][TILE_STEPS];
#endif
    Triangle<TILE_STEPS> diagonal;
  };
  alignas(128) Real unit;  // of a narrow tile, or 0
  Real folds[TILE_STEPS];  // on the diagonal: the factor for each folded step's right-hand sides (pack.cu), or 0
};

// A tile on the diagonal may be asked too, so that a reader can look one tile ahead.
DEVICE Real unit_of(const PackedTile* tile) { return DOUBLE ? 0 : __ldg(&tile->unit); }

struct Packed {
  PackedTile* triangles;    // row by row; before a product, then the diagonal once more with no step folded
  StoredFragment* bundles;  // the unknowns, or a product's factors: for each bundle of 128 lines, each step's fragments
  u64 tiles;                // along a side of T
  u64 each;                 // the tiles of one matrix
  u64 kept;                 // the columns of tiles that `bundles` has room for

  DEVICE PackedTile* tile(u32 matrix, u32 row, u32 column) const {
    return triangles + matrix * each + row * (row + 1) / 2 + column;
  }
  DEVICE PackedTile* diagonal(u32 matrix, u32 row, bool multiply) const {
    return tile(matrix, multiply ? u32(tiles) : row, row);
  }
  DEVICE StoredFragment* fragments(u64 bundle, int step) const {
    return bundles + (bundle * kept * TILE_STEPS + step) * TILE_STEPS;
  }
};
