// A strip is one warp's 16 rows of a tile. This moves it between global memory and fragments.
//
// In registers a strip is scaled: row and column i are multiplied by a power of two that the numerics derive from
// A[i][i], which is exact. Entries above the diagonal or past the matrix's end may hold anything: they reach no other
// entry, and are never stored.
#pragma once
#include "ptx/memory.cuh"
#include "tile/fragment.cuh"

DEVICE float reciprocal_of_power(float power_of_two) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power_of_two));
}

DEVICE double reciprocal_of_power(double power_of_two) {
  return __hiloint2double(0x7fe00000 - __double2hiint(power_of_two), 0);
}

// Where rows start on 16 bytes, a lane moves its own pieces, BY_PIECE. Elsewhere it can only move single entries, and
// neighbouring lanes should touch neighbouring addresses: entry i of a lane is then in row 2 * i + lane / 16 and column
// lane % 16, and a fragment is put in order by a trip through shared memory.
template <class Real, bool BY_PIECE>
struct Strip {
  using Entries = Fragment<Real>;

  // Shared memory for that trip, one for each warp.
  struct Sorter {
    alignas(16) Real cell[BY_PIECE ? PIECE<Real> : 256];
  };

  Real* output;  // this lane's first entry of the first fragment
  int n;
  int rows, columns;  // from there to the matrix's edges
  int lower;          // and to the diagonal, inclusive
  Real unscale[2];    // for this lane's two rows
  Sorter* sorters;

  Strip() = default;

  // The strip from (top, left) on, to be stored at `corner` in rows of n.
  DEVICE Strip(Real* corner, int n, int top, int left, Sorter* sorters) : n(n), sorters(sorters) {
    const int row = top + own_row(), column = left + own_column();
    output = corner + own_offset(), rows = n - row, columns = n - column, lower = row + 1 - column;
  }

  // `corner` is the strip's first entry in a matrix.
  template <int COUNT>
  DEVICE void load(Entries (&fragments)[COUNT], const Real* corner) const {
#pragma unroll
    for (int q = 0; q < COUNT; ++q)
#pragma unroll
      for (int i = 0; i < MOVES; ++i) {
        const Real* from = corner + own_offset() + down(i) * n + 16 * q + across(i);
        const bool inside = down(i) < rows && 16 * q + across(i) < lower + down(i);
        if constexpr (BY_PIECE)
          fragments[q].set_piece(i, inside ? __ldcs(&piece_at(from)) : Piece<Real>{});
        else
          fragments[q].v[i] = inside ? __ldcs(from) : Real(0);
      }
  }

  // Brings loaded fragments into their working form. With `scaled`, an update has already applied the scales.
  template <int COUNT>
  DEVICE void scale(Entries (&fragments)[COUNT], const Real* row_scales, const Real* column_scales,
                    bool scaled = false) {
    const Real of_row[2] = {row_scales[Entries::row(0)], row_scales[Entries::row(1)]};
    unscale[0] = reciprocal_of_power(of_row[0]), unscale[1] = reciprocal_of_power(of_row[1]);
    if constexpr (!BY_PIECE) each<COUNT>([&](int q) { fragments[q] = sorted(fragments[q]); });
    if (scaled) return;
#pragma unroll
    for (int q = 0; q < COUNT; ++q) {
      Real of_column[4];
#pragma unroll
      for (int c = 0; c < 4; c += PIECE<Real>) load_piece(of_column + c, column_scales + 16 * q + Entries::column(c));
      each<8>([&](int i) {
        Real& entry = fragments[q].at(i / 4, i % 4);
        entry = entry * of_row[i / 4] * of_column[i % 4];
      });
    }
  }

  DEVICE void store_zeros(int first, int end) const {
#pragma unroll 1
    for (int q = first; q < end; ++q) write(q, Entries{}, false);
  }

  // Writes fragment q of the factor. One that lies `left` of the diagonal cannot reach past the last column.
  DEVICE void store(int q, Entries fragment, bool left) const {
    each<8>([&](int i) { fragment.at(i / 4, i % 4) *= unscale[i / 4]; });
    write(q, BY_PIECE ? fragment : unsorted(fragment), left);
  }

 private:
  // A lane's loads or stores for one fragment, and how far each lies from its first.
  static constexpr int MOVES = BY_PIECE ? Entries::PIECES : 8;
  static DEVICE constexpr int down(int i) { return BY_PIECE ? Entries::row_offset(Entries::half_of_piece(i)) : 2 * i; }
  static DEVICE constexpr int across(int i) { return BY_PIECE ? Entries::column_offset(Entries::c_of_piece(i)) : 0; }

  static DEVICE int own_row() { return BY_PIECE ? Entries::row(0) : lane_index() / 16; }
  static DEVICE int own_column() { return BY_PIECE ? Entries::column(0) : lane_index() % 16; }
  DEVICE int own_offset() const { return own_row() * n + own_column(); }

  DEVICE void write(int q, const Entries& fragment, bool left) const {
#pragma unroll
    for (int i = 0; i < MOVES; ++i) {
      const bool inside = down(i) < rows && (left || 16 * q + across(i) < columns);
      Real* to = output + 16 * q + across(i) + down(i) * n;
      if constexpr (BY_PIECE)
        store_once_if(inside, to, fragment.piece(i));
      else
        store_if(inside, to, fragment.v[i]);
    }
  }

  DEVICE Entries sorted(const Entries& loaded) const {
    Real* cell = sorters[threadIdx.x / 32].cell;
    __syncwarp();
    each<8>([&](int i) { cell[32 * i + lane_index()] = loaded.v[i]; });
    __syncwarp();
    return Entries::read(cell, 16);
  }

  DEVICE Entries unsorted(Entries fragment) const {
    Real* cell = sorters[threadIdx.x / 32].cell;
    __syncwarp();
    fragment.write(cell, 16);
    __syncwarp();
    each<8>([&](int i) { fragment.v[i] = cell[32 * i + lane_index()]; });
    return fragment;
  }
};
