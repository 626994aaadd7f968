// The products of tiles.cu, which all eight workers call. They differ from the factorization's in where the left
// operand comes from: it travels as plain numbers, and is scaled and cut into parts in registers.
//
//   subtract_wide(strip, cursor, warp)          takes one step of a tile below the diagonal from the ring
//   subtract_narrow(strip, cursor, unit, warp)  takes two of a narrow one
//   finish_own_step(...)                        `finish_step`, which calls `meanwhile()` when it has time to
//
// Compile-time parameters: WARPGROUPS (wgmma) and TENSOR_MEMORY (tcgen05), both for float32.
#pragma once
#include "flow/ring.cuh"
#include "product/laps.cuh"
#include "solve/packed.cuh"

constexpr int TILES_IN_A_LAP = 4;

// One step: a column of fragments of -T, and the unknowns that it multiplies, or the pivots that will give them.
struct Stage {
  union {
    RightOperand column[TILE_STEPS];
#if !DOUBLE
    NarrowOperand narrow[TILE_STEPS];
#endif
  };
  union {
    StoredFragment unknowns[WORKERS];
    Pivots pivots;
  };
};

#if TENSOR_MEMORY
#include "solve/tensor_memory.cuh"
#else
using ProductRing = Ring<Stage, STAGES>;
using RingCursor = Cursor<ProductRing>;
#endif

#if WARPGROUPS
#include "solve/warpgroups.cuh"
#else
DEVICE void subtract_wide(Fragments& strip, RingCursor& cursor, int warp) {
  const Stage& stage = cursor.take();
  const LeftOperand left = left_operand(stage.unknowns[warp].load());
  each<TILE_STEPS>([&](int q) { strip[q] = updated(strip[q], left, stage.column[q]); });
  cursor.release();
}

#if !DOUBLE
DEVICE void subtract_narrow(Fragments& strip, RingCursor& cursor, float unit, int warp) {
  const Stage* stages[2] = {&cursor.take(), &cursor.take()};
  const NarrowPair left(stages[0]->unknowns[warp].load(), stages[1]->unknowns[warp].load(), unit);
  each<2>([&](int step) {
    each<TILE_STEPS>([&](int q) {
      const uint4 right[2] = {stages[step]->narrow[q].load(HIGH), stages[step]->narrow[q].load(LOW)};
      Entries terms = {};
      left.for_each_product(
          [&](int mine, int theirs) { multiply_add(terms, left.steps[step].parts[mine], right[theirs]); });
      strip[q] = left.added(strip[q], terms);
    });
    cursor.release(1 - step);
  });
}
#endif

template <class Meanwhile>
DEVICE Entries finish_own_step(Fragments& strip, const Entries& x, const Stage& stage, int remaining, bool whole,
                               Meanwhile meanwhile) {
  meanwhile();
  return finish_step(strip, x, stage.column, remaining, whole);
}
#endif

#if !TENSOR_MEMORY
// Subtracts the products with `count` tiles of a row of T.
DEVICE void accumulate(Fragments& strip, RingCursor& cursor, const PackedTile* tiles, int count, int warp) {
  Real next = unit_of(tiles);
  const auto subtract_tile = [&] {
    [[maybe_unused]] const Real unit = next;
    next = unit_of(++tiles);
#if !DOUBLE
    if (unit != 0) {
#pragma unroll 1
      for (int step = 0; step < TILE_STEPS; step += 2) subtract_narrow(strip, cursor, unit, warp);
      return;
    }
#endif
#pragma unroll 1
    for (int step = 0; step < TILE_STEPS; ++step) subtract_wide(strip, cursor, warp);
  };
#if DOUBLE
#pragma unroll 1
  for (int k = 0; k < count; ++k) subtract_tile();
#else
  in_laps<TILES_IN_A_LAP, true, Either<WARPGROUPS, float, volatile float> >(strip, count, subtract_tile);
#endif
}
#endif
