// The pivot chain: elimination of N columns by LANES lanes that hold a row each. Every kernel's pivots go through it.
//
// Rows past N are solved against the factor like any row below it. Entries above the diagonal may hold anything, and so
// may trailing rows: neither reaches an earlier row.
#pragma once
#include "ptx/arithmetic.cuh"
#include "tile/piece.cuh"

// `diagonal` repeats the row's diagonal entry. Column j of the result also lands at `columns[j * STRIDE + row]`.
//
// Each lane computes the next pivot for itself, from two entries fetched a column ahead. That leaves only multiply,
// FMA and inverse root on the recurrence; the column's trip through shared memory runs beside it.
template <int LANES, int STRIDE, bool DENORMALS, class Real, int N>
DEVICE void eliminate(Real (&a)[N], Real diagonal, Real first_pivot, Real* columns) {
  Real root = inverse_root<DENORMALS>(first_pivot);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const Real below = j + 1 < N ? __shfl_sync(ALL_LANES, a[j], j + 1, LANES) * root : 0;
    const Real pivot = j + 1 < N ? __shfl_sync(ALL_LANES, diagonal, j + 1, LANES) : 0;
    a[j] *= root;
    columns[j * STRIDE + threadIdx.x % LANES] = a[j];
    __syncwarp();
    if (j + 1 == N) return;
    diagonal = fma(-a[j], a[j], diagonal);
    root = inverse_root<DENORMALS>(fma(-below, below, pivot));
    Real column[N];
#pragma unroll
    for (int k = (j + 2) / PIECE<Real> * PIECE<Real>; k < N; k += PIECE<Real>)
      load_piece(column + k, columns + j * STRIDE + k);
#pragma unroll
    for (int k = j + 1; k < N; ++k) a[k] = fma(-a[j], k == j + 1 ? below : column[k], a[k]);
  }
}
