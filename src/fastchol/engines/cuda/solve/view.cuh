// What every kernel of this folder sees of its operands.
//
// A "line" is one right-hand side, and later its solution: n "unknowns". Strides, which may be negative, turn each
// kind of solve into one: the triangular matrix T is lower, and x[j] = (b[j] - sum over k < j of T[j][k] x[k]) /
// T[j][j].
//
// Compile-time parameter: DOUBLE (precision).
#pragma once
#include "warps.cuh"

using Real = Either<DOUBLE, double, float>;
using i64 = long long;

// A batch of matrices. In right-hand sides and results, a row is a line.
struct View {
  Real* origin;
  i64 member, down, across;  // strides: to the next matrix, row and column

  DEVICE Real* at(i64 matrix, i64 row, i64 column) const {
    return origin + matrix * member + row * down + column * across;
  }

  DEVICE View transposed() const { return {origin, member, across, down}; }
};

// Four numbers that move together.
struct alignas(16) Quad {
  Real v[4];
};
