// One pass through T for many lines. A warp holds a strip: 16 lines by up to 128 unknowns.
//
// A step solves 16 unknowns by plain substitution, which needs no inverse and so no refinement, and then updates the
// rest of the strip on the tensor cores.
#pragma once
#include "solve/window.cuh"

// Which unknowns of a line a sweep is about.
enum Extent {
  WHOLE,
  FROM_DIAGONAL,  // line i is row i of the identity, so the unknowns before i are zeros
  TO_DIAGONAL,    // the result is symmetric: line i ends with unknown i, and is also stored as column i
};

struct Sweep {
  View sides, result;  // may be the same memory
  u64 n, lines, extent;
  u64 multiply;  // form so many halves of the product with T, instead of solving
  u64 zeros;     // store those of FROM_DIAGONAL

  // A lane's lines are eight apart, so that neighbouring lanes touch neighbouring lines.
  DEVICE Window window(const View& view, i64 matrix, i64 top, int left) const {
    return Window(view, matrix, top + lane_index() / 4, 8, lines, left, n, extent == TO_DIAGONAL);
  }

  // What a strip holds before any update.
  template <int COUNT>
  DEVICE void start(Entries (&strip)[COUNT], i64 matrix, i64 top, int left) const {
    if (extent != FROM_DIAGONAL && !multiply) return window(sides, matrix, top, left).load(strip);
#pragma unroll
    for (int q = 0; q < COUNT; ++q) strip[q] = {};
    const int one = multiply ? -16 : int(top) + lane_index() / 4 - left - first_column();
#pragma unroll
    for (int i = 0; i < 8 * COUNT; ++i) strip[i / 8].at(i / 4 % 2, i % 4) = one == i / 8 * 16 + i % 4 - i / 4 % 2 * 8;
  }
};

// Where a strip's results go.
struct Results {
  Window straight, mirror;
  bool mirrored;

  DEVICE Results(const Sweep& sweep, i64 matrix, i64 top, int left)
      : straight(sweep.window(sweep.result, matrix, top, left)),
        mirror(sweep.window(sweep.result.transposed(), matrix, top, left)),
        mirrored(sweep.extent == TO_DIAGONAL) {
    mirror.quads = false;  // a symmetric result has its unknowns adjacent, so the mirror image has not
  }

  DEVICE void store(int q, const Entries& fragment) const {
    straight.store(q, fragment);
    if (mirrored) mirror.store(q, fragment);
  }
};

// A 16x16 fragment on the diagonal of T, with reciprocals on its own diagonal.
struct Pivots {
  Quad quads[4][4][4];  // by column / 4, row % 4 and row / 4, which is free of bank conflicts

  DEVICE void store(const Entries& fragment, bool unit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = right_row(half), own = row - first_column();
      const Real reciprocal = unit ? 1 : 1 / (row % 2 ? fragment.at(half, 2 * half + 1) : fragment.at(half, 2 * half));
      Quad quad;
#pragma unroll
      for (int c = 0; c < 4; ++c) quad.v[c] = c == own ? reciprocal : fragment.at(half, c);
      quads[lane_index() % 4][row % 4][row / 4] = quad;
    }
  }

  DEVICE Real reciprocal(int row) const { return quads[row / 4][row % 4][row / 4].v[row % 4]; }

  // Four lanes share a line, four unknowns each. They take turns to solve theirs and to tell the lanes after them.
  DEVICE Entries solve(Entries rest) const {
    const int own = lane_index() % 4;
    const Quad corner[4] = {quads[own][0][own], quads[own][1][own], quads[own][2][own], quads[own][3][own]};
#pragma unroll
    for (int turn = 0;; ++turn) {
      Entries x = rest;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i % 2, c = i / 2;
#pragma unroll
        for (int k = 0; k < c; ++k) x.at(half, c) -= corner[c].v[k] * x.at(half, k);
        x.at(half, c) *= corner[c].v[c];
      }
      if (turn == 3) return x;
#pragma unroll
      for (int i = 0; i < 8; ++i) x.at(i % 2, i / 2) = __shfl_sync(ALL_LANES, x.at(i % 2, i / 2), turn, 4);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const Quad row = quads[turn][c][own];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Real entry = rest.at(half, c);
#pragma unroll
          for (int k = 0; k < 4; ++k) entry -= row.v[k] * x.at(half, k);
          if (own > turn) rest.at(half, c) = entry;
        }
      }
    }
  }
};

// A tile on the diagonal. Its fragments of -T lie column after column, each column from the diagonal down.
template <int SIZE>
struct Triangle {
  RightOperand fragments[SIZE * (SIZE + 1) / 2];
  Pivots pivots[SIZE];

  DEVICE RightOperand* column(int p) { return fragments + p * SIZE - p * (p - 1) / 2; }
};

// A warp reads 16 rows of T from column `left` on, with zeros past the diagonal.
template <int COUNT>
DEVICE void load_rows(Entries (&fragments)[COUNT], const View& triangle, i64 matrix, int top, int left, int n) {
  Window(triangle, matrix, top + right_row(0), 2, n, left, n, true).load(fragments);
}

// fragments[index], which registers do not allow.
template <int COUNT>
DEVICE Entries pick(const Entries (&fragments)[COUNT], int index) {
  Entries chosen = fragments[0];
  each<COUNT>([&](int q) { each<8>([&](int i) { chosen.v[i] = q == index ? fragments[q].v[i] : chosen.v[i]; }); });
  return chosen;
}

// Ends a step whose unknowns are x. `column` is that of -T from the diagonal down. The strip drops its first fragment
// and moves the `remaining` others up, so that loops over steps stay rolled. Returns x or, if the column counts
// `whole`, that first fragment with its own update. Fragments go two to a branch: one past the end may be updated too,
// from whatever `column` holds.
template <int COUNT>
DEVICE Entries finish_step(Entries (&strip)[COUNT], const Entries& x, const RightOperand* column, int remaining,
                           bool whole) {
  const LeftOperand left = left_operand(x);
  const Entries result = whole ? updated(strip[0], left, column[0]) : x;
#pragma unroll
  for (int q = 1; q < COUNT; ++q) {
    if (q % 2 == 1 && q > remaining) break;
    strip[q - 1] = updated(strip[q], left, column[q]);
  }
  return result;
}
