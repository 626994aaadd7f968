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
#include "product/laps.cuh"
#include "tile/operand.cuh"

template <class Numerics, int TALLEST>
struct Slabs {
  static constexpr int PARTS = Numerics::Rounded::PARTS;
  static constexpr int DEPTH = PARTS == 1 ? 2 : 1;  // steps

  Slab<PARTS> right[DEPTH], left[TALLEST][DEPTH];
};

// For two tiles side by side in fast precision. Their right operands of a step lie together, as one of 256 rows.
struct SlabsAbreast {
  static constexpr int DEPTH = 2;

  Slab<1> left[DEPTH], right[DEPTH][2];
};

// Calls `subtract()` for all the steps, `at_once` of them each time. In laps, that is one.
template <class Numerics, class Strip, class Subtract>
DEVICE void for_steps(Strip& strip, int steps, int at_once, Subtract subtract) {
  if constexpr (Numerics::IN_LAPS) {
    in_laps<64>(strip, steps, subtract);
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; step += at_once) subtract();
  }
}
