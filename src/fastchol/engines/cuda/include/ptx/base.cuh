// All inline PTX lies in this folder, behind plain functions. The tests swap each file for a CPU emulation of it.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
#define DEVICE __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a lambda too large to be so unasked
#define RARELY_CALLED __device__ __noinline__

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

// Holds the warp up for a moment in one call of eight.
DEVICE void pause_at_random() {
  const u32 noise = __shfl_sync(0xffffffff, u32(clock()) * 2654435761u, 0) >> 16;
  if (noise % 8 == 0) __nanosleep(noise / 16);
}

// Sets the registers of each thread in a warpgroup. Except on sm_90a, sm_100a and sm_103a, they stay as launched.
template <int COUNT, bool MORE>
DEVICE void set_registers() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL)
  if constexpr (MORE)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}
