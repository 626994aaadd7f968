// The hand-offs on the pivot chain, from a diagonal tile to the tile below it and on to the next diagonal tile, skip
// the fence and the flag: their readers poll the data itself. So does every tile that is solved in a hurry.
//
// The writer first fills the place with a value that no result takes, and announces that the usual way. The reader's
// eight workers then poll one fragment each, and pass it to the others through an inbox in shared memory.

constexpr u32 UNWRITTEN = 0x7ffe7ffe;  // a NaN, but not one that conversion to fp16 and negation make

// Fast precision's solved steps come sooner than a poll returns, so a diagonal tile takes two at once.
constexpr int AT_ONCE = Variant::fast ? 2 : 1;

// Its two halves are used in turn.
union Inbox {
  Slot steps[2][MOST_SLOTS];                                     // of a diagonal tile
  StoredOperand<Rounded::PARTS> strips[2][AT_ONCE][TILE_STEPS];  // of the tile below it
};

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
DEVICE void subtract_by_express(Entries (&fragments)[TILE_STEPS], Omitted& omitted, const Step* slabs, Inbox& inbox,
                                int warp) {
  Rounded held[AT_ONCE];
  each<AT_ONCE>([&](int i) { held[i] = slabs[i].peek(warp); });
#pragma unroll 1
  for (int p = 0; p < TILE_STEPS; p += AT_ONCE, slabs += AT_ONCE) {
    auto& shared = inbox.strips[p / AT_ONCE % 2];
    Rounded left[AT_ONCE];
    each<AT_ONCE>([&](int i) {
      const auto fetch_rest = [&] {
        each<AT_ONCE>([&](int k) {
          if (k >= i) held[k] = slabs[k].peek(warp);
        });
      };
      poll([&] { return unwritten(held[i]); }, fetch_rest);
      left[i] = Numerics::flipped(held[i]);
      store(shared[i][warp], Numerics::negated(left[i]));
      omitted.add(left[i]);
    });
    if (p + AT_ONCE < TILE_STEPS) {
      each<AT_ONCE>([&](int i) { held[i] = slabs[AT_ONCE + i].peek(warp); });
    } else if (warp == 0) {  // the chain goes on here, and needs no other strip
      barrier_arrive(EXPRESS_READY, 32 * WORKERS);
      each<AT_ONCE>(
          [&](int i) { fragments[0] = Numerics::updated(fragments[0], left[i], Numerics::negated(left[i])); });
      return;
    }
    barrier_sync(EXPRESS_READY, 32 * WORKERS);
#pragma unroll
    for (int q = 0; q < TILE_STEPS; ++q) {
      if (q % (4 / AT_ONCE / Rounded::PARTS) == 0 && q > warp) break;
      each<AT_ONCE>(
          [&](int i) { fragments[q] = Numerics::updated(fragments[q], left[i], load<Rounded>(shared[i][q])); });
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
      store(inbox.steps[0][WORKERS], ninth);
    }
  }

  DEVICE const Slot* take(int p) {
    Slot* slots = inbox.steps[p % 2];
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

// The same for a solve in a hurry, which has no use for the pivot fragment. Warp 0 fetches each step's inverse, and the
// others a fragment below the pivots.
struct HurriedSteps {
  int warp, place;
  const Slot* first;  // this warp's slot of the first step
  Inbox& inbox;
  Precise held = {};

  DEVICE HurriedSteps(const Slot* step, Inbox& inbox, int warp)
      : warp(warp), place(warp ? slot_of_strip(0, warp) : INVERSE), first(step + place), inbox(inbox) {
    fetch(0);
  }

  DEVICE const Slot* take(int p) {
    Slot* slots = inbox.steps[p % 2];
    if (p + warp < TILE_STEPS) {
      poll([&] { return unwritten(held); }, [&] { fetch(p); });
      slots[place].parts[0][lane_index()] = held.parts[0];
      if (warp == 0) slots[place].parts[1][lane_index()] = held.parts[1];
      if (p + 1 + warp < TILE_STEPS) fetch(p + 1);
    }
    barrier_sync(EXPRESS_READY, 32 * WORKERS);
    return slots;
  }

 private:
  DEVICE void fetch(int p) {
    const Slot& slot = first[slots_before_step(p)];
    held.parts[0] = load_relaxed(slot.parts[0] + lane_index());
    if (warp == 0) held.parts[1] = load_relaxed(slot.parts[1] + lane_index());
  }
};
