// Factors a diagonal tile held as one strip a warp, 16 columns a step.
//
// In step p, warp p eliminates its pivot fragment, the one on the diagonal, and inverts it on the way. Each warp below
// solves its fragment with that inverse and shares it. Warp p + 1 then updates its pivot fragment from its own
// registers and starts its elimination at once; the others update the rest of their strips meanwhile.
//
// Here and below the diagonal, a solved fragment is stored exactly as the updates see it, after rounding. Its rounding
// error then shows in the residual of that fragment alone, instead of adding up in every fragment that it updates.
#pragma once
#include "ptx/barriers.cuh"
#include "tile/operand.cuh"
#include "tile/pivots.cuh"

template <class Numerics>
using Stored = StoredOperand<Numerics::Precise::PARTS>;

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

  DEVICE void factor(const Fragment<Real>& fragment) {
    const u32 least = pass<false>(fragment);
    if constexpr (Numerics::DOUBTFUL_PIVOT > 0) {
      if (__builtin_expect(__any_sync(ALL_LANES, least < rank_of(Numerics::DOUBTFUL_PIVOT)), 0))
        factor_exactly(fragment);
    }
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
  // Out of line, so that it takes no registers from the usual path.
  RARELY_CALLED void factor_exactly(Fragment<Real> fragment) {
    prepare();
    pass<true>(fragment);
  }

  template <bool EXACT>
  DEVICE u32 pass(const Fragment<Real>& fragment) {
    fragment.write(cell, ROW_PITCH);
    __syncwarp();
    const Real first_pivot = cell[0], diagonal = cell[lane_index() % 16 * (ROW_PITCH + 1)];
    Real a[16];
#pragma unroll
    for (int k = 0; k < 16; k += PIECE<Real>) load_piece(a + k, cell + lane_index() * ROW_PITCH + k);
    __syncwarp();
    return eliminate<32, COLUMN_PITCH, EXACT, false>(a, diagonal, first_pivot, cell);
  }
};

// Drops a strip's first fragment and moves the `remaining` others up, adding `left` times `right[0]`, `right[1]` and so
// on. Loops over steps then stay rolled, which the instruction cache needs. Fragments go several to a branch, so some
// past the end may be updated too, from whatever `right` holds there.
template <class Numerics, class Entries, int COUNT, class Rounded>
DEVICE void advance(Entries (&fragments)[COUNT], int remaining, const Rounded& left, const Stored<Numerics>* right) {
  constexpr int TOGETHER = Rounded::PARTS == 1 ? 4 : 2;
#pragma unroll
  for (int q = 1; q < COUNT; ++q) {
    if (q % TOGETHER == 1 && q > remaining) break;
    fragments[q - 1] = Numerics::updated(fragments[q], left, load<Rounded>(right[q - 1]));
  }
}

template <class Numerics, int STRIP_COUNT>
struct DiagonalScratch {
  Elimination<Numerics> eliminations[STRIP_COUNT];
  Stored<Numerics> panel[STRIP_COUNT];  // step p keeps the fragment of warp p + 1 + i at i
};

// The first `warps` warps call this, each after `prepare()` on its own Elimination, and with what earlier updates have
// `omitted`. For each fragment that a warp finishes, `solved(p, the right operand -X)` or, on the diagonal,
// `factored()` runs as soon as can be. When the chain can spare the time, `keep(p, B, the left operand X)` follows for
// a fragment below the diagonal. The warp's pivot fragment stays in its Elimination.
template <class Numerics, int STRIP_COUNT, class Entries, class Solved, class Factored, class Keep>
DEVICE void factor_tile(Entries (&fragments)[STRIP_COUNT], typename Numerics::Omitted omitted,
                        DiagonalScratch<Numerics, STRIP_COUNT>& scratch, int warp, int warps, Solved solved,
                        Factored factored, Keep keep) {
  typename Numerics::Rounded left = {};
  Entries unsolved = {};
  if constexpr (STRIP_COUNT > 1) {
#pragma unroll 1
    for (int p = 0; p < warp; ++p) {
      const Elimination<Numerics>& pivots = scratch.eliminations[p];
      unsolved = fragments[0];
      const auto b = Numerics::right_hand_side(unsolved);
      // The count depends on `b` by a term that is always zero, as the assembler would otherwise put off making `b`
      // until after the wait, where it would lengthen the chain.
      const uint4& last = b.parts[b.PARTS - 1];
      barrier_sync(PIVOTS_READY, 32 * (warps - p) + ((last.x | last.y | last.z | last.w) & warp >> 5));
      left = Numerics::rounded(Numerics::solve(unsolved, b, pivots.inverse(), [&] { return pivots.negated_lower(); }));
      const auto right = Numerics::negated(left);
      store(scratch.panel[warp - p - 1], right);
      omitted.add(left);
      if (warp == p + 1) {
        fragments[0] = Numerics::updated_promptly(fragments[1], left, right);
        barrier_arrive(PANEL_READY, 32 * (warps - p - 1));
        solved(p, right);
      } else {
        solved(p, right);
        keep(p, unsolved, left);
        barrier_sync(PANEL_READY, 32 * (warps - p - 1));
        advance<Numerics>(fragments, warp - p, left, scratch.panel);
      }
    }
  }
  omitted.subtract_from(fragments[0]);
  scratch.eliminations[warp].factor(fragments[0]);
  barrier_arrive(PIVOTS_READY, 32 * (warps - warp));
  factored();
  if (warp > 0) keep(warp - 1, unsolved, left);
}
