// Factors a diagonal tile held as one strip a warp, 16 columns a step.
//
// In step p, warp p eliminates its pivot fragment, the one on the diagonal, and inverts it on the way. Each warp below
// solves its fragment with that inverse and shares it. Warp p + 1 then updates its pivot fragment from its own
// registers and starts its elimination at once; the others update the rest of their strips meanwhile.
//
// Here and below the diagonal, a solved fragment is stored exactly as the updates see it, after rounding. Its rounding
// error then shows in the residual of that fragment alone, instead of adding up in every fragment that it updates.
#pragma once
#include "ptx/barriers.cuh"
#include "tile/advance.cuh"
#include "tile/elimination.cuh"
#include "tile/sound.cuh"

template <class Numerics, int STRIP_COUNT>
struct DiagonalScratch {
  Elimination<Numerics> eliminations[STRIP_COUNT];
  Stored<Numerics> panel[STRIP_COUNT];  // step p keeps the fragment of warp p + 1 + i at i

  // For the last warp, once it has finished: the first of the tile's `rows` whose pivot failed, or `rows`.
  DEVICE int first_failure(int rows) const {
    u32 first = rows;
    for (int row = lane_index(); row < first; row += 32)
      if (!is_sound(eliminations[row / 16].diagonal(row % 16))) first = row;
    return __reduce_min_sync(ALL_LANES, first);
  }

  // No step needs the panel's last slot, and one warp eliminates at a time.
  DEVICE auto* backup() { return reinterpret_cast<typename Numerics::Real*>(panel + STRIP_COUNT - 1); }
};

// The same where pivot fragments are inverted as in newton.cuh.
template <class Numerics, int STRIP_COUNT>
struct IterationScratch {
  Stored<Numerics> inverses[STRIP_COUNT], pivots[STRIP_COUNT], solved[STRIP_COUNT];
  Elimination<Numerics> elimination;  // for a fragment on which the iteration fails

  // Of step p.
  DEVICE Stored<Numerics>& inverse(int p) { return inverses[p]; }
  DEVICE Stored<Numerics>& pivot(int p) { return pivots[p]; }
  DEVICE Stored<Numerics>* panel(int) { return solved; }
};

// What `factor_tile` tells a caller that only wants the result: each finished fragment p, by `keep(p, fragment, left)`,
// where `left` is false for the one on the diagonal.
template <class Keep>
struct Keeper {
  static constexpr bool PUBLISHES = false;
  Keep keep;

  DEVICE Keeper(Keep keep) : keep(keep) {}
};

// The first `warps` warps call this, each after `prepare()` on its own Elimination, and with what earlier updates have
// `omitted`. The listener is a Keeper or, if it PUBLISHES, also has these, which run as soon as can be:
//
//   eliminated(own)   the warp's Elimination is done; returns its lower()
//   solved(p, X)      a fragment, as the right operand -X
template <class Numerics, int STRIP_COUNT, class Entries, class Listener>
DEVICE void factor_tile(Entries (&fragments)[STRIP_COUNT], typename Numerics::Omitted omitted,
                        DiagonalScratch<Numerics, STRIP_COUNT>& scratch, int warp, int warps, Listener listener) {
  using Rounded = typename Numerics::Rounded;
  constexpr bool PUBLISHES = Listener::PUBLISHES;
  // Threads at the barriers of step p.
  const auto at_pivots = [&](int p) { return 32 * (warps - p); };
  const auto at_panel = [&](int p) { return 32 * (warps - p - 1); };

  Rounded left = {};
  bool repeating = false;  // whether the errors of approximate roots would repeat, and add up
  const auto solve_and_share = [&](int p) {
    const Elimination<Numerics>& pivots = scratch.eliminations[p];
    const auto b = Numerics::right_hand_side(fragments[0]);
    repeating = Numerics::repeats_errors(b);
    // The count depends on `b` by a term that is always zero, as the assembler would otherwise put off making `b` until
    // after the wait, where it would lengthen the chain.
    const uint4& last = b.parts[b.PARTS - 1];
    barrier_sync(PIVOTS_READY, at_pivots(p) + ((last.x | last.y | last.z | last.w) & warp >> 5));
    left =
        Numerics::rounded(Numerics::solve(fragments[0], b, pivots.inverse(), [&] { return pivots.negated_lower(); }));
    store(scratch.panel[warp - p - 1], Numerics::negated(left));
    omitted.add(left);
  };
  if constexpr (STRIP_COUNT > 1) {
#pragma unroll 1
    for (int p = 0; STRIP_COUNT > 2 && p < warp - 1; ++p) {
      solve_and_share(p);
      if constexpr (PUBLISHES) listener.solved(p, Numerics::negated(left));
      listener.keep(p, Numerics::value(left), true);
      barrier_sync(PANEL_READY, at_panel(p));
      if constexpr (Numerics::IN_LAPS)  // whose registers are free by now
        RoomyAdvance<Numerics, STRIP_COUNT>(warp - p, scratch.panel)(fragments, left);
      else
        advance<Numerics>(&fragments, warp - p, &left, scratch.panel);
    }
    if (warp > 0) {  // from here on, this warp is the chain
      solve_and_share(warp - 1);
      fragments[0] = Numerics::updated_promptly(fragments[1], left, Numerics::negated(left));
      barrier_arrive(PANEL_READY, at_panel(warp - 1));
      if constexpr (PUBLISHES) listener.solved(warp - 1, Numerics::negated(left));
    }
  }
  omitted.subtract_from(fragments[0]);
  const bool doubtful = scratch.eliminations[warp].factor(fragments[0], scratch.backup(), repeating);
  barrier_arrive_if(!doubtful, PIVOTS_READY, at_pivots(warp));  // ahead of the branch, which would delay the chain
  if (__builtin_expect(doubtful, 0)) {
    scratch.eliminations[warp].factor_exactly(scratch.backup());
    barrier_arrive(PIVOTS_READY, at_pivots(warp));
  }

  Entries lower = {};
  if constexpr (PUBLISHES) lower = listener.eliminated(scratch.eliminations[warp]);
  if (warp > 0) listener.keep(warp - 1, Numerics::value(left), true);
  listener.keep(warp, PUBLISHES ? lower : scratch.eliminations[warp].lower(), false);
}
