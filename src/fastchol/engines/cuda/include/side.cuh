// The side copy: finished parts of the factor as scaled fp16 operands, laid out as their readers want them in shared
// memory, so that every read is one linear copy.
//
// Each row of tiles is a sequence of steps, one for every 16 columns. A step left of the diagonal tile is PARTS slabs.
// Step p of the diagonal tile is what a solve needs: the pivot block's inverse, then that block and those below it,
// negated.
#pragma once
#include "fragment.cuh"

constexpr int TILE = 128, TILE_STEPS = 8;
constexpr int PARTS = FAST ? 1 : 2;

// 128 rows by 16 columns: for each strip, four 8x8 core matrices in the register order of a right operand.
struct Slab {
  u32 strips[TILE_STEPS][4][32];

  // In global memory; these two may race with each other.
  DEVICE void publish(int strip, const uint4& right) {
    u32* word = strips[strip][0] + lane_index();
    store_relaxed(word, right.x), store_relaxed(word + 32, right.y), store_relaxed(word + 64, right.z),
        store_relaxed(word + 96, right.w);
  }

  DEVICE uint4 peek(int strip) const {
    const u32* word = strips[strip][0] + lane_index();
    return make_uint4(load_relaxed(word), load_relaxed(word + 32), load_relaxed(word + 64), load_relaxed(word + 96));
  }

  // In shared memory.
  DEVICE uint4 load(int strip) const { return load_matrices(&strips[strip][lane_index() / 8][lane_index() % 8 * 4]); }
};

// Indices into a diagonal step.
constexpr int INVERSE = 0, PIVOT_BLOCK = 1;
DEVICE constexpr int block_below(int p, int q) { return PIVOT_BLOCK + q - p; }
DEVICE constexpr int blocks_in_step(int p) { return TILE_STEPS + 1 - p; }
DEVICE constexpr int blocks_before_step(int p) { return p * (2 * TILE_STEPS + 3 - p) / 2; }

struct SideRow {
  char* start;
  int row;

  // The offset of a row of tiles. The last diagonal tile has no readers and takes no room.
  static DEVICE u64 offset(u64 row) {
    return row * (row - 1) / 2 * TILE_STEPS * PARTS * sizeof(Slab) +
           row * blocks_before_step(TILE_STEPS) * sizeof(StoredSplit);
  }

  DEVICE SideRow(char* side, int matrix, int tiles, int row) : row(row) {
    start = side + matrix * (offset(tiles) - blocks_before_step(TILE_STEPS) * sizeof(StoredSplit)) + offset(row);
  }

  DEVICE Slab* slabs(int step) const { return reinterpret_cast<Slab*>(start) + step * PARTS; }

  DEVICE StoredSplit* diagonal_step(int p) const {
    return reinterpret_cast<StoredSplit*>(slabs(row * TILE_STEPS)) + blocks_before_step(p);
  }
};
