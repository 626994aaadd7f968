// Every line of inline PTX, behind plain functions. The tests swap this one file for a CPU emulation of it.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__

template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// Keeps the compiler from moving the value's definition or its uses across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// In a debug build with DELAYS, holds a warp up now and then, so that races show.
DEVICE void dawdle() {
#ifdef DELAYS
  const u32 noise = __shfl_sync(0xffffffff, u32(clock()) * 2654435761u, 0) >> 16;
  if (noise % 8 == 0) __nanosleep(noise / 16);
#endif
}

// ---- Arithmetic

// Without DENORMALS this is one instruction, and a denormal argument counts as zero.
template <bool DENORMALS>
DEVICE float inverse_root(float x) {
  float y;
  if constexpr (DENORMALS) asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  else asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE u32 pack_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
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

// Four 8x8 fp16 matrices; each lane names one 16-byte row.
DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// ---- Global memory that is touched once. Predicated here, since the compiler would branch.

DEVICE void store_once_if(bool wanted, float* to, const float4& four) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.v4.f32 [%1], {%2,%3,%4,%5}; }" ::"r"(u32(wanted)),
               "l"(to), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
}

DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.f32 [%1], %2; }" ::"r"(u32(wanted)), "l"(to), "f"(value));
}

// ---- Warpgroup products (sm_90a only)

DEVICE void warpgroup_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The operand at a shared address, counted in 16 bytes: unswizzled 8x8 core matrices, 128 bytes apart along the depth
// and 256 along the rows.
DEVICE u64 operand_descriptor(u32 sixteens) { return u64(sixteens + (8u << 16)) | u64(16) << 32; }

#define EIGHT(d, i)                                                                                           \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])

// d[0..63] = (ADD ? d : 0) - left (64x16) times right (128x16) transposed, both in shared memory.
template <bool ADD>
DEVICE void warpgroup_mma(float* d, u32 left, u32 right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
      "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, %66, -1, 1, 0, 0;"
      : EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)
      : "l"(operand_descriptor(left)), "l"(operand_descriptor(right)), "n"(int(ADD)));
}

// Sets the registers of each thread in a warpgroup. Elsewhere than on sm_90a and sm_100a, they stay as launched.
template <int COUNT, bool MORE>
DEVICE void set_registers() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(__CUDA_ARCH_FEAT_SM100_ALL)
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

// ---- Barriers inside a block

DEVICE void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

struct PhaseBarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("{ .reg .b64 s; mbarrier.arrive.shared.b64 s, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  // Counts for a whole warp.
  DEVICE void arrive_32_times() {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], 32;" ::"r"(shared_address(this)) : "memory");
#endif
  }

  DEVICE bool passed(u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }

  DEVICE void wait(u32 parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
#else
    while (!passed(parity)) __nanosleep(20);
#endif
  }
};

// ---- Flags between blocks

DEVICE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void raise_release(u32* flag, u32 value) {
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Data that another block may be reading or writing at this moment.
DEVICE u32 load_relaxed(const u32* from) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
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

// ---- Asynchronous copies from global to shared memory

template <int BYTES>
DEVICE void copy_async(void* to, const void* from) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES)
                 : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A whole warp calls `bulk_copy` any number of times, then `bulk_commit` with the sum of the bytes. That makes one
// arrival on `landed`, whose phase ends when the bytes are there.
#if __CUDA_ARCH__ >= 900
// Orders plain accesses before bulk copies and wgmma. Naming the space avoids a device-wide memory barrier.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

DEVICE void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier& landed) {
  if (elected())
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&landed))
                 : "memory");
}

DEVICE void bulk_commit(u32 bytes, PhaseBarrier& landed) {
  if (elected())
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes)
                 : "memory");
}
#else
DEVICE void fence_async_global() {}
DEVICE void fence_async_shared() {}

DEVICE void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier&) {
  for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 512)
    copy_async<16>(static_cast<char*>(to) + at, static_cast<const char*>(from) + at);
}

DEVICE void bulk_commit(u32, PhaseBarrier& landed) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
  __syncwarp();
  if (threadIdx.x % 32 == 0) landed.arrive();
}
#endif
