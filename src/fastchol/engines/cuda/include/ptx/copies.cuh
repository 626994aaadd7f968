// Asynchronous copies from global to shared memory.
#pragma once
#include "ptx/barriers.cuh"

template <int BYTES>
DEVICE void copy_async(void* to, const void* from) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES)
                 : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Those lanes of a warp for which `issues_copies()` holds call `bulk_copy` any number of times, then `bulk_commit` with
// the sum of the bytes. That makes one arrival on `landed`, whose phase ends when the bytes are there.
#if __CUDA_ARCH__ >= 900
// Orders plain accesses before bulk copies and wgmma. Naming the space avoids a device-wide memory barrier.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

DEVICE bool issues_copies() { return elected(); }

DEVICE void bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&landed))
      : "memory");
}

DEVICE void bulk_commit(u32 bytes, PhaseBarrier& landed) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes)
               : "memory");
}
#else
DEVICE void fence_async_global() {}
DEVICE void fence_async_shared() {}
DEVICE bool elected() { return threadIdx.x % 32 == 0; }
DEVICE bool issues_copies() { return true; }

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
