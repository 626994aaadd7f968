// What a stage of the ring holds for a tile product.
//
// A `Product` is a policy with one function, which all eight workers call:
//
//   subtract(strips, cursor, steps, symmetric, warp)
//
// It takes `steps` steps from the ring, where a stage has them as `slabs`, and subtracts left times right transposed
// from the workers' strips of one or two tiles. If `symmetric`, left is right, and only the lower triangle counts.
#pragma once
#include "flow/ring.cuh"
#include "tile/operand.cuh"

constexpr int STEPS_IN_A_LAP = 16;  // in full precision: see laps.cuh

template <class Numerics, int TALLEST>
struct Slabs {
  static constexpr int PARTS = Numerics::Rounded::PARTS;
  static constexpr int DEPTH = PARTS == 1 ? 2 : 1;  // steps

  Slab<PARTS> right[DEPTH], left[TALLEST][DEPTH];
};
