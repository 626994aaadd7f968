// Roots, fp16 conversions, and the tensor-core products of one warp.
#pragma once
#include "ptx/base.cuh"

// Without DENORMALS this is one instruction, and a denormal argument counts as zero.
template <bool DENORMALS>
DEVICE float inverse_root(float x) {
  float y;
  if constexpr (DENORMALS)
    asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  else
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Right to about 20 bits. A denormal argument counts as zero.
DEVICE double rough_inverse_root(double x) {
  double y;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
  return y;
}

DEVICE u32 pack_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// a * b + c, in each half.
DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// From sm_89 on. Rounds to nearest, and gives 448 for anything larger.
DEVICE u32 pack_e4m3(float first, float second, float third, float fourth) {
  u32 four;
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
      " mov.b32 %0, {a, b}; }"
      : "=r"(four)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return four;
}

DEVICE float2 unpack_halves(u32 pair) {
  float2 values;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

// d[0..3] += a (16x16) times b (16x8).
DEVICE void mma(float* d, const uint4& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same with sums in fp16: `upper` is the pair in d[0] and d[1].
DEVICE void mma_in_halves(u32& upper, u32& lower, const uint4& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(upper), "+r"(lower)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
