// The square that trails a diagonal tile, in a block whose other warps solve the strips beneath that tile.
#pragma once
#include "debug.cuh"
#include "tile/diagonal.cuh"

// Those strips' solved fragments, for STEPS steps.
template <class Numerics, int STEPS>
struct SolvedStrips {
  using Rounded = typename Numerics::Rounded;

  Stored<Numerics> fragments[STEPS][STEPS];  // by step and strip, as right operands
  PhaseBarrier solved[STEPS];

  // Every warp of the block sets up a share. A barrier of the block must follow.
  DEVICE void init(int warp, int strips) {
    if (lane_index() == 0 && warp < STEPS) solved[warp].init(32 * strips);
  }

  DEVICE void share(int p, int strip, const Rounded& left) {
    store(fragments[p][strip], Numerics::negated(left));
    solved[p].arrive();  // by every lane, which is the order that racecheck can follow
  }

  // Brings a strip of the square up to date, step by step as they come.
  template <class Entries>
  DEVICE void subtract_from(Entries (&square)[STEPS], int strip) {
#pragma unroll 1
    for (int p = 0; p < STEPS; ++p) {
      dawdle();
      solved[p].wait(0);
      const Rounded left = Numerics::negated(load<Rounded>(fragments[p][strip]));
#pragma unroll
      for (int q = 0; q < STEPS; ++q) {
        if (q % 2 == 0 && q > strip) break;
        square[q] = Numerics::updated(square[q], left, load<Rounded>(fragments[p][q]));
      }
    }
  }
};
