// The tile product by Hopper's wgmma, for fp16 parts: four workers multiply 64 rows straight from shared memory.
#pragma once
#include "numerics/split.cuh"
#include "product/slabs.cuh"
#include "ptx/warpgroup_registers.cuh"

template <class Numerics>
struct WarpgroupProduct {
  static constexpr bool OPERANDS_IN_REGISTERS = false;

  template <int HEIGHT, class Cursor>
  static DEVICE void subtract(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool symmetric,
                              int warp) {
    if (steps == 0) return;
    const u32 half = warp / 4 * PART / 2;
    if constexpr (PARTS == 1)
      subtract_directly(strips, cursor, steps, symmetric, half);
    else
      subtract_step_by_step(strips, cursor, steps, (symmetric ? 0 : TILE_ROW) + half);
  }

  // The same for two tiles side by side, whose stages are SlabsAbreast.
  template <class Cursor>
  static DEVICE void subtract_abreast(Floats (&strips)[2][TILE_STEPS], Cursor& cursor, int steps, int warp) {
    if (steps == 0) return;
    const u32 half = warp / 4 * PART / 2;
    stage_by_stage(strips, cursor, steps, [&] {
      const u32 left = shared_address(&cursor.take()) / 16, right = left + TILE_ROW;
      warpgroup_begin();
      each<DEPTH>([&](int k) { wide_warpgroup_mma(strips[0][0].v, left + half + k * PART, right + 2 * k * PART); });
    });
  }

  // For the depth of one tile, whose left operands the workers hold. Its slabs come in two stages.
  template <class Cursor>
  static DEVICE void subtract_held(Floats (&strip)[TILE_STEPS], const Operand<1> (&left)[TILE_STEPS][1],
                                   Cursor& cursor) {
    constexpr int HALF = TILE_STEPS / 2;
    u32 stages[2];
    for (u32& stage : stages) stage = shared_address(&cursor.take()) / 16;
    pin_all(strip);
    warpgroup_begin();
    each<TILE_STEPS>([&](int k) {
      const u32 right = stages[k / HALF] + k % HALF * PART;
      warpgroup_mma_from_registers<false, TILE, 256, true, -1>(strip[0].v, left[k][0].parts[0], right);
    });
    warpgroup_commit();
    warpgroup_wait<0>();
    pin_all(strip);
    cursor.release_after_wgmma(1), cursor.release_after_wgmma();
  }

 private:
  static constexpr int PARTS = Slabs<Numerics, 1>::PARTS, DEPTH = Slabs<Numerics, 1>::DEPTH;

  // Places in a stage are counted in 16 bytes: one part of a slab, and all that the stage has of one row of tiles.
  static constexpr u32 PART = sizeof(Slab<1>) / 16, TILE_ROW = DEPTH * PARTS * PART;

  // The tensor cores add to the strips themselves, and one stage is multiplied while the next is awaited. `start()`
  // takes a stage and starts its products.
  template <int HEIGHT, class Cursor, class Start>
  static DEVICE void stage_by_stage(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, Start start) {
    pin_all(strips);
    int step = 0;
#pragma unroll 1
    do {
      start();
      warpgroup_commit();
      warpgroup_wait<1>();
      if (step > 0) cursor.release_after_wgmma(1);
    } while ((step += DEPTH) < steps);
    warpgroup_wait<0>();
    pin_all(strips);
    cursor.release_after_wgmma();
  }

  template <int HEIGHT, class Cursor>
  static DEVICE void subtract_directly(Floats (&strips)[HEIGHT][TILE_STEPS], Cursor& cursor, int steps, bool symmetric,
                                       u32 half) {
    stage_by_stage(strips, cursor, steps, [&] {
      const auto& slabs = cursor.take().slabs;
      const u32 right = shared_address(slabs.right) / 16;
      const u32 left = right + (symmetric ? 0 : slabs.left[0] - slabs.right) * PART + half;
      warpgroup_begin();
      each<DEPTH>([&](int k) {
        each<HEIGHT>(
            [&](int h) { warpgroup_mma<true>(strips[h][0].v, left + h * TILE_ROW + k * PART, right + k * PART); });
      });
    });
  }

  // Each step's products are summed apart, as in `product`, since a longer sum would let the truncation build up.
  template <class Cursor>
  static DEVICE void subtract_step_by_step(Floats (&strips)[1][TILE_STEPS], Cursor& cursor, int steps, u32 left) {
    Floats terms[1][TILE_STEPS] = {};
    // All but the additions is done while the tensor cores work, or the other four workers could not keep them busy.
    u32 stage;
    PhaseBarrier* emptied;
    const auto take = [&] { emptied = &cursor.next_emptied(), stage = shared_address(&cursor.take().slabs) / 16; };
    take();
    int remaining = steps;
    for_steps<Numerics>(strips[0], steps, 1, [&] {
      float* sums = terms[0][0].v;
      pin_all(terms);
      warpgroup_begin();
      if (Numerics::FOURTH) warpgroup_mma<false>(sums, stage + left + PART, stage + PART);
      warpgroup_mma<Numerics::FOURTH>(sums, stage + left + PART, stage);
      warpgroup_mma<true>(sums, stage + left, stage + PART);
      warpgroup_mma<true>(sums, stage + left, stage);
      warpgroup_commit();
      PhaseBarrier& read = *emptied;
      if (--remaining > 0) take();
      warpgroup_wait<0>();
      pin_all(terms);
      Cursor::release_after_wgmma(read);
      each<TILE_STEPS>([&](int q) { strips[0][q] = strips[0][q] + terms[0][q]; });
    });
  }
};
