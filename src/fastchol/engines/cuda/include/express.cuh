// The two hand-offs on the pivot chain, from a diagonal tile to the tile below it and on to the next diagonal tile,
// skip the fence and the flag: their readers poll the data itself.
//
// The writer first fills the place with a value that no result takes, and announces that the usual way. The reader's
// eight workers then poll one block each, and pass it to the others through shared memory.
#pragma once
#include "protocol.cuh"
#include "side.cuh"

constexpr u32 UNWRITTEN = 0x7ffe7ffe;  // two fp16 NaNs, but not those that conversion and negation make
constexpr int EXPRESS_READY = 4;       // a named barrier

template <class Place>
DEVICE void mark_unwritten(Place& place) {
#pragma unroll
  for (u32 at = 0; at < sizeof(Place) / 16; at += 32)
    reinterpret_cast<uint4*>(&place)[at + lane_index()] = make_uint4(UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN);
}

DEVICE bool unwritten(const uint4& part) {
  return part.x == UNWRITTEN || part.y == UNWRITTEN || part.z == UNWRITTEN || part.w == UNWRITTEN;
}

DEVICE bool unwritten(const Split& parts) { return unwritten(parts.high) || unwritten(parts.low); }

// Repeats `fetch()` while `missing()` in any lane. If the polls run out, what was fetched reads as NaN.
template <class Missing, class Fetch>
DEVICE void poll(Missing missing, Fetch fetch) {
  dawdle();
#pragma unroll 1
  for (u32 polls = 0; __any_sync(ALL_LANES, missing()) && polls < POLL_LIMIT; ++polls) fetch();
}

// Subtracts the tile left of a diagonal tile, times its transpose, step by step as it is solved.
DEVICE void accumulate_express(Block (&blocks)[TILE_STEPS], const Slab* slabs, StoredSplit (&inbox)[2][TILE_STEPS + 1],
                               int warp) {
  Split held = {};
  const auto fetch = [&] {
    held.high = slabs[0].peek(warp);
    if (!FAST) held.low = slabs[1].peek(warp);
  };
  fetch();
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    poll([&] { return unwritten(held); }, fetch);
    const Split left = other_side(held), right = opposite(left);
    StoredSplit* shared = inbox[p % 2];
    shared[warp].store<!FAST>(right);
    if (p + 1 < TILE_STEPS) {
      slabs += PARTS;
      fetch();
    } else if (warp == 0) {  // the chain goes on here, and needs no other strip
      barrier_arrive(EXPRESS_READY, 32 * TILE_STEPS);
      blocks[0] = updated<!FAST>(blocks[0], left, right);
      return;
    }
    barrier_sync(EXPRESS_READY, 32 * TILE_STEPS);
#pragma unroll
    for (int q = 0; q < TILE_STEPS; ++q) {
      if (q % (FAST ? 4 : 2) == 0 && q > warp) break;
      blocks[q] = updated<!FAST>(blocks[q], left, shared[q].load<!FAST>());
    }
  }
}

// Reads the steps of a diagonal tile as it is factored. Warp 0 fetches the inverse and the pivot block, warp q the
// block q places below them.
struct ExpressSteps {
  const StoredSplit* step;
  int warp;
  Split held = {}, pivot_block = {};

  DEVICE ExpressSteps(const StoredSplit* first, int warp) : step(first), warp(warp) { fetch(0); }

  DEVICE void fetch(int p) {
    if (warp == 0) {
      held = step[INVERSE].peek<true>();
      if (!FAST) pivot_block = step[PIVOT_BLOCK].peek<true>();
    } else if (p + warp < TILE_STEPS) {
      held = step[block_below(0, warp)].peek<!FAST>();
    }
  }

  DEVICE const StoredSplit* receive(int p, StoredSplit (&inbox)[2][TILE_STEPS + 1]) {
    StoredSplit* shared = inbox[p % 2];
    if (p + warp < TILE_STEPS) {
      poll([&] { return unwritten(held) || unwritten(pivot_block); }, [&] { fetch(p); });
      shared[warp == 0 ? INVERSE : block_below(0, warp)].store<true>(held);
      if (!FAST && warp == 0) shared[PIVOT_BLOCK].store<true>(pivot_block);
    }
    step += blocks_in_step(p);
    if (p + 1 < TILE_STEPS) fetch(p + 1);
    barrier_sync(EXPRESS_READY, 32 * TILE_STEPS);
    return shared;
  }
};
