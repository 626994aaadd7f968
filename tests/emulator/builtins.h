// The CUDA types and built-in functions that the kernels use.
#pragma once
#include <cmath>
#include <type_traits>

#include "machine.h"

#define __global__
#define __launch_bounds__(...)

using std::fabs, std::fma, std::max, std::min;

struct float2 {
  float x, y;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __double2hiint(double x) { return __builtin_bit_cast(long long, x) >> 32; }
inline int __double2loint(double x) { return __builtin_bit_cast(long long, x); }
inline double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, uint64_t(high) << 32 | low);
}
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

template <class T>
T* aligned(T* pointer, size_t bytes = sizeof(T)) {
  machine::require(reinterpret_cast<uintptr_t>(pointer) % bytes == 0, "misaligned address");
  return pointer;
}

template <class T>
T __ldg(const T* from) {
  return *aligned(from);
}
template <class T>
T __ldcs(const T* from) {
  return *aligned(from);
}
template <class Word>
Word atomicAdd(Word* word, std::type_identity_t<Word> by) {
  return (*word += by) - by;
}
inline void atomicOr(unsigned long long* word, unsigned long long bits) { *word |= bits; }
inline void atomicAnd(unsigned long long* word, unsigned long long bits) { *word &= bits; }
inline unsigned atomicExch(unsigned* word, unsigned value) { return std::swap(*word, value), value; }
inline int atomicCAS(int* word, int expected, int value) { return *word == expected ? *word = value, expected : *word; }
inline void atomicMin(int* word, int value) { *word = min(*word, value); }
inline void __threadfence() {}
inline void __syncwarp() { machine::exchange(0); }
inline void __syncthreads() { machine::meet(0, 32 * machine::block->warps.size(), true); }

template <class T>
T __shfl_sync(unsigned, T value, int from, int width = 32) {
  return machine::exchange(value)(threadIdx.x % 32 / width * width + from % width);
}

inline unsigned __reduce_min_sync(unsigned, unsigned value) {
  const auto values = machine::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = std::min(value, values(lane));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int bits) {
  return machine::exchange(value)(threadIdx.x % 32 ^ bits);
}

inline unsigned __reduce_max_sync(unsigned lanes, unsigned value) { return ~__reduce_min_sync(lanes, ~value); }

inline bool __any_sync(unsigned, bool value) {
  const auto votes = machine::exchange(value);
  for (int lane = 0; lane < 32; ++lane)
    if (votes(lane)) return true;
  return false;
}

inline unsigned __ballot_sync(unsigned, bool value) {
  const auto votes = machine::exchange(value);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(votes(lane)) << lane;
  return mask;
}

inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const auto values = machine::exchange(value);
  unsigned sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += values(lane);
  return sum;
}
