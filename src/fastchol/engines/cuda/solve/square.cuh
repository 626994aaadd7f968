// Substitution by plain multiplications, 32 unknowns at a time. A lane holds one unknown of each of COUNT lines.
#pragma once
#include "solve/view.cuh"

// Turns `entry(k)` into a function that gives four entries from 4 * q on.
template <class Entry>
DEVICE auto quads_by(Entry entry) {
  return [=](int q) { return Quad{entry(4 * q), entry(4 * q + 1), entry(4 * q + 2), entry(4 * q + 3)}; };
}

// 32x32 entries of T in shared memory.
struct Square {
  static constexpr int PITCH = 33;  // rows and columns alike are free of bank conflicts
  Real cell[32 * PITCH];

  // If TURNED, the square is seen transposed and from its far corner, as a sweep back through T sees it.
  template <bool TURNED>
  DEVICE Real at(int row, int column) const {
    return TURNED ? cell[(31 - column) * PITCH + 31 - row] : cell[row * PITCH + column];
  }

  template <bool TURNED>
  DEVICE auto own_row() const {
    return quads_by([this](int k) { return at<TURNED>(lane_index(), k); });
  }
};

// Subtracts this lane's row of a square times the unknowns that it multiplies. `row(q)` and `known(line, q)` give four
// of them from 4 * q on. Short sums keep the rounding errors small.
template <int COUNT, class Row, class Known>
DEVICE void update(Real (&x)[COUNT], Row row, Known known) {
  Real sums[COUNT][2] = {};
  each<8>([&](int q) {
    const Quad entries = row(q);
    each<COUNT>([&](int l) {
      const Quad unknowns = known(l, q);
      each<4>([&](int c) { sums[l][c % 2] += entries.v[c] * unknowns.v[c]; });
    });
  });
  each<COUNT>([&](int l) { x[l] -= sums[l][0] + sums[l][1]; });
}

// Solves with a square on the diagonal. Every lane solves the next four unknowns for itself, so that the chain waits
// for one shuffle in four. `reciprocal` is that of the lane's own diagonal entry.
template <bool TURNED, int COUNT>
DEVICE void substitute(Real (&x)[COUNT], const Square& square, Real reciprocal) {
  const int lane = lane_index();
#pragma unroll
  for (int j = 0; j < 32; j += 4) {
    Real four[COUNT][4];
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) four[i / 4][i % 4] = __shfl_sync(ALL_LANES, x[i / 4], j + i % 4);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const Real by = __shfl_sync(ALL_LANES, reciprocal, j + c), own = square.at<TURNED>(lane, j + c);
#pragma unroll
      for (int l = 0; l < COUNT; ++l) {
        const Real solved = four[l][c] * by;
#pragma unroll
        for (int i = c + 1; i < 4; ++i) four[l][i] = fma(-square.at<TURNED>(j + i, j + c), solved, four[l][i]);
        if (lane > j + c) x[l] = fma(-own, solved, x[l]);
      }
    }
  }
#pragma unroll
  for (int l = 0; l < COUNT; ++l) x[l] *= reciprocal;
}

// Replaces a whole square on the diagonal by minus its inverse, for `update`, which has a third of `substitute`'s
// chain. An inverse can amplify rounding errors, so it is taken only if, with every row divided by its diagonal entry,
// neither the square nor its inverse is far from the identity. Returns whether it was.
DEVICE bool invert_if_harmless(Square& square, Real reciprocal) {
  const int lane = lane_index();
  Real squares = 0;
  each<31>([&](int k) {
    const Real entry = k < lane ? square.at<false>(lane, k) * reciprocal : 0;
    squares += entry * entry;
  });
  if (__any_sync(ALL_LANES, !(squares <= 1))) return false;

  Real column[32];  // this lane's of the inverse
  squares = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    Real sum = 0;
#pragma unroll
    for (int k = 0; k < i; ++k) sum -= square.at<false>(i, k) * column[k];
    sum *= __shfl_sync(ALL_LANES, reciprocal, i);
    squares += sum * sum;
    column[i] = i == lane ? 1 : sum;
  }
  if (__any_sync(ALL_LANES, !(squares <= 1))) return false;
  __syncwarp();
  each<32>([&](int i) { square.cell[i * Square::PITCH + lane] = -column[i] * reciprocal; });
  __syncwarp();
  return true;
}
