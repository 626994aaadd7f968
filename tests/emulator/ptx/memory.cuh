#pragma once
#include "ptx/base.cuh"

inline uint4 load_shared(const uint4* from) { return machine::note_read(aligned(from)), *from; }

inline uint4 load_matrices(const void* row) {
  machine::note_read(row);
  const auto rows = machine::exchange(static_cast<const u32*>(aligned(row, 16)));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return {rows(g)[t], rows(8 + g)[t], rows(16 + g)[t], rows(24 + g)[t]};
}

template <class Piece>
Piece load_once(const Piece* from) {
  return *aligned(from);
}

template <class Real, class Piece>
void store_once_if(bool wanted, Real* to, const Piece& piece) {
  if (wanted) *aligned(reinterpret_cast<Piece*>(to)) = piece;
}

template <class Real>
void store_if(bool wanted, Real* to, std::type_identity_t<Real> value) {
  if (wanted) *to = value;
}

inline void store_if(bool wanted, float* to, const float4& four) { store_once_if(wanted, to, four); }
inline void store_if(bool wanted, double* to, const double2& two) { store_once_if(wanted, to, two); }

template <class T>
T load_relaxed(const T* from) {
  return *aligned(from);
}
template <class T>
void store_relaxed(T* to, const T& value) {
  *aligned(to) = value;
}
inline u64 add_release(u64* word, u64 value) { return atomicAdd(word, value); }
inline u32 load_acquire(const u32* flag) { return *flag; }
inline void raise_release(u32* flag, u32 value) { machine::yield(), *flag = std::max(*flag, value); }

constexpr int L2_LINE = 128;
inline void discard_line(void* line) { memset(line, 0xff, L2_LINE); }
