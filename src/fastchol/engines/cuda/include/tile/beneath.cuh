// Solves strips that lie beneath a diagonal tile, in step with the warps of the same block that are factoring it.
#pragma once
#include "tile/diagonal.cuh"

// For the warps past the tile's own, which have counted them among their `warps` in `factor_tile`. Each solved
// fragment goes to `keep(p, X)`, as a left operand. After the last, the warp meets no barrier.
template <class Numerics, int STEPS, class Entries, class Keep>
DEVICE void solve_beneath_tile(Entries (&fragments)[STEPS], const DiagonalScratch<Numerics, STEPS>& scratch, int warps,
                               Keep keep) {
#pragma unroll 1
  for (int p = 0;; ++p) {
    const Elimination<Numerics>& pivots = scratch.eliminations[p];
    const auto b = Numerics::right_hand_side(fragments[0]);
    barrier_sync(PIVOTS_READY, 32 * (warps - p));
    const auto left =
        Numerics::rounded(Numerics::solve(fragments[0], b, pivots.inverse(), [&] { return pivots.negated_lower(); }));
    keep(p, left);
    if (p == STEPS - 1) return;
    barrier_sync(PANEL_READY, 32 * (warps - p - 1));
    advance<Numerics>(&fragments, STEPS - 1 - p, &left, scratch.panel);
  }
}
