// The tile product of tiles.cu by Blackwell's tcgen05, for float32. The workers cut a step's unknowns into parts and
// put those in tensor memory, beside the buffer for that step's sums. The issuer multiplies them with the stage's
// column of fragments, while the workers add up the step before. The plan packs no narrow tiles for it.
#pragma once
#include "product/sums.cuh"

constexpr int PART_COLUMNS = 8;  // 16 numbers, two to a column

struct ProductRing : Ring<Stage, STAGES> {
  SumBuffers<2, 2 * TILE> sums;  // a buffer's left operand starts at its column TILE
  PhaseBarrier supplied[2];

  DEVICE void init(int warp) {
    if (lane_index() == 0 && warp < 2) supplied[warp].init(WORKERS);
    Ring::init(warp), sums.init(warp);
  }
};

struct RingCursor : Cursor<ProductRing> {
  SumCursor<decltype(ProductRing::sums)> sums;

  DEVICE RingCursor(ProductRing& ring) : Cursor{ring}, sums{ring.sums} {}
};

// `warp` must be the warp's `reachable_strip`.
DEVICE void accumulate(Fragments& strip, RingCursor& cursor, const PackedTile*, int count, int warp) {
  const int steps = TILE_STEPS * count;
  if (steps == 0) return;
  // The products that last read this room are done, since the warp has drained their sums.
  const auto supply = [&](u32 ahead) {
    const LeftOperand left = left_operand(cursor.take().unknowns[warp].load());
    const u32 room = cursor.sums.address(ahead) + (16 * warp << 16) + TILE;
    fence_tensor_memory_after_barrier();
    each<3>([&](int part) { store_tensor_memory(room + PART_COLUMNS * part, left.parts[part]); });
    wait_for_tensor_memory_stores();
    fence_tensor_memory_before_barrier();
    warp_arrive(cursor.ring.supplied[(cursor.sums.count + ahead) % 2]);
    return left;
  };
  LeftOperand next = supply(0);
  int step = 0;
  in_laps<TILE_STEPS * TILES_IN_A_LAP, true>(strip, steps, [&] {
    const LeftOperand left = next;
    if (++step < steps) next = supply(1);
    cursor.sums.drain<1>(warp, [&](int, int q, const Entries& terms) { strip[q] = left.added(strip[q], terms); });
    cursor.release(step < steps);
  });
}

// The issuer's side of `accumulate`. It passes over the `own_steps` stages that follow, which are the workers' alone.
DEVICE void issue(RingCursor& cursor, int steps, int own_steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    cursor.ring.supplied[cursor.sums.count % 2].wait(cursor.sums.count / 2 % 2);
    const u32 right = place_of(cursor.take().column), sums = cursor.sums.claim();
    if (elected())
      for_each_product([&](int mine, int theirs) {
        constexpr u32 PITCH = sizeof(RightOperand) / 2;
        tensor_memory_mma_on_stored(sums, sums + TILE + PART_COLUMNS * mine,
                                    shared_descriptor(right + theirs * PITCH / 3 / 16, PITCH),
                                    instruction_descriptor(BFLOAT16), mine != 2);
      });
    cursor.sums.hand_over();
  }
  cursor.place.skip(own_steps);
}
