// The ring of shared-memory stages between a block's loader warp and its eight worker warps, and the tile product that
// reads from it.
#pragma once
#include "side.cuh"

constexpr int WORKERS = 8;
constexpr int DEPTH = 2 / PARTS;  // steps in a stage
constexpr int TALLEST = TALL ? 2 : 1;
static_assert(FAST || !TALL, "full precision needs the registers for its partial sums");

// An unrolled loop over the tiles of a task.
template <int HEIGHT, class Visit>
DEVICE void each(Visit visit) {
#pragma unroll
  for (int h = 0; h < HEIGHT; ++h) visit(h);
}

DEVICE void warp_arrive(PhaseBarrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
  dawdle();
}

// DEPTH steps of the rows of tiles that a task multiplies, or one step of a diagonal tile.
union Stage {
  struct {
    Slab right[DEPTH * PARTS], left[TALLEST][DEPTH * PARTS];
  } slabs;
  StoredSplit blocks[TILE_STEPS + 1];
};

struct Ring {
  Stage stages[STAGES];
  PhaseBarrier filled[STAGES], emptied[STAGES];
};

// Every warp that uses the ring counts stages for itself.
struct Cursor {
  Ring& ring;
  u32 count = 0;

  DEVICE u32 index() const { return count % STAGES; }
  DEVICE u32 lap() const { return count / STAGES % 2; }

  DEVICE Stage& next_empty() {
    ring.emptied[index()].wait(lap() ^ 1);
    return ring.stages[index()];
  }

  DEVICE const Stage& next_filled() {
    ring.filled[index()].wait(lap());
    const Stage& stage = ring.stages[index()];
    ++count;
    return stage;
  }

  // Hands back the stage taken last. Every lane that read it arrives, which is the order that racecheck can follow.
  DEVICE void release() {
    ring.emptied[(count - 1) % STAGES].arrive();
    dawdle();
  }

  // The same for a stage that only wgmma read, `older` stages before the last.
  DEVICE void release_operands(int older = 0) {
    if (lane_index() == 0) ring.emptied[(count - 1 - older) % STAGES].arrive_32_times();
    dawdle();
  }
};

template <int HEIGHT>
DEVICE void pin(Block (&blocks)[HEIGHT][TILE_STEPS]) {
#pragma unroll
  for (int i = 0; i < HEIGHT * TILE_STEPS * 8; ++i) pin(blocks[i / 64][i / 8 % 8].v[i % 8]);
}

// Subtracts `steps` steps of left times right transposed from the workers' strips. On the diagonal, left is right.
template <int HEIGHT>
DEVICE void accumulate(Block (&blocks)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool diagonal, int warp) {
  if (steps == 0) return;
#if WARPGROUPS
  // Operands in units of 16 bytes from the start of a stage.
  constexpr u32 SLAB = sizeof(Slab) / 16, ROW = DEPTH * PARTS * SLAB;
  const u32 left = (diagonal ? 0 : ROW) + warp / 4 * SLAB / 2;
#endif
#if WARPGROUPS && FAST
  pin(blocks);
  int step = 0;
#pragma unroll 1
  do {
    const u32 stage = shared_address(&cursor.next_filled()) / 16;
    warpgroup_begin();
#pragma unroll
    for (int k = 0; k < DEPTH; ++k)
#pragma unroll
      for (int h = 0; h < HEIGHT; ++h)
        warpgroup_mma<true>(blocks[h][0].v, stage + left + h * ROW + k * SLAB, stage + k * SLAB);
    warpgroup_commit();
    warpgroup_wait<1>();
    if (step > 0) cursor.release_operands(1);
  } while ((step += DEPTH) < steps);
  warpgroup_wait<0>();
  pin(blocks);
  cursor.release_operands();
#elif WARPGROUPS
  static_assert(DEPTH == 1, "a longer sum would let the tensor cores' truncation build up");
  Block terms[1][TILE_STEPS] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const u32 stage = shared_address(&cursor.next_filled()) / 16;
    float* sums = terms[0][0].v;
    pin(terms);
    warpgroup_begin();
    if (FOUR_PRODUCTS) warpgroup_mma<false>(sums, stage + left + SLAB, stage + SLAB);
    warpgroup_mma<FOUR_PRODUCTS>(sums, stage + left + SLAB, stage);
    warpgroup_mma<true>(sums, stage + left, stage + SLAB);
    warpgroup_mma<true>(sums, stage + left, stage);
    warpgroup_commit();
    warpgroup_wait<0>();
    pin(terms);
    cursor.release_operands();
#pragma unroll
    for (int q = 0; q < TILE_STEPS; ++q) blocks[0][q] = sum_of(blocks[0][q], terms[0][q]);
  }
#else
  const auto operand = [](const Slab* parts, int strip) {
    return Split{parts[0].load(strip), FAST ? uint4{} : parts[1].load(strip)};
  };
#pragma unroll 1
  for (int step = 0; step < steps; step += DEPTH) {
    const Stage& stage = cursor.next_filled();
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      const Slab* right = stage.slabs.right + k * PARTS;
      Split mine[HEIGHT];
#pragma unroll
      for (int h = 0; h < HEIGHT; ++h)
        mine[h] = opposite(operand(diagonal ? right : stage.slabs.left[h] + k * PARTS, warp));
#pragma unroll
      for (int q = 0; q < TILE_STEPS; ++q) {
        if (!FAST && q == TILE_STEPS / 2 && diagonal && warp < q) break;
        const Split theirs = operand(right, q);
#pragma unroll
        for (int h = 0; h < HEIGHT; ++h) blocks[h][q] = updated<!FAST>(blocks[h][q], mine[h], theirs);
      }
    }
    cursor.release();
  }
#endif
}
