// Blackwell's tcgen05 products, and the tensor memory that holds their sums: 128 lanes by 512 columns of 32 bits for a
// block. An address there is its lane times 2^16 plus its column. Only sm_100a and sm_103a have these instructions.
#pragma once
#include "ptx/barriers.cuh"

// A whole warp takes columns, once in a block's life. Their address appears in shared memory.
DEVICE void allocate_tensor_memory(u32* address, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(shared_address(address)),
               "r"(columns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

// A whole warp must give them back before the block ends.
DEVICE void free_tensor_memory(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory");
}

// A barrier orders two threads' work on tensor memory only if the first fences before it, and the second after it.
DEVICE void fence_tensor_memory_before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
DEVICE void fence_tensor_memory_after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// One thread starts sums = (add ? sums : 0) + left times right transposed, on 16-bit operands in shared memory.
// Products into the same sums run in order.
DEVICE void tensor_memory_mma(u32 sums, u64 left, u64 right, u32 instruction, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }"
               :
               : "r"(sums), "l"(left), "l"(right), "r"(instruction), "r"(u32(add))
               : "memory");
}

// The same with the left operand in tensor memory: a row in each lane, and two numbers in each of 8 columns.
DEVICE void tensor_memory_mma_on_stored(u32 sums, u32 left, u64 right, u32 instruction, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }"
               :
               : "r"(sums), "r"(left), "l"(right), "r"(instruction), "r"(u32(add))
               : "memory");
}

// Makes one arrival once all products that this thread has started are done. It includes the fence before a barrier.
DEVICE void arrive_after_products(PhaseBarrier& barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               :
               : "r"(shared_address(&barrier))
               : "memory");
}

// A whole warp starts to load 16 lanes by 32 columns into d[0..15], in the order in which mma.sync leaves its sums.
// Warp w reaches only the 32 lanes from 32 * (w % 4) on.
DEVICE void load_tensor_memory(float* d, u32 address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, [%16];"
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
                 "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15])
               : "r"(address)
               : "memory");
}

DEVICE void wait_for_tensor_memory_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }

// A whole warp starts to store 16 lanes by 8 columns, from the order in which mma.sync takes its left operand.
DEVICE void store_tensor_memory(u32 address, const uint4& left) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x2.b32 [%0], {%1,%2,%3,%4};"
               :
               : "r"(address), "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w)
               : "memory");
}

DEVICE void wait_for_tensor_memory_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }
