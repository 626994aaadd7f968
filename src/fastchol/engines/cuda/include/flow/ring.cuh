// The ring of shared-memory stages that a block's loader warp fills by bulk copies, and its workers empty.
#pragma once
#include "flow/progress.cuh"
#include "flow/roles.cuh"

// The lanes' loads and the next bulk copy go through different proxies, so without a fence between them the copy could
// overtake them. A worker's fence stalls its mma.sync, and the LOADER's holds up wgmma, so either may be the one.
template <class Contents, int COUNT, bool LOADER = false>
struct Ring {
  using Stage = Contents;
  static constexpr int LENGTH = COUNT;
  static constexpr bool LOADER_FENCES = LOADER;

  Stage stages[LENGTH];
  PhaseBarrier filled[LENGTH], emptied[LENGTH];

  // Every warp of the block sets up a share. A proxy fence and a barrier of the block must follow.
  DEVICE void init(int warp) {
    static_assert(LENGTH <= WORKERS + HELPERS);
    if (lane_index() == 0 && warp < LENGTH) filled[warp].init(1), emptied[warp].init(32 * WORKERS);
  }

  DEVICE void retire() {
    each<LENGTH>([&](int i) { filled[i].retire(), emptied[i].retire(); });
  }
};

// A stage of a ring of LENGTH, and the parity of the laps so far. A lone warp is slow to divide, so this counts both.
template <int LENGTH>
struct RingPlace {
  u32 index = 0, lap = 0;

  DEVICE void next() {
    const bool wraps = index == LENGTH - 1;
    index = wraps ? 0 : index + 1, lap ^= wraps;
  }

  DEVICE void skip(u32 stages) { index += stages, lap ^= index / LENGTH % 2, index %= LENGTH; }

  // The index so many stages back, at most LENGTH.
  DEVICE u32 before(u32 stages) const { return min(index - stages, index - stages + LENGTH); }
};

// A warp's place in the ring. Every warp that uses the ring counts stages for itself.
template <class Ring>
struct Cursor {
  using Stage = typename Ring::Stage;

  Ring& ring;
  RingPlace<Ring::LENGTH> place = {};

  // For the loader. Fills a stage for every DEPTH steps up to `end`, once `watch` has seen them, by `copy(first step,
  // stage, barrier)`, which returns its bytes. If a wait runs out the stage is filled with NaN, so that the result
  // shows the failure.
  template <u32 DEPTH = 1, class Copy>
  DEVICE void fill(Watch& watch, u32 step, u32 end, Copy copy) {
#pragma unroll 1
    while (step < end) {
      if (__builtin_expect(!watch.await(step + DEPTH), 0)) {
        spoil(), place.next(), step += DEPTH;
        continue;
      }
      // This loop must outrun the tensor cores, so it does nothing else.
      const u32 last = min(end, watch.seen) - DEPTH;
#pragma unroll 1
      do {
        PhaseBarrier& filled = ring.filled[place.index];
        ring.emptied[place.index].wait(place.lap ^ 1);
        if (Ring::LOADER_FENCES) fence_async_shared();
        if (issues_copies()) bulk_commit(copy(step, ring.stages[place.index], filled), filled);
        place.next();
      } while ((step += DEPTH) <= last);
    }
  }

  // The same for a product's slabs, which product/tensor_memory.cuh keeps in a ring apart.
  template <u32 DEPTH, class Copy>
  DEVICE void fill_slabs(Watch& watch, u32 step, u32 end, Copy copy) {
    fill<DEPTH>(watch, step, end, copy);
  }

  // For the workers.
  DEVICE const Stage& take() {
    ring.filled[place.index].wait(place.lap);
    const Stage& stage = ring.stages[place.index];
    place.next();
    return stage;
  }

  // Hands back a stage, `older` before the one taken last. Every lane arrives, which is the order that racecheck can
  // follow.
  DEVICE void release(int older = 0) {
    if (!Ring::LOADER_FENCES) fence_async_shared();
    ring.emptied[place.before(1 + older)].arrive();
    dawdle();
  }

  // The same for a stage that only wgmma read, `older` stages before the last. It shares the copy's proxy.
  DEVICE void release_after_wgmma(int older = 0) const { release_after_wgmma(ring.emptied[place.before(1 + older)]); }

  // Or by its barrier, which a caller may note before it takes the stage.
  DEVICE PhaseBarrier& next_emptied() const { return ring.emptied[place.index]; }
  static DEVICE void release_after_wgmma(PhaseBarrier& emptied) {
    emptied.arrive_32_times_if(lane_index() == 0);
    dawdle();
  }

 private:
  DEVICE void spoil() const {
    ring.emptied[place.index].wait(place.lap ^ 1);
    u32* words = reinterpret_cast<u32*>(ring.stages + place.index);
#pragma unroll 1
    for (u32 i = lane_index(); i < sizeof(Stage) / 4; i += 32) words[i] = ~0u;
    fence_async_shared();
    warp_arrive(ring.filled[place.index]);
  }
};
