// The tile product by Blackwell's tcgen05, for fp16 parts. The issuer multiplies straight from shared memory into
// tensor memory (sums.cuh), and the workers only subtract the sums.
//
// The slabs have a ring of their own, which the issuer alone empties. So the next task's products run while the workers
// still solve this one with what the other ring brings them, and while they load their next tile.
#pragma once
#include "numerics/split.cuh"
#include "product/slabs.cuh"
#include "product/sums.cuh"

// Stands in for a block's one ring. SlabRing's stages have their operands as `slabs`.
template <class SlabRing, class WorkerRing, int TALLEST>
struct IssuedRings {
  alignas(128) SlabRing for_issuer;
  alignas(128) WorkerRing for_workers;
  SumBuffers<TENSOR_MEMORY_COLUMNS / (TALLEST * TILE), TALLEST * TILE> sums;

  DEVICE void init(int warp) {
    static_assert(SlabRing::LENGTH <= WORKERS + HELPERS);
    if (lane_index() == 0 && warp < SlabRing::LENGTH) for_issuer.filled[warp].init(1), for_issuer.emptied[warp].init(1);
    for_workers.init(warp), sums.init(warp);
  }
};

// By itself it is the cursor of the workers' ring.
template <class SlabRing, class WorkerRing, int TALLEST>
struct Cursor<IssuedRings<SlabRing, WorkerRing, TALLEST>> : Cursor<WorkerRing> {
  using Rings = IssuedRings<SlabRing, WorkerRing, TALLEST>;

  Cursor<SlabRing> slabs;
  SumCursor<decltype(Rings::sums)> sums;

  DEVICE Cursor(Rings& rings) : Cursor<WorkerRing>{rings.for_workers}, slabs{rings.for_issuer}, sums{rings.sums} {}

  template <u32 DEPTH, class Copy>
  DEVICE void fill_slabs(Watch& watch, u32 step, u32 end, Copy copy) {
    slabs.template fill<DEPTH>(watch, step, end, copy);
  }

  // The issuer's elected lane hands back the stage taken last, as soon as the tensor cores have read it.
  DEVICE void release_slabs() { arrive_after_products(slabs.ring.emptied[slabs.place.before(1)]); }

  // The issuer's last act. No arrival may be left under way when the block ends.
  DEVICE void close() {
    for (int i = 0; i < SlabRing::LENGTH; ++i, slabs.place.next())
      slabs.ring.emptied[slabs.place.index].wait(slabs.place.lap ^ 1);
    sums.close();
  }
};

template <class Numerics>
struct TensorMemoryProduct {
  static constexpr bool OPERANDS_IN_REGISTERS = false;

  // `strip` must be the warp's `reachable_strip`.
  template <int HEIGHT, class Cursor>
  static DEVICE void subtract(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool, int strip) {
    for_steps<Numerics>(strips[0], steps, steps_in_a_sum(steps), [&] {
      cursor.sums.template drain<HEIGHT>(
          strip, [&](int h, int q, const Floats& sums) { strips[h][q] = strips[h][q] + sums * -1.f; });
    });
  }

  // The issuer's side of `subtract`.
  template <class Cursor>
  static DEVICE void issue(Cursor& cursor, int steps, bool symmetric, int height) {
#pragma unroll 1
    for (int step = 0; step < steps;) {
      const u32 sums = cursor.sums.claim();
#pragma unroll 1
      for (const int first = step; step < first + steps_in_a_sum(steps); step += DEPTH) {
        const u32 right = place_of(&cursor.slabs.take().slabs), left = symmetric ? right : right + TILE_ROW;
        fence_tensor_memory_after_barrier();
        if (elected()) {
          multiply(sums, left, right, step > first);
          if (height > 1) multiply(sums + TILE, left + TILE_ROW, right, step > first);
          cursor.release_slabs();
        }
      }
      cursor.sums.hand_over();
    }
  }

 private:
  static constexpr int PARTS = Slabs<Numerics, 1>::PARTS, DEPTH = Slabs<Numerics, 1>::DEPTH;

  // Places in a stage are counted in 16 bytes: one part of a slab, and all that the stage has of one row of tiles.
  static constexpr u32 PART = sizeof(Slab<1>) / 16, TILE_ROW = DEPTH * PARTS * PART;

  // With two parts each step is summed apart, as in `product`, since a longer sum would let the truncation build up.
  static DEVICE int steps_in_a_sum(int steps) { return PARTS == 1 ? steps : 1; }

  // All that a stage has for one tile.
  static DEVICE void multiply(u32 sums, u32 left, u32 right, bool add) {
    const auto term = [&](int mine, int theirs) {
      constexpr u32 PITCH = sizeof(Slab<1>) / (TILE / 8);
      tensor_memory_mma(sums, shared_descriptor(left + mine * PART, PITCH),
                        shared_descriptor(right + theirs * PART, PITCH), instruction_descriptor(FP16), add);
      add = true;
    };
    if constexpr (PARTS == 1) {
      each<DEPTH>([&](int k) { term(k, k); });
    } else {
      if (Numerics::FOURTH) term(LOW, LOW);
      term(LOW, HIGH), term(HIGH, LOW), term(HIGH, HIGH);
    }
  }
};
