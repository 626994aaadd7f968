// Asynchronous copies from global to shared memory, which a thread awaits group by group.
#pragma once
#include "ptx/copies.cuh"

// Predicated here, since the compiler would branch.
template <int BYTES>
DEVICE void copy_async_if(bool wanted, void* to, const void* from) {
  if constexpr (BYTES == 16)
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16; }" ::"r"(u32(wanted)),
        "r"(shared_address(to)), "l"(from)
        : "memory");
  else
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], %3; }" ::"r"(u32(wanted)),
        "r"(shared_address(to)), "l"(from), "n"(BYTES)
        : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last PENDING.
template <int PENDING>
DEVICE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
