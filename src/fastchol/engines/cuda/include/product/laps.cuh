// Long runs of additions. An entry far larger than its updates would round every one of them, and where they are alike,
// always the same way. So they are summed apart from it.
#pragma once
#include "tile/fragment.cuh"

// The sum of the two. What that rounds off is left in `rest`.
template <class Real>
DEVICE Real carried(Real sum, Real& rest) {
  const Real whole = sum + rest;
  rest += sum - whole;
  return whole;
}

// Calls `add()` so many times, which adds to the strip. After every LAP of them its sums are carried aside. If APART,
// so is what it has at the start. An `Aside` that is volatile stays in local memory, and takes no registers.
template <int LAP, bool APART = false, class Aside = float, class Add>
DEVICE void in_laps(Fragment<float> (&strip)[TILE_STEPS], int count, Add add) {
  constexpr int ENTRIES = 8 * TILE_STEPS;
  if (APART && count == 0) return;
  const auto entry = [&](int i) -> float& { return strip[i / 8].v[i % 8]; };
  Aside aside[ENTRIES];
  each<ENTRIES>([&](int i) { aside[i] = APART ? entry(i) : 0, entry(i) = APART ? 0 : entry(i); });
#pragma unroll 1
  for (int done = 1; done <= count; ++done) {
    add();
    if (done % LAP == 0 && done < count) each<ENTRIES>([&](int i) { aside[i] = carried(aside[i], entry(i)); });
  }
  if (APART || count > LAP) each<ENTRIES>([&](int i) { entry(i) += aside[i]; });
}
