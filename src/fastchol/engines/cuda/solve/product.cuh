// The tile product of tiles.cu, which all eight workers call. It differs from the factorization's in where the left
// operand comes from: it travels as plain numbers and is cut into parts in registers, which spares shared memory and L2
// a third of their traffic.
//
// Compile-time parameters: WARPGROUPS (wgmma) and TENSOR_MEMORY (tcgen05), both for float32.
#pragma once
#include "flow/ring.cuh"
#include "solve/packed.cuh"

// One step: a column of blocks of -T, and the unknowns that it multiplies, or the pivots that will give them.
struct Stage {
  RightOperand column[TILE_STEPS];
  union {
    StoredFragment unknowns[WORKERS];
    Pivots pivots;
  };
};

#if !TENSOR_MEMORY
using ProductRing = Ring<Stage, STAGES>;
using RingCursor = Cursor<ProductRing>;
#endif

#if TENSOR_MEMORY
#include "solve/tensor_memory.cuh"
#elif WARPGROUPS
// The two warpgroups take turns on the tensor cores, so that one adds up its terms while the other multiplies.
template <class Cursor>
DEVICE void accumulate(Entries (&strip)[TILE_STEPS], Cursor& cursor, int steps, int warp) {
  if (steps == 0) return;
  Entries terms[TILE_STEPS] = {};
  LeftOperand left;
  const auto pin_all = [&] {
    each<TILE_STEPS * 8>([&](int i) { pin(terms[i / 8].v[i % 8]); });
    each<3>([&](int part) { pin(left.parts[part]); });
  };
  const bool second = warp >= WORKERS / 2;
#ifndef NO_TURNS
  if (second) barrier_arrive(FIRST_MAY_MULTIPLY, 32 * WORKERS);
#endif
  const Stage* stage = &cursor.take();
  left = left_operand(stage->unknowns[warp].load());
#pragma unroll 1
  for (int step = 1;; ++step) {
    constexpr int PITCH = sizeof(RightOperand) / 2;
    const u32 right = shared_address(stage->column) / 16;
#ifndef NO_TURNS
    barrier_sync(second ? SECOND_MAY_MULTIPLY : FIRST_MAY_MULTIPLY, 32 * WORKERS);
#endif
    pin_all();
    warpgroup_begin();
    for_each_product([&](int mine, int theirs) {
      const u32 part = right + theirs * PITCH / 3 / 16;
      if (mine == 2)
        warpgroup_mma_bfloat16<false, PITCH>(terms[0].v, left.parts[mine], part);
      else
        warpgroup_mma_bfloat16<true, PITCH>(terms[0].v, left.parts[mine], part);
    });
    warpgroup_commit();
#ifndef NO_TURNS
    if (!second || step < steps) barrier_arrive(second ? FIRST_MAY_MULTIPLY : SECOND_MAY_MULTIPLY, 32 * WORKERS);
#endif
    // The next operand is made while the tensor cores work. After the last step, it is made in vain.
    if (step < steps) stage = &cursor.take();
    const LeftOperand next = left_operand(stage->unknowns[warp].load());
    warpgroup_wait<0>();
    pin_all();
    cursor.release(step < steps);
    each<TILE_STEPS>([&](int q) { strip[q] = left.added(strip[q], terms[q]); });
    if (step == steps) return;
    left = next;
  }
}
#else
template <class Cursor>
DEVICE void accumulate(Entries (&strip)[TILE_STEPS], Cursor& cursor, int steps, int warp) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const Stage& stage = cursor.take();
    const LeftOperand left = left_operand(stage.unknowns[warp].load());
    each<TILE_STEPS>([&](int q) { strip[q] = updated(strip[q], left, stage.column[q]); });
    cursor.release();
  }
}
#endif
