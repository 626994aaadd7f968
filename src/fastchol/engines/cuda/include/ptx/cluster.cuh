// Clusters of two blocks, which run at the same time and can write to each other's shared memory. From Hopper on.
#pragma once
#include "ptx/barriers.cuh"

#define IN_PAIRS __cluster_dims__(2)

// Every thread of both blocks calls the first once it has set up its share of the barriers, and then the second.
DEVICE void arrive_in_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void wait_in_pair() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Makes one arrival. The phase ends when so many bytes have been sent too.
DEVICE void expect_bytes(PhaseBarrier& landed, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&landed)), "r"(bytes)
               : "memory");
}

// From the first block to the second, at the places that these have in the first. The sender does not wait.
DEVICE void send(uint4& to, const uint4& v, PhaseBarrier& landed) {
  asm volatile(
      "{ .reg .u32 to, landed; mapa.shared::cluster.u32 to, %0, 1; mapa.shared::cluster.u32 landed, %1, 1;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%2,%3,%4,%5}, [landed]; }" ::"r"(
          shared_address(&to)),
      "r"(shared_address(&landed)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}
