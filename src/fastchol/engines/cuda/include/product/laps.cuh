// A long run of float32 additions, in two levels. An entry far larger than its updates would otherwise round every one
// of them, and where they are alike, always the same way.
#pragma once
#include "tile/fragment.cuh"

// Calls `add_step()` so many times. Between laps, the strip is set aside and starts again from zero.
template <class AddStep>
DEVICE void in_laps(Fragment<float> (&strip)[TILE_STEPS], int steps, AddStep add_step) {
  constexpr int LAP = 16;
  Fragment<float> aside[TILE_STEPS] = {};
#pragma unroll 1
  for (int step = 1; step <= steps; ++step) {
    add_step();
    if (step % LAP == 0 && step < steps)
      each<TILE_STEPS>([&](int q) { aside[q] = aside[q] + strip[q], strip[q] = {}; });
  }
  if (steps > LAP) each<TILE_STEPS>([&](int q) { strip[q] = strip[q] + aside[q]; });
}
