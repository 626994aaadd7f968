// The tile product by mma.sync, which every card has: each worker loads its own left operand and all the right ones.
#pragma once
#include "product/slabs.cuh"

template <class Numerics>
struct WarpProduct {
  static constexpr bool OPERANDS_IN_REGISTERS = true;

  // Only from the first COUNT fragments of each strip.
  template <int COUNT = TILE_STEPS, class Entries, int HEIGHT, class Cursor>
  static DEVICE void subtract(Entries (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool symmetric,
                              int warp) {
    using Rounded = typename Numerics::Rounded;
    constexpr int DEPTH = Slabs<Numerics, HEIGHT>::DEPTH;
    // Tall tasks are long, and change the sign of their strips twice in place of that of every left operand.
    constexpr bool ADDS = HEIGHT > 1;
    const auto change_signs = [&] {
      if constexpr (ADDS)
        each<HEIGHT * COUNT>([&](int i) { strips[i / COUNT][i % COUNT] = strips[i / COUNT][i % COUNT] * -1.f; });
    };
    if (ADDS && steps == 0) return;
    change_signs();
    for_steps<Numerics>(strips[0], steps, DEPTH, [&] {
      const auto& slabs = cursor.take().slabs;
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        Rounded left[HEIGHT];
        each<HEIGHT>([&](int h) {
          left[h] = (symmetric ? slabs.right : slabs.left[h])[k].template load<ADDS>(warp);
          if (!ADDS) left[h] = Numerics::negated(left[h]);
        });
#pragma unroll
        for (int q = 0; q < COUNT; ++q) {
          // Skipping the quarter above the diagonal is not worth a branch where a product is one instruction.
          if (Rounded::PARTS > 1 && q == TILE_STEPS / 2 && symmetric && warp < q) break;
          const Rounded right = slabs.right[k].load(q);
          each<HEIGHT>([&](int h) { strips[h][q] = Numerics::updated(strips[h][q], left[h], right); });
        }
      }
      cursor.release();
    });
    change_signs();
  }
};
