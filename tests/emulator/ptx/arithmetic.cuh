#pragma once
#include "ptx/base.cuh"

template <bool DENORMALS>
float inverse_root(float x) {
  return 1 / std::sqrt(double(!DENORMALS && std::fabs(x) < 0x1p-126f ? 0 : x));
}

struct Halves {
  _Float16 first, second;
};
inline u32 pack_halves(float first, float second) {
  return __builtin_bit_cast(u32, Halves{_Float16(first), _Float16(second)});
}

inline float2 unpack_halves(u32 pair) {
  const Halves halves = __builtin_bit_cast(Halves, pair);
  return {float(halves.first), float(halves.second)};
}

// start + the dot product of eight pairs of fp16, as Hopper's tensor cores form it: the terms are cut off 25 bits below
// the largest one's leading bit, and the sum is rounded toward zero.
inline float tensor_sum(float start, const u32 (&a)[8], const u32 (&b)[8], float sign = 1) {
  float terms[17] = {start}, largest = 0;
  for (int k = 0; k < 8; ++k) {
    const float2 x = unpack_halves(a[k]), y = unpack_halves(b[k]);
    terms[1 + 2 * k] = sign * x.x * y.x, terms[2 + 2 * k] = sign * x.y * y.y;
  }
  for (float term : terms) largest = std::max(largest, std::fabs(term));
  const double unit = std::max<double>(__uint_as_float(__float_as_uint(largest) & 0x7f800000), 0x1p-126) * 0x1p-25;
  double sum = 0, per_unit = 1 / unit;
  for (float term : terms) sum += std::trunc(term * per_unit);
  return __builtin_bit_cast(double, __builtin_bit_cast(u64, sum * unit) & ~0x1fffffffull);
}

inline void mma(float* d, const uint4& a, u32 b0, u32 b1) {
  struct Operands {
    u32 a[4], b[2];
  };
  const auto of = machine::exchange(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    u32 row[8], column[8];
    for (int k = 0; k < 8; ++k)
      row[k] = of(4 * g + k % 4).a[k / 4 * 2 + i / 2], column[k] = of(8 * t + i % 2 * 4 + k % 4).b[k / 4];
    d[i] = tensor_sum(d[i], row, column);
  }
}
