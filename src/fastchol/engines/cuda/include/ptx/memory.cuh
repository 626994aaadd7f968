// Loads and stores that plain C++ cannot express.
#pragma once
#include "ptx/base.cuh"

// ---- Shared memory that a bulk copy may overwrite later. The emulator checks these reads for their proxy fence.

DEVICE uint4 load_shared(const uint4* from) { return *from; }

// Four 8x8 fp16 matrices; each lane names one 16-byte row.
DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// ---- Loads of what is read once. The rest of the line, which a later load wants, comes to L2 with it.

DEVICE float4 load_once(const float4* from) {
  float4 v;
  asm volatile("ld.global.cs.L2::128B.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

DEVICE double2 load_once(const double2* from) { return __ldcs(from); }

// ---- Stores that are predicated here, since the compiler would branch. Those made `once` leave the caches first.

DEVICE void store_once_if(bool wanted, float* to, const float4& four) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.v4.f32 [%1], {%2,%3,%4,%5}; }" ::"r"(u32(wanted)),
               "l"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
}

DEVICE void store_once_if(bool wanted, double* to, const double2& two) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.v2.f64 [%1], {%2,%3}; }" ::"r"(u32(wanted)),
               "l"(to), "d"(two.x), "d"(two.y));
}

DEVICE void store_if(bool wanted, float* to, const float4& four) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.f32 [%1], {%2,%3,%4,%5}; }" ::"r"(u32(wanted)),
               "l"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
}

DEVICE void store_if(bool wanted, double* to, const double2& two) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f64 [%1], {%2,%3}; }" ::"r"(u32(wanted)), "l"(to),
               "d"(two.x), "d"(two.y));
}

DEVICE void store_if(bool wanted, double* to, double value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.f64 [%1], %2; }" ::"r"(u32(wanted)), "l"(to), "d"(value));
}

DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.f32 [%1], %2; }" ::"r"(u32(wanted)), "l"(to), "f"(value));
}

// ---- Flags between blocks

DEVICE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void raise_release(u32* flag, u32 value) {
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Returns the word as it was.
DEVICE u64 add_release(u64* word, u64 value) {
  asm volatile("atom.release.gpu.global.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(word) : "memory");
  return value;
}

// Data that another block may be reading or writing at this moment.
DEVICE u32 load_relaxed(const u32* from) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

DEVICE u64 load_relaxed(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE uint4 load_relaxed(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

DEVICE void store_relaxed(u32* to, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

DEVICE void store_relaxed(uint4* to, const uint4& v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// ---- Data that nobody will read again

constexpr int L2_LINE = 128;

// L2 may drop this line without writing it back, which leaves its contents undefined.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }
