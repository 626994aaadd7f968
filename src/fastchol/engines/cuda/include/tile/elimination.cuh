// Factors and inverts one pivot fragment, a row to a lane.
#pragma once
#include "tile/operand.cuh"
#include "tile/pivots.cuh"

// The shared memory in which one pivot fragment goes through `eliminate`. Lanes 16 to 31 carry an identity, which comes
// out as the inverse.
template <class Numerics>
struct Elimination {
  using Real = typename Numerics::Real;
  using Precise = typename Numerics::Precise;

  // The cells hold rows before and columns after. Both pitches are free of bank conflicts.
  static constexpr int ROW_PITCH = 16 + PIECE<Real>, COLUMN_PITCH = 32 + 4 * PIECE<Real>;
  Real cell[16 * COLUMN_PITCH];

  DEVICE void prepare() {
    const int row = lane_index() / 2;
    each<8 / PIECE<Real>>([&](int i) {
      const int k = lane_index() % 2 * 8 + PIECE<Real> * i;
      piece_at(cell + (16 + row) * ROW_PITCH + k) =
          piece_of<Real>([&](int c) { return k + c == row ? Numerics::INVERSE_SCALE : Real(0); });
    });
  }

  // Returns whether `factor_exactly` must follow, which the caller may know already. `backup` is room for 256 entries,
  // from which that then starts. See `eliminate` for AHEAD; a slower root hides the shuffle anyway.
  template <int AHEAD = sizeof(Real) == 8 ? 1 : 2>
  DEVICE bool factor(const Fragment<Real>& fragment, Real* backup, bool exactly = false) {
    if (__builtin_expect(exactly, 0)) return fragment.write(backup, 16), true;
    const u32 least = pass<false, AHEAD>(fragment, backup);
    return DOUBTS && __any_sync(ALL_LANES, least < rank_of(Numerics::DOUBTFUL_PIVOT));
  }

  // Out of line, so that it takes no registers from the usual path.
  RARELY_CALLED void factor_exactly(Real* backup) {
    prepare();
    pass<true, 1>(Fragment<Real>::read(backup, 16), backup);
  }

  DEVICE Real diagonal(int i) const { return cell[i * (COLUMN_PITCH + 1)]; }

  DEVICE Fragment<Real> lower() const {
    Fragment<Real> fragment;
    each<8>([&](int i) {
      const int row = fragment.row(i / 4), column = fragment.column(i % 4);
      const Real value = cell[column * COLUMN_PITCH + row];
      fragment.at(i / 4, i % 4) = column <= row ? value : Real(0);
    });
    return fragment;
  }

  // The two right operands of a solve.
  DEVICE Precise inverse() const {
    return Numerics::flipped(Numerics::precise(Fragment<Real>::read(cell + 16, COLUMN_PITCH)));
  }
  DEVICE Precise negated_lower() const { return Numerics::negated(Numerics::precise(lower())); }

 private:
  static constexpr bool DOUBTS = Numerics::DOUBTFUL_PIVOT > 0;

  template <bool EXACT, int AHEAD>
  DEVICE u32 pass(const Fragment<Real>& fragment, Real* backup) {
    fragment.write(cell, ROW_PITCH);
    __syncwarp();
    const Corner<Real> corner = {cell[0], cell[ROW_PITCH], cell[ROW_PITCH + 1]};
    const Real diagonal = cell[lane_index() % 16 * (ROW_PITCH + 1)];
    Real a[16];
#pragma unroll
    for (int k = 0; k < 16; k += PIECE<Real>) load_piece(a + k, cell + lane_index() * ROW_PITCH + k);
    __syncwarp();
    if constexpr (DOUBTS && !EXACT) fragment.write(backup, 16);
    return eliminate<32, COLUMN_PITCH, AHEAD, EXACT, false>(a, diagonal, corner, cell);
  }
};
