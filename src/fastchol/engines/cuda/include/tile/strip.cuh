// A strip is one warp's 16 rows of a tile. This moves it between global memory and fragments.
//
// In registers a strip is scaled: row and column i are multiplied by a power of two that the numerics derive from
// A[i][i], which is exact. Entries above the diagonal or past the matrix's end may hold anything: they reach no other
// entry, and are never stored.
#pragma once
#include "ptx/memory.cuh"
#include "tile/layouts.cuh"

DEVICE float reciprocal_of_power(float power_of_two) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power_of_two));
}

DEVICE double reciprocal_of_power(double power_of_two) {
  return __hiloint2double(0x7fe00000 - __double2hiint(power_of_two), 0);
}

template <class Real, bool BY_PIECE, bool COLUMNS_IN = false, bool COLUMNS_OUT = false>
struct Strip {
  using Entries = Fragment<Real>;
  using In = Either<COLUMNS_IN, ByColumns<Real, BY_PIECE>, ByRows<Real, BY_PIECE>>;
  using Out = Either<COLUMNS_OUT, ByColumns<Real, BY_PIECE>, ByRows<Real, BY_PIECE>>;

  // Shared memory for sorting, one for each warp.
  struct Sorter {
    alignas(16) Real cell[BY_PIECE ? PIECE<Real> : 256];
  };

  Real* output;  // this lane's first entry of the first fragment
  int n;
  int rows, columns;   // from there to the matrix's edges
  int rows_in, lower;  // from its first entry of the input, to the last row and to the diagonal, inclusive
  Real unscale[2];     // for this lane's two rows
  Sorter* sorters;

  Strip() = default;

  // The strip from (top, left) on, to be stored at `corner` in a matrix of order n.
  DEVICE Strip(Real* corner, int n, int top, int left, Sorter* sorters) : n(n), sorters(sorters) {
    output = corner + place_of<COLUMNS_OUT>(Out::row(), Out::column(), n);
    rows = n - (top + Out::row()), columns = n - (left + Out::column());
    rows_in = n - (top + In::row()), lower = top + In::row() + (COLUMNS_IN ? In::WIDTH : 1) - (left + In::column());
  }

  // Fragment q. `corner` is the strip's first entry in a matrix.
  DEVICE void load(Entries& fragment, int q, const Real* corner) const {
    corner += place_of<COLUMNS_IN>(In::row(), In::column(), n);
#pragma unroll
    for (int i = 0; i < In::MOVES; ++i) {
      const Real* from = step_from<In>(corner, q, i);
      const bool inside = In::down(i) < rows_in && 16 * q + In::across(i) < lower + In::down(i);
      if constexpr (In::WIDTH > 1) {
        const Piece<Real> piece = inside ? load_once(&piece_at(from)) : Piece<Real>{};
        each<In::WIDTH>([&](int k) { In::moved(fragment, i, k) = entry_of(piece, k); });
      } else {
        In::moved(fragment, i, 0) = inside ? __ldcs(from) : Real(0);
      }
    }
  }

  template <int COUNT>
  DEVICE void load(Entries (&fragments)[COUNT], const Real* corner) const {
    each<COUNT>([&](int q) { load(fragments[q], q, corner); });
  }

  // For fragments that come in their working form.
  DEVICE void take_scales(const Real* row_scales) {
    each<2>([&](int half) { unscale[half] = reciprocal_of_power(row_scales[Entries::row(half)]); });
  }

  // Brings loaded fragments into their working form. With `scaled`, an update has already applied the scales, and
  // `column_scales` must be ones. Left as loaded, the entries would change registers for every mma.sync.
  template <int COUNT>
  DEVICE void scale(Entries (&fragments)[COUNT], const Real* row_scales, const Real* column_scales,
                    bool scaled = false) {
    const Real of_row[2] = {scaled ? 1 : row_scales[Entries::row(0)], scaled ? 1 : row_scales[Entries::row(1)]};
    take_scales(row_scales);
    each<COUNT>([&](int q) { fragments[q] = In::sorted(fragments[q], own_cell()); });
    each<COUNT>([&](int q) { fragments[q] = times(fragments[q], of_row, column_scales + 16 * q); });
  }

  // The same for one fragment in two moves, between which a caller can read its entries.
  DEVICE Entries sorted(const Entries& loaded) const { return In::sorted(loaded, own_cell()); }

  DEVICE Entries scaled(const Entries& sorted, const Real* row_scales, const Real* column_scales) {
    take_scales(row_scales);
    return times(sorted, {row_scales[Entries::row(0)], row_scales[Entries::row(1)]}, column_scales);
  }

  // Leaves it in its working form's scale.
  DEVICE void store_scaled(int q, const Entries& fragment) const {
    write(q, Out::unsorted(fragment, own_cell()), false);
  }

  DEVICE void store_zero(int q) const { write(q, Entries{}, false); }

  DEVICE void store_zeros(int first, int end) const {
#pragma unroll 1
    for (int q = first; q < end; ++q) store_zero(q);
  }

  // Writes fragment q of the factor. One that lies `left` of the diagonal cannot reach past the last column.
  DEVICE void store(int q, Entries fragment, bool left) const {
    each<8>([&](int i) { fragment.at(i / 4, i % 4) *= unscale[i / 4]; });
    write(q, Out::unsorted(fragment, own_cell()), left);
  }

 private:
  static DEVICE Entries times(Entries fragment, const Real (&of_row)[2], const Real* column_scales) {
    Real of_column[4];
#pragma unroll
    for (int c = 0; c < 4; c += PIECE<Real>) load_piece(of_column + c, column_scales + Entries::column(c));
    each<8>([&](int i) {
      Real& entry = fragment.at(i / 4, i % 4);
      entry = entry * of_row[i / 4] * of_column[i % 4];
    });
    return fragment;
  }

  DEVICE Real* own_cell() const { return BY_PIECE ? nullptr : sorters[threadIdx.x / 32].cell; }

  template <class Way, class Pointer>
  DEVICE Pointer step_from(Pointer first, int q, int i) const {
    const int column = 16 * q + Way::across(i);
    return Way::COLUMNS ? first + Way::down(i) + column * n : first + column + Way::down(i) * n;
  }

  DEVICE void write(int q, Entries fragment, bool left) const {
#pragma unroll
    for (int i = 0; i < Out::MOVES; ++i) {
      const bool inside = Out::down(i) < rows && (left || 16 * q + Out::across(i) < columns);
      Real* to = step_from<Out>(output, q, i);
      if constexpr (Out::WIDTH > 1)
        store_once_if(inside, to, piece_of<Real>([&](int k) { return Out::moved(fragment, i, k); }));
      else
        store_if(inside, to, Out::moved(fragment, i, 0));
    }
  }
};
