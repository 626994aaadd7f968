// A `Numerics` is the policy that tells the library how fragments are scaled, rounded, multiplied and solved. It has:
//
//   Real, Rounded, Precise   the entries; an operand of the updates; an operand of the solves
//   scale_for(A[i][i])       the power of two for row and column i
//   rounded(x), value(left)  from a solved fragment to a left operand, and back
//   flipped, negated         from a left operand to a right one or back, the second with its sign changed
//   updated(sum, l, r)       sum + l times r transposed; `updated_promptly` is the same for the pivot chain
//   Omitted                  collects what the updates leave out of the diagonal, and mends each pivot by it
//   precise(x)               a pivot fragment, or its inverse times INVERSE_SCALE, as a left operand
//   right_hand_side(B)       what `solve` needs of B, which can be made before the inverse is known
//   repeats_errors(B)        whether that looks like a stencil's, so that the next pivots need exact roots
//   solve(B, ...)            the X with X L' = B, from the inverse of L as a right operand and `lower()`, which is -L
//   DOUBTFUL_PIVOT           a scaled pivot under this may be all rounding error (see pivots.cuh); zero to never ask
//   IN_LAPS                  whether long runs of updates are summed as in product/laps.cuh
//   NEEDS_GUARD              whether the result must be checked, by `residual`
//
// Fast precision has a `solve` of its own, and neither `updated_promptly` nor anything about right-hand sides.
#pragma once
#include "tile/operand.cuh"

struct NothingOmitted {
  template <class Rounded>
  DEVICE void add(const Rounded&) {}
  template <class Entries>
  DEVICE void subtract_from(Entries&) const {}
  DEVICE void resume(const float*) {}
  DEVICE void save(float*) const {}
  DEVICE void start_from(const float*, int) {}
};
