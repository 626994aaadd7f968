// bfloat16 numbers, which have float32's range, and their products on the tensor cores.
#pragma once
#include "ptx/warpgroup.cuh"

DEVICE u32 pack_bfloat16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// d[0..3] += a (16x16) times b (16x8).
DEVICE void mma_bfloat16(float* d, const uint4& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Keeps the compiler from moving the registers' definitions or uses across this point.
DEVICE void pin(uint4& words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)::"memory");
}

// d[0..63] = (ADD ? d : 0) + left (64x16, in registers) times right (128x16) transposed. sm_90a only.
//
// `right` is a shared address counted in 16 bytes. Its 8x8 core matrices are 128 bytes apart along the depth, and
// PITCH bytes along the rows.
template <bool ADD, int PITCH>
DEVICE void warpgroup_mma_bfloat16(float* d, const uint4& left, u32 right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
      "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, %69, 1, 1, 0;"
      : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(u64(right + (8u << 16)) | u64(PITCH / 16) << 32),
        "n"(int(ADD)));
}
