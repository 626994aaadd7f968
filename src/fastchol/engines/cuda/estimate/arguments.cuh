// The estimate of each matrix's conditioning, between a factorization in fast precision and its redo.
//
// Pivots do not show conditioning, so the factor is put to use. With D the matrix's diagonal, the estimate solves
// D^-1/2 L L' D^-1/2 x = s for eight random vectors s of unit variance. An eigenvalue e of that matrix magnifies its
// share of s by 1/e, and the factor's rounding errors as much. So a matrix is redone if x is too large.
//
// One digit of x is enough. That allows what a real solve must avoid: bfloat16 products, and the inverses of whole
// diagonal tiles, which make the chain from tile to tile short.
#pragma once
#include "cholesky/protocol.cuh"

constexpr int TILE = 128, PROBES = 8, WARPS = 8;
constexpr u32 UNWRITTEN = ~0u;
constexpr int SOLUTIONS = 2;  // where x is kept, after the unknowns of the two sweeps

struct Arguments {
  const float* input;
  const float* factors;
  float* inverses;  // of the diagonal tiles, row-major
  u32* unknowns;    // of each sweep, matrix and tile: two pairs of bfloat16 for each thread, or UNWRITTEN
  u32* tickets;     // one counter for each sweep
  Control* control;
  u32* redo_list;
  u64 batch, n;
  double row_limit;       // on the root mean square of x in any 16 rows
  double spectrum_limit;  // on the fourth root of the mean of e^-4

  DEVICE int tiles() const { return (u32(n) + TILE - 1) / TILE; }
  DEVICE u64 offset(int matrix, int row, int column) const { return (matrix * n + row) * n + column; }
  DEVICE float* inverse(int matrix, int tile) const { return inverses + (u64(matrix) * tiles() + tile) * TILE * TILE; }
  DEVICE u32* published(int sweep, int matrix, int tile) const {
    return unknowns + ((sweep * batch + matrix) * tiles() + tile) * (2 * 32 * WARPS);
  }
};
