// A long product of one tile by mma.sync, in fast precision. A worker that multiplies its own strip loads nine operands
// a step, and shared memory sets the pace. Here workers w and w + 4 take half of both their strips each, which needs
// six, and trade sums at the end.
#pragma once
#include "numerics/halves.cuh"
#include "product/slabs.cuh"

class PairedSums {
  static constexpr int HALF = TILE_STEPS / 2;
  float4 traded[WORKERS][HALF][Floats::PIECES][32];

 public:
  // Sets `sums` to what `subtract` would add to the worker's strip. Barriers of the workers must part this from any
  // other use of its memory.
  template <class Cursor>
  DEVICE void make(Floats (&sums)[TILE_STEPS], Cursor& cursor, int steps, bool symmetric, int warp) {
    using Numerics = FastNumerics;
    constexpr int DEPTH = Slabs<Numerics, 1>::DEPTH;
    const int partner = warp ^ HALF;
    Floats own[HALF] = {}, other[HALF] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step += DEPTH) {
      const auto& slabs = cursor.take().slabs;
      each<DEPTH>([&](int k) {
        const Slab<1>& rows = (symmetric ? slabs.right : slabs.left[0])[k];
        const Operand<1> mine = rows.load<true>(warp), theirs = rows.load<true>(partner);
        each<HALF>([&](int q) {
          const Operand<1> right = slabs.right[k].load((warp & HALF) + q);
          own[q] = Numerics::updated(own[q], mine, right), other[q] = Numerics::updated(other[q], theirs, right);
        });
      });
      cursor.release();
    }
    each<2 * HALF>([&](int i) { traded[partner][i / 2][i % 2][lane_index()] = other[i / 2].piece(i % 2); });
    barrier_sync(SUMS_TRADED, 32 * WORKERS);
    each<2 * HALF>([&](int i) { other[i / 2].set_piece(i % 2, traded[warp][i / 2][i % 2][lane_index()]); });
    const bool owns_left = warp < HALF;
    each<HALF>([&](int q) {
      sums[q] = (owns_left ? own[q] : other[q]) * -1.f, sums[HALF + q] = (owns_left ? other[q] : own[q]) * -1.f;
    });
  }
};
