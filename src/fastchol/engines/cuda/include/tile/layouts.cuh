// How a matrix lies in memory, and how a lane moves its share of a fragment. Each way has MOVES loads or stores of
// WIDTH entries. Move i starts in row `row() + down(i)` and column `column() + across(i)` of the fragment. Between
// `moved` and the fragment's own order, `sorted` and `unsorted` convert.
#pragma once
#include "tile/fragment.cuh"

// By rows. Where they start on 16 bytes, a lane moves its own pieces. Elsewhere it can only move single entries, and
// neighbouring lanes should touch neighbouring addresses, so a fragment is put in order by a trip through shared
// memory.
template <class Real, bool BY_PIECE>
struct ByRows {
  using Entries = Fragment<Real>;
  static constexpr bool COLUMNS = false;
  static constexpr int WIDTH = BY_PIECE ? PIECE<Real> : 1, MOVES = 8 / WIDTH;

  static DEVICE int row() { return BY_PIECE ? Entries::row(0) : lane_index() / 16; }
  static DEVICE int column() { return BY_PIECE ? Entries::column(0) : lane_index() % 16; }
  static DEVICE constexpr int down(int i) { return BY_PIECE ? Entries::row_offset(Entries::half_of_piece(i)) : 2 * i; }
  static DEVICE constexpr int across(int i) { return BY_PIECE ? Entries::column_offset(Entries::c_of_piece(i)) : 0; }

  static DEVICE Real& moved(Entries& fragment, int i, int k) {
    return BY_PIECE ? fragment.at(Entries::half_of_piece(i), Entries::c_of_piece(i) + k) : fragment.v[i];
  }

  static DEVICE Entries sorted(const Entries& loaded, Real* cell) {
    if constexpr (BY_PIECE) return loaded;
    __syncwarp();
    each<8>([&](int i) { cell[32 * i + lane_index()] = loaded.v[i]; });
    __syncwarp();
    return Entries::read(cell, 16);
  }

  static DEVICE Entries unsorted(Entries fragment, Real* cell) {
    if constexpr (BY_PIECE) return fragment;
    __syncwarp();
    fragment.write(cell, 16);
    __syncwarp();
    each<8>([&](int i) { fragment.v[i] = cell[32 * i + lane_index()]; });
    return fragment;
  }
};

// By columns. A lane moves its own entries singly, which for doubles fills whole sectors. For floats in columns that
// start on 16 bytes, two lanes first swap half of theirs, so that each has four adjacent rows of two columns.
template <class Real, bool BY_PIECE>
struct ByColumns {
  using Entries = Fragment<Real>;
  static constexpr bool COLUMNS = true, SWAPS = BY_PIECE && Entries::PERMUTED;
  static constexpr int WIDTH = SWAPS ? 4 : 1, MOVES = 8 / WIDTH;

  static DEVICE int row() { return Entries::row(0) - SWAPS * odd(); }
  static DEVICE int column() { return Entries::column(0) + 2 * SWAPS * odd(); }
  static DEVICE constexpr int down(int i) { return SWAPS ? 0 : Entries::row_offset(i % 2); }
  static DEVICE constexpr int across(int i) { return SWAPS ? i : Entries::column_offset(i / 2); }

  static DEVICE Real& moved(Entries& fragment, int i, int k) {
    return SWAPS ? fragment.at(k / 2, k % 2 * 2 + i) : fragment.at(i % 2, i / 2);
  }

  static DEVICE Entries sorted(Entries fragment, Real*) {
    each<4 * SWAPS>([&](int i) {
      Real &first = fragment.at(i / 2, i % 2), &second = fragment.at(i / 2, 2 + i % 2);
      const Real received = __shfl_xor_sync(ALL_LANES, odd() ? first : second, 4);
      first = odd() ? received : first, second = odd() ? second : received;
    });
    return fragment;
  }

  static DEVICE Entries unsorted(const Entries& fragment, Real* cell) { return sorted(fragment, cell); }

 private:
  static DEVICE int odd() { return lane_index() / 4 % 2; }
};

// How far an entry lies from a matrix's first.
template <bool COLUMNS, class Index>
DEVICE Index place_of(Index row, Index column, Index n) {
  return COLUMNS ? column * n + row : row * n + column;
}
