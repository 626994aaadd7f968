// The ring of shared-memory stages that a block's loader warp fills by bulk copies, and its workers empty.
#pragma once
#include "flow/progress.cuh"
#include "flow/roles.cuh"

template <class Contents, int COUNT>
struct Ring {
  using Stage = Contents;
  static constexpr int LENGTH = COUNT;

  Stage stages[LENGTH];
  PhaseBarrier filled[LENGTH], emptied[LENGTH];

  // Every warp of the block sets up a share. A proxy fence and a barrier of the block must follow.
  DEVICE void init(int warp) {
    static_assert(LENGTH <= WORKERS + HELPERS);
    if (lane_index() == 0 && warp < LENGTH) filled[warp].init(1), emptied[warp].init(32 * WORKERS);
  }
};

// A warp's place in the ring. Every warp that uses the ring counts stages for itself.
template <class Ring>
struct Cursor {
  using Stage = typename Ring::Stage;

  Ring& ring;
  u32 count = 0;

  // For the loader. Once `watch` has seen `steps`, fills the next stage by `copy(stage, barrier)`, which returns its
  // bytes. If that wait runs out the stage is filled with NaN, so that the result shows the failure.
  template <class Copy>
  DEVICE void fill(Watch& watch, u32 steps, Copy copy) {
    ring.emptied[index()].wait(lap() ^ 1);
    Stage& stage = ring.stages[index()];
    PhaseBarrier& filled = ring.filled[index()];
    if (__builtin_expect(watch.await(steps), 1)) {
      if (issues_copies()) bulk_commit(copy(stage, filled), filled);
    } else {
#pragma unroll 1
      for (u32 i = lane_index(); i < sizeof(Stage) / 4; i += 32) reinterpret_cast<u32*>(&stage)[i] = ~0u;
      fence_async_shared();
      warp_arrive(filled);
    }
    ++count;
  }

  // The same for a product's slabs, which product/tensor_memory.cuh keeps in a ring apart.
  template <class Copy>
  DEVICE void fill_slabs(Watch& watch, u32 steps, Copy copy) {
    fill(watch, steps, copy);
  }

  // For the workers.
  DEVICE const Stage& take() {
    ring.filled[index()].wait(lap());
    const Stage& stage = ring.stages[index()];
    ++count;
    return stage;
  }

  // Hands back a stage, `older` before the one taken last. The lanes' loads and the next bulk copy go through different
  // proxies, so without the fence the copy could overtake them. Every lane arrives, which is the order that racecheck
  // can follow.
  DEVICE void release(int older = 0) {
    fence_async_shared();
    ring.emptied[(count - 1 - older) % Ring::LENGTH].arrive();
    dawdle();
  }

  // The same for a stage that only wgmma read, `older` stages before the last. It shares the copy's proxy.
  DEVICE void release_after_wgmma(int older = 0) {
    if (lane_index() == 0) ring.emptied[(count - 1 - older) % Ring::LENGTH].arrive_32_times();
    dawdle();
  }

 private:
  DEVICE u32 index() const { return count % Ring::LENGTH; }
  DEVICE u32 lap() const { return count / Ring::LENGTH % 2; }
};
