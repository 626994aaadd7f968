// Fast precision's guard, which lists a matrix for the redo in full precision.
#pragma once
#include "cholesky/turn.cuh"

// The first test: every pivot must be at least this share of its diagonal entry.
constexpr float GUARD_RATIO = 0x1p-6f;

// Anything that is not finite in a row reaches that row's pivot, and fails this comparison.
DEVICE void check_pivots(const Turn& turn, int warp, int rows) {
  const int row = 16 * warp + lane_index() % 16;
  const float root = turn.shared.diagonal.eliminations[warp].diagonal(lane_index() % 16);
  const bool weak = row < rows && !(root * root >= turn.briefing().weakest_pivots[row]);
  if (__any_sync(ALL_LANES, weak) && lane_index() == 0) turn.ask_for_redo();
}

// The second test: whether the diagonal in a tile's rows exceeds that in its columns (n / 128)^2 times. Small early
// rows add little to the matrix's norm, yet can fill the factor with entries whose rounding errors outweigh it.
DEVICE bool rises_steeply(const float (&down)[4 * TALLEST], const float (&across)[4], float n) {
  const float least = fminf(fminf(across[0], across[1]), fminf(across[2], across[3]));
  float most = down[0];
#pragma unroll
  for (int i = 1; i < 4 * TALLEST; ++i) most = fmaxf(most, down[i]);
  const float floor = __uint_as_float(__reduce_min_sync(ALL_LANES, __float_as_uint(least)));
  return __any_sync(ALL_LANES, most > floor * fmaxf(n * n / (TILE * TILE), 16));
}
