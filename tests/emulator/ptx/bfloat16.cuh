#pragma once
#include <array>

#include "ptx/arithmetic.cuh"

inline u32 pack_bfloat16(float first, float second) {
  const auto rounded = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(first) | rounded(second) << 16;
}

// `tensor_sum` for eight pairs of bfloat16, whose products need the range of a double.
inline float bfloat16_sum(float start, const u32* a, const u32* b) {
  double terms[17] = {start}, largest = 0x1p-300, sum = 0;
  for (int k = 0; k < 8; ++k) {
    terms[1 + 2 * k] = double(__uint_as_float(a[k] << 16)) * __uint_as_float(b[k] << 16);
    terms[2 + 2 * k] = double(__uint_as_float(a[k] & 0xffff0000)) * __uint_as_float(b[k] & 0xffff0000);
  }
  for (double term : terms) largest = std::max(largest, std::fabs(term));
  const double unit = __builtin_bit_cast(double, __builtin_bit_cast(u64, largest) & 0x7ffull << 52) * 0x1p-25;
  const double per_unit = 1 / unit;
  for (double term : terms) sum += std::trunc(term * per_unit);
  return __builtin_bit_cast(double, __builtin_bit_cast(u64, sum * unit) & ~0x1fffffffull);
}

// This lane's two rows of a left operand, from all lanes' registers.
template <class Registers>
void gather_rows(u32 (&rows)[2][8], Registers of) {
  for (int i = 0; i < 16; ++i) rows[i / 8][i % 8] = of(threadIdx.x % 32 / 4 * 4 + i % 4)[i % 8 / 4 * 2 + i / 8];
}

inline void mma_bfloat16(float* d, const uint4& a, u32 b0, u32 b1) {
  const auto of = machine::exchange(std::array<u32, 6>{a.x, a.y, a.z, a.w, b0, b1});
  u32 rows[2][8], columns[2][8];
  gather_rows(rows, of);
  for (int i = 0; i < 16; ++i) columns[i / 8][i % 8] = of(threadIdx.x % 4 * 8 + i / 8 * 4 + i % 4)[4 + i % 8 / 4];
  for (int i = 0; i < 4; ++i) d[i] = bfloat16_sum(d[i], rows[i / 2], columns[i % 2]);
}
