// The pivot chain: elimination of N columns by LANES lanes that hold a row each.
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

// The leading 2x2 entries, which every lane needs before a shuffle could bring them.
template <class Real>
struct Corner {
  Real pivot, below, next_diagonal;
};

// `a` is this lane's row, and `diagonal` repeats its diagonal entry. Column j of the result also lands at `columns[j *
// STRIDE + row]`. Returns the rank of the least pivot.
//
// Each lane computes the next pivot for itself, from entries fetched ahead. That leaves only multiply, FMA and inverse
// root on the recurrence; the column's trip through shared memory runs beside it. One row AHEAD takes the fewest
// instructions. With two, no shuffle is on the recurrence either.
template <int LANES, int STRIDE, int AHEAD, bool EXACT, bool DENORMALS, class Real, int N>
DEVICE u32 eliminate(Real (&a)[N], Real diagonal, const Corner<Real>& corner, Real* columns) {
  using Divide = Divider<Real, EXACT, DENORMALS>;
  const auto of_row = [](int row, Real entry) { return row < N ? __shfl_sync(ALL_LANES, entry, row, LANES) : 0; };
  Divide divided(corner.pivot);
  Real below = corner.below, next_diagonal = corner.next_diagonal;
  u32 least = ~0u;  // the first pivot owes nothing to this elimination
#pragma unroll
  for (int j = 0; j < N; ++j) {
    Real column[N];
    if (AHEAD == 1 && j > 0) below = of_row(j + 1, a[j]), next_diagonal = of_row(j + 1, diagonal);
    const Real first = divided(below), pivot = fma(-first, first, next_diagonal);
    Real second = 0;
    if (AHEAD == 2 && j + 2 < N) {
      second = divided(of_row(j + 2, a[j]));
      below = fma(-second, first, of_row(j + 2, a[j + 1])),
      next_diagonal = fma(-second, second, of_row(j + 2, diagonal));
    }
    a[j] = divided(a[j]);
    columns[j * STRIDE + threadIdx.x % LANES] = a[j];
    __syncwarp();
    diagonal = fma(-a[j], a[j], diagonal);
    if (j + 1 < N) divided = Divide(pivot), least = min(least, rank_of(pivot));
    // With bounds that depend on j, the compiler for Blackwell leaves these loops rolled and the arrays in memory.
#pragma unroll
    for (int k = 0; k < N; k += PIECE<Real>)
      if (k + PIECE<Real> > j + 1 + AHEAD) load_piece(column + k, columns + j * STRIDE + k);
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (k > j) a[k] = fma(-a[j], k == j + 1 ? first : k == j + AHEAD ? second : column[k], a[k]);
  }
  return least;
}
