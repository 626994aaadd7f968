// A warp's 16 rows of a View, between global memory and fragments.
#pragma once
#include "solve/operands.cuh"

struct Window {
  Real* first;      // this lane's first entry
  int across, gap;  // strides: to the next column, and to the lane's second row
  int room[2];      // entries of each row from there to its end
  int diagonal;     // the fragment in which rows end with the diagonal, or -1
  bool quads;       // whether a lane's four columns move at once

  // The lane's rows are `row` and `row + step`, among `rows`. They end at column n, or if `lower` with the diagonal.
  DEVICE Window(const View& view, i64 matrix, i64 row, int step, i64 rows, int left, int n, bool lower)
      : across(view.across), gap(step * view.down), diagonal(lower ? (int(row) - left) >> 4 : -1) {
    const int column = left + first_column();
    first = view.at(matrix, row, column);
#pragma unroll
    for (int half = 0; half < 2; ++half, row += step) room[half] = row < rows ? (lower ? int(row) + 1 : n) - column : 0;
    const u32 misaligned = u32(reinterpret_cast<u64>(view.origin + (across < 0))) % 16 | (u32(view.down) | n) % 4;
    quads = (misaligned | (across + 1) & ~2) == 0;  // `across` is 1 or -1
  }

  // Entries past the end of a row become zeros.
  template <int COUNT>
  DEVICE void load(Entries (&fragments)[COUNT]) const {
    if (!quads) {
      const Real* from = first;
#pragma unroll
      for (int q = 0; q < COUNT; ++q, from += 12ll * across)
#pragma unroll
        for (int c = 0; c < 4; ++c, from += across)
#pragma unroll
          for (int half = 0; half < 2; ++half)
            fragments[q].at(half, c) = 16 * q + c < room[half] ? from[half * gap] : 0;
    } else if (across > 0) {
      load_quads<1>(fragments);
    } else {
      load_quads<-1>(fragments);
    }
  }

  DEVICE void store(int q, const Entries& fragment) const {
    Real* to = first + i64(16 * q) * across;
    if (!quads || q == diagonal) {
#pragma unroll
      for (int c = 0; c < 4; ++c, to += across)
        each<2>([&](int half) { store_if(16 * q + c < room[half], to + half * gap, fragment.at(half, c)); });
    } else if (across > 0) {
      store_quads<1>(to, q, fragment);
    } else {
      store_quads<-1>(to - 3, q, fragment);
    }
  }

 private:
  template <int WAY>
  DEVICE void store_quads(Real* to, int q, const Entries& fragment) const {
    each<Entries::PIECES>([&](int i) {
      const int half = Entries::half_of_piece(i), c = Entries::c_of_piece(i);
      store_once_if(16 * q < room[half], to + half * gap + c,
                    piece_of<Real>([&](int k) { return fragment.at(half, WAY > 0 ? c + k : 3 - c - k); }));
    });
  }

  template <int WAY, int COUNT>
  DEVICE void load_quads(Entries (&fragments)[COUNT]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Quad* from = reinterpret_cast<const Quad*>(first + half * gap - (WAY < 0 ? 3 : 0));
      const int count = room[half];
#pragma unroll
      for (int q = 0; q < COUNT; ++q) {
        const Quad quad = 16 * q < count ? from[4 * WAY * q] : Quad{};
#pragma unroll
        for (int c = 0; c < 4; ++c) fragments[q].at(half, c) = 16 * q + c < count ? quad.v[WAY > 0 ? c : 3 - c] : 0;
      }
    }
  }
};
