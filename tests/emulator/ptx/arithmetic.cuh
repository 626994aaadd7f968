#pragma once
#include "ptx/base.cuh"

template <bool DENORMALS>
float inverse_root(float x) {
  return 1 / std::sqrt(double(!DENORMALS && std::fabs(x) < 0x1p-126f ? 0 : x));
}

inline double rough_inverse_root(double x) {
  const auto upper_word = [](double value) { return __hiloint2double(__double2hiint(value), 0); };
  return upper_word(1 / std::sqrt(std::fabs(x) < 0x1p-1022 ? 0 : upper_word(x)));
}

struct Halves {
  _Float16 first, second;
};
inline u32 pack_halves(float first, float second) {
  return __builtin_bit_cast(u32, Halves{_Float16(first), _Float16(second)});
}

// Three bits of mantissa, denormals in steps of 2^-9, ties to even, and no infinity.
inline u32 pack_e4m3(float first, float second, float third, float fourth) {
  const auto byte = [](float x) -> u32 {
    if (x != x) return 0x7f;
    const float size = std::min(std::fabs(x), 448.f);
    const int exponent = std::ilogb(std::max(size, 0x1p-6f));
    return std::signbit(x) << 7 | 8 * (exponent + 6) + int(std::nearbyint(std::ldexp(size, 3 - exponent)));
  };
  return byte(first) | byte(second) << 8 | byte(third) << 16 | byte(fourth) << 24;
}

inline float2 unpack_halves(u32 pair) {
  const Halves halves = __builtin_bit_cast(Halves, pair);
  return {float(halves.first), float(halves.second)};
}

inline u32 fma_halves(u32 a, u32 b, u32 c) {
  const float2 x = unpack_halves(a), y = unpack_halves(b), z = unpack_halves(c);
  return __builtin_bit_cast(u32, Halves{_Float16(double(x.x) * y.x + z.x), _Float16(double(x.y) * y.y + z.y)});
}

using EightFloats = float __attribute__((vector_size(32)));
using EightInts = int __attribute__((vector_size(32)));

inline EightFloats widen_eight(const u32* pairs) {
#ifdef __F16C__
  short __attribute__((vector_size(16))) halves;
  memcpy(&halves, pairs, 16);
  return __builtin_ia32_vcvtph2ps256(halves);
#else
  _Float16 __attribute__((vector_size(16))) halves;
  memcpy(&halves, pairs, 16);
  return __builtin_convertvector(halves, EightFloats);
#endif
}

// start + the dot product of eight pairs of fp16, as Hopper's tensor cores form it. A product's exponent is the sum of
// its factors'. The terms are cut off 25 bits below the largest exponent, and the sum is rounded toward zero.
inline float tensor_sum(float start, const u32 (&a)[8], const u32 (&b)[8], float sign = 1) {
  const auto power = [](EightFloats x) {
    const auto leading = EightFloats(EightInts(x) & 0x7f800000);
    return x == 0 || leading >= 0x1p-14f ? leading : 0x1p-14f;
  };
  EightFloats terms[2], powers = {};
  for (int i = 0; i < 2; ++i) {
    const EightFloats x = widen_eight(a + 4 * i), y = widen_eight(b + 4 * i), both = power(x) * power(y);
    terms[i] = sign * x * y, powers = both > powers ? both : powers;
  }
  const EightFloats pairs = terms[0] + terms[1];
  float largest = std::max(__uint_as_float(__float_as_uint(start) & 0x7f800000), 0x1p-100f), rough = start;
  for (int k = 0; k < 8; ++k) largest = std::max(largest, powers[k]), rough += pairs[k];
  if (!std::isfinite(rough)) return rough;
  const float per_unit = 0x1p25f / largest;
  const EightInts units =
      __builtin_convertvector(terms[0] * per_unit, EightInts) + __builtin_convertvector(terms[1] * per_unit, EightInts);
  long sum = start * per_unit;
  for (int k = 0; k < 8; ++k) sum += units[k];
  return __builtin_bit_cast(double, __builtin_bit_cast(u64, sum / double(per_unit)) & ~0x1fffffffull);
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

inline void mma_in_halves(u32& upper, u32& lower, const uint4& a, u32 b0, u32 b1) {
  const float2 first = unpack_halves(upper), second = unpack_halves(lower);
  float d[4] = {first.x, first.y, second.x, second.y};
  mma(d, a, b0, b1);
  upper = pack_halves(d[0], d[1]), lower = pack_halves(d[2], d[3]);
}
