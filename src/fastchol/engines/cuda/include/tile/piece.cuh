// A piece is 16 bytes of adjacent entries: the most that a lane moves in one instruction.
#pragma once
#include "warps.cuh"

template <class Real>
constexpr int PIECE = 16 / sizeof(Real);  // entries

template <class Real>
using Piece = Either<sizeof(Real) == 4, float4, double2>;

template <class Real>
DEVICE Piece<Real>& piece_at(Real* where) {
  return *reinterpret_cast<Piece<Real>*>(where);
}

template <class Real>
DEVICE const Piece<Real>& piece_at(const Real* where) {
  return *reinterpret_cast<const Piece<Real>*>(where);
}

// The piece whose entries are `entry(0)`, `entry(1)` and so on.
template <class Real, class Entry>
DEVICE Piece<Real> piece_of(Entry entry) {
  if constexpr (PIECE<Real> == 4)
    return {entry(0), entry(1), entry(2), entry(3)};
  else
    return {entry(0), entry(1)};
}

DEVICE float entry_of(const float4& piece, int i) {
  return i == 0 ? piece.x : i == 1 ? piece.y : i == 2 ? piece.z : piece.w;
}
DEVICE double entry_of(const double2& piece, int i) { return i == 0 ? piece.x : piece.y; }

// From memory into adjacent registers.
template <class Real>
DEVICE void load_piece(Real* to, const Real* from) {
  const Piece<Real> piece = piece_at(from);
  each<PIECE<Real>>([&](int i) { to[i] = entry_of(piece, i); });
}
