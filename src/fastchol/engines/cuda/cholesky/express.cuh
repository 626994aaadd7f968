// The two hand-offs on the pivot chain, from a diagonal tile to the tile below it and on to the next diagonal tile,
// skip the fence and the flag: their readers poll the data itself.
//
// The writer first fills the place with a value that no result takes, and announces that the usual way. The reader's
// eight workers then poll one fragment each, and pass it to the others through an inbox in shared memory.
#pragma once
#include "cholesky/operands.cuh"

constexpr u32 UNWRITTEN = 0x7ffe7ffe;  // a NaN, but not one that conversion to fp16 and negation make

// Steps use the two halves in turn.
using Inbox = Slot[2][MOST_SLOTS];

// Marks the first PARTS parts of an operand, which lie `stride` bytes apart.
template <int PARTS>
DEVICE void mark_unwritten(void* operand, int stride = 32 * sizeof(uint4)) {
  each<PARTS>([&](int i) {
    reinterpret_cast<uint4*>(static_cast<char*>(operand) + i * stride)[lane_index()] = {UNWRITTEN, UNWRITTEN, UNWRITTEN,
                                                                                        UNWRITTEN};
  });
}

// Marks what this warp will publish of a diagonal tile.
DEVICE void mark_diagonal_results(const OperandRow& row, int warp) {
#pragma unroll 1
  for (int p = 0; p < warp; ++p) mark_unwritten<Rounded::PARTS>(row.diagonal_step(p) + slot_of_strip(p, warp));
  mark_unwritten<Precise::PARTS>(row.diagonal_step(warp) + INVERSE);
  mark_unwritten<Precise::PARTS>(row.diagonal_step(warp) + PIVOT_FRAGMENT);
}

// The same for the tile below it.
DEVICE void mark_solved_results(Step* slabs, int warp) {
  each<TILE_STEPS>([&](int p) { mark_unwritten<Rounded::PARTS>(slabs[p].words[0][warp], sizeof(Slab<1>)); });
}

// What a writer may publish. Any word can be half of a double, so one that equals the mark is changed in its last bit.
template <int PARTS>
DEVICE Operand<PARTS> unmistakable(Operand<PARTS> operand) {
  const auto mend = [](u32& word) { word ^= word == UNWRITTEN; };
  if constexpr (Variant::express && sizeof(Real) == 8)
    for (uint4& part : operand.parts) mend(part.x), mend(part.y), mend(part.z), mend(part.w);
  return operand;
}

template <int PARTS>
DEVICE bool unwritten(const Operand<PARTS>& operand) {
  bool any = false;
  each<PARTS>([&](int i) {
    const uint4& part = operand.parts[i];
    any = any || part.x == UNWRITTEN || part.y == UNWRITTEN || part.z == UNWRITTEN || part.w == UNWRITTEN;
  });
  return any;
}

// Repeats `fetch()` while `missing()` in any lane. If the polls run out, what was fetched reads as NaN.
template <class Missing, class Fetch>
DEVICE void poll(Missing missing, Fetch fetch) {
  dawdle();
#pragma unroll 1
  for (u32 polls = 0; __any_sync(ALL_LANES, missing()) && polls < POLL_LIMIT; ++polls) fetch();
}

// Subtracts the tile left of a diagonal tile, times its transpose, step by step as it is solved.
DEVICE void subtract_by_express(Entries (&fragments)[TILE_STEPS], Omitted& omitted, const Step* slab, Inbox& inbox,
                                int warp) {
  Rounded held = slab->peek(warp);
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; ++p) {
    poll([&] { return unwritten(held); }, [&] { held = slab->peek(warp); });
    const Rounded left = Numerics::flipped(held), right = Numerics::negated(left);
    Slot* slots = inbox[p % 2];
    store(slots[warp], right);
    omitted.add(left);
    if (p + 1 < TILE_STEPS) {
      held = (++slab)->peek(warp);
    } else if (warp == 0) {  // the chain goes on here, and needs no other strip
      barrier_arrive(EXPRESS_READY, 32 * WORKERS);
      fragments[0] = Numerics::updated(fragments[0], left, right);
      return;
    }
    barrier_sync(EXPRESS_READY, 32 * WORKERS);
#pragma unroll
    for (int q = 0; q < TILE_STEPS; ++q) {
      if (q % (4 / Rounded::PARTS) == 0 && q > warp) break;
      fragments[q] = Numerics::updated(fragments[q], left, load<Rounded>(slots[q]));
    }
  }
}

// Reads the steps of a diagonal tile as it is factored, in place of the ring. Each warp fetches the slot of its own
// number, a step ahead. Only the first step has a ninth slot, which falls to warp 0.
struct ExpressSteps {
  const Slot* own;  // this warp's slot of the next step
  Inbox& inbox;
  int warp;
  Precise held = {};

  DEVICE ExpressSteps(const Slot* first, Inbox& inbox, int warp) : own(first + warp), inbox(inbox), warp(warp) {
    fetch();
    if (warp == 0) {
      Rounded ninth = peek<Rounded>(first[WORKERS]);
      poll([&] { return unwritten(ninth); }, [&] { ninth = peek<Rounded>(first[WORKERS]); });
      store(inbox[0][WORKERS], ninth);
    }
  }

  DEVICE const Slot* take(int p) {
    Slot* slots = inbox[p % 2];
    if (warp < slots_in_step(p)) {
      poll([&] { return unwritten(held); }, [&] { fetch(); });
      store(slots[warp], held);
    }
    own += slots_in_step(p);
    if (p + 1 < TILE_STEPS && warp < slots_in_step(p + 1)) fetch();
    barrier_sync(EXPRESS_READY, 32 * WORKERS);
    return slots;
  }

  DEVICE void release() {}

 private:
  DEVICE void fetch() {
    each<Precise::PARTS>([&](int i) {
      if (i < Rounded::PARTS || warp <= PIVOT_FRAGMENT) held.parts[i] = load_relaxed(own->parts[i] + lane_index());
    });
  }
};
