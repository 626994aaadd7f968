// The products of four warps together whose left operand is in registers, which only sm_90a has.
#pragma once
#include "ptx/warpgroup.cuh"

// Keeps the compiler from moving the registers' definitions or uses across this point.
DEVICE void pin(uint4& words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)::"memory");
}

#define SUMS_TO_32                                                                         \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_TO_64                                                                    \
  SUMS_TO_32                                                                          \
      ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50," \
      "%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define THIRTY_TWO(d, i) EIGHT(d, i), EIGHT(d, i + 8), EIGHT(d, i + 16), EIGHT(d, i + 24)
#define OPERANDS "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(descriptor), "n"(int(ADD)), "n"(SIGN)

// d[0..ROWS / 2 - 1] = (ADD ? d : 0) + SIGN left (64x16) times right (ROWS x 16) transposed, in bfloat16 or else fp16.
//
// `right` is a shared address counted in 16 bytes. Its 8x8 core matrices are 128 bytes apart along the depth, and
// PITCH bytes along the rows.
template <bool BFLOAT, int ROWS, int PITCH, bool ADD, int SIGN = 1>
DEVICE void warpgroup_mma_from_registers(float* d, const uint4& left, u32 right) {
  static_assert(ROWS == 128 || (ROWS == 64 && BFLOAT));
  const u64 descriptor = u64(right + (8u << 16)) | u64(PITCH / 16) << 32;
  if constexpr (ROWS == 64)
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" SUMS_TO_32
                 "}, {%32,%33,%34,%35}, %36, %37, %38, 1, 0;"
                 : THIRTY_TWO(d, 0)
                 : OPERANDS);
  else if constexpr (BFLOAT)
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SUMS_TO_64
                 "}, {%64,%65,%66,%67}, %68, %69, %70, 1, 0;"
                 : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32)
                 : OPERANDS);
  else
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" SUMS_TO_64
                 "}, {%64,%65,%66,%67}, %68, %69, %70, 1, 0;"
                 : THIRTY_TWO(d, 0), THIRTY_TWO(d, 32)
                 : OPERANDS);
}

#undef SUMS_TO_32
#undef SUMS_TO_64
#undef THIRTY_TWO
#undef OPERANDS
