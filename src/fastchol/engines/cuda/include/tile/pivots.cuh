// The pivot chain: elimination of N columns by LANES lanes that hold a row each. Every kernel's pivots go through it.
//
// Rows past N are solved against the factor like any row below it. Entries above the diagonal may hold anything, and so
// may trailing rows: neither reaches an earlier row.
#pragma once
#include "ptx/arithmetic.cuh"
#include "tile/piece.cuh"

// One step of third order, without the library's branch.
template <bool DENORMALS>
DEVICE double inverse_root(double x) {
  const bool tiny = DENORMALS && x < 0x1p-1000;
  if (tiny) x *= 0x1p128;
  const double rough = rough_inverse_root(x), error = fma(-x * rough, rough, 1.0);
  const double inverse = fma(rough * error, fma(error, 0.375, 0.5), rough);
  return tiny ? inverse * 0x1p64 : inverse;
}

// Divides by the root of a pivot. The quick way is one multiplication by the approximate inverse root, and is a few
// ulps out. The EXACT way takes five more operations and rounds as sqrt and division do. It matters where a pivot
// cancels to nothing: the quick way can leave a positive remainder there, and so pass a singular matrix.
template <class Real, bool EXACT, bool DENORMALS>
struct Divider {
  Real inverse, root;

  DEVICE explicit Divider(Real pivot) : inverse(inverse_root<DENORMALS>(pivot)), root(pivot * inverse) {
    root = fma(fma(-root, root, pivot), inverse * Real(0.5), root);
  }

  DEVICE Real operator()(Real entry) const {
    const Real quotient = entry * inverse;
    return EXACT ? fma(fma(-quotient, root, entry), inverse, quotient) : quotient;
  }
};

// A number that orders positive pivots by size, and puts zero, negative numbers and NaN last.
DEVICE u32 rank_of(float pivot) { return __float_as_uint(pivot) - 1; }
DEVICE u32 rank_of(double pivot) { return u32(__double2hiint(pivot)) - 1; }

// `diagonal` repeats the row's diagonal entry. Column j of the result also lands at `columns[j * STRIDE + row]`.
// Returns the rank of the least pivot.
//
// Each lane computes the next pivot for itself, from two entries fetched a column ahead. That leaves only multiply,
// FMA and inverse root on the recurrence; the column's trip through shared memory runs beside it.
template <int LANES, int STRIDE, bool EXACT, bool DENORMALS, class Real, int N>
DEVICE u32 eliminate(Real (&a)[N], Real diagonal, Real first_pivot, Real* columns) {
  using Divide = Divider<Real, EXACT, DENORMALS>;
  Divide divided(first_pivot);
  u32 least = ~0u;  // the first pivot owes nothing to this elimination
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const Real below = j + 1 < N ? divided(__shfl_sync(ALL_LANES, a[j], j + 1, LANES)) : 0;
    const Real next_diagonal = j + 1 < N ? __shfl_sync(ALL_LANES, diagonal, j + 1, LANES) : 0;
    a[j] = divided(a[j]);
    columns[j * STRIDE + threadIdx.x % LANES] = a[j];
    __syncwarp();
    if (j + 1 == N) break;
    diagonal = fma(-a[j], a[j], diagonal);
    const Real pivot = fma(-below, below, next_diagonal);
    divided = Divide(pivot), least = min(least, rank_of(pivot));
    Real column[N];
#pragma unroll
    for (int k = (j + 2) / PIECE<Real> * PIECE<Real>; k < N; k += PIECE<Real>)
      load_piece(column + k, columns + j * STRIDE + k);
#pragma unroll
    for (int k = j + 1; k < N; ++k) a[k] = fma(-a[j], k == j + 1 ? below : column[k], a[k]);
  }
  return least;
}
