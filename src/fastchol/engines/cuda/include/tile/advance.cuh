// Subtracts one solved step from the rest of a strip.
#pragma once
#include "tile/operand.cuh"

template <class Numerics>
using Stored = StoredOperand<Numerics::Precise::PARTS>;

// Drops each strip's first fragment and moves the `remaining` others up, adding its `left` times `right[0]`, `right[1]`
// and so on. Loops over steps then stay rolled, which the instruction cache needs. Fragments go several to a branch, so
// some past the end may be updated too. Shared memory's bandwidth sets the pace here, so where four go together their
// operands are not read.
template <class Numerics, int HEIGHT = 1, class Entries, int COUNT, class Rounded>
DEVICE void advance(Entries (*strips)[COUNT], int remaining, const Rounded* left, const Stored<Numerics>* right) {
  constexpr int TOGETHER = Rounded::PARTS == 1 ? 4 : 2;
#pragma unroll
  for (int q = 1; q < COUNT; ++q) {
    if (q % TOGETHER == 1 && q > 1 && q > remaining) break;
    const Rounded operand = TOGETHER == 2 || q <= remaining ? load<Rounded>(right[q - 1]) : Rounded{};
    each<HEIGHT>([&](int h) { strips[h][q - 1] = Numerics::updated(strips[h][q], left[h], operand); });
  }
}

// The same for a warp with registers to spare. It reads the operands ahead, and one branch leads to all its updates,
// whose latencies then overlap.
template <class Numerics, int COUNT>
struct RoomyAdvance {
  using Rounded = typename Numerics::Rounded;
  static constexpr int EARLY = 2;
  int remaining;
  const Stored<Numerics>* right;
  Rounded early[EARLY];

  DEVICE RoomyAdvance(int remaining, const Stored<Numerics>* right) : remaining(remaining), right(right) {
    each<EARLY>([&](int q) { early[q] = load<Rounded>(right[q]); });
  }

  template <int UPDATES = COUNT - 1, class Entries>
  DEVICE void operator()(Entries (&strip)[COUNT], const Rounded& left) const {
    if (remaining > max(UPDATES - 2, 0))
      each<UPDATES>([&](int q) {
        strip[q] = Numerics::updated(strip[q + 1], left, q < EARLY ? early[q] : load<Rounded>(right[q]));
      });
    else if constexpr (UPDATES > 2)
      operator()<UPDATES - 2>(strip, left);
  }
};
