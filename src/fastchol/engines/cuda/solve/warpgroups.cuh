// The products of product.cuh by Hopper's wgmma. While one warpgroup cuts up its operand or adds up its terms, the
// other has the tensor cores.
#pragma once
#include "ptx/warpgroup_registers.cuh"

// The sums of one product with a column of fragments.
struct Terms {
  Fragments sums;

  // Starts the product with the first FRAGMENTS fragments.
  template <int FRAGMENTS>
  DEVICE void start(LeftOperand& left, const RightOperand* column) {
    for_each_product([&](int mine, int theirs) { add<true, FRAGMENTS>(mine == 2, left.parts[mine], column, theirs); });
  }

  template <bool BFLOAT, int FRAGMENTS, class Right>
  DEVICE void add(bool first, const uint4& left, const Right* column, int part) {
    constexpr int PITCH = sizeof(column->cores[0]);
    const u32 right = shared_address(column) / 16 + part * sizeof(column->cores[0][0]) / 16;
    if (first)
      warpgroup_mma_from_registers<BFLOAT, 16 * FRAGMENTS, PITCH, false>(sums[0].v, left, right);
    else
      warpgroup_mma_from_registers<BFLOAT, 16 * FRAGMENTS, PITCH, true>(sums[0].v, left, right);
  }

  // These two enclose the products, of which `parts` are the left operands.
  template <int PARTS>
  DEVICE void begin(uint4 (&parts)[PARTS]) {
    pin_all(parts), warpgroup_begin();
  }
  template <int PARTS>
  DEVICE void end(uint4 (&parts)[PARTS]) {
    warpgroup_wait<0>(), pin_all(parts);
  }

 private:
  template <int PARTS>
  DEVICE void pin_all(uint4 (&parts)[PARTS]) {
    each<8 * TILE_STEPS>([&](int i) { pin(sums[i / 8].v[i % 8]); });
    each<PARTS>([&](int i) { pin(parts[i]); });
  }
};

DEVICE void subtract_wide(Fragments& strip, RingCursor& cursor, int warp) {
  const Stage& stage = cursor.take();
  LeftOperand left = left_operand(stage.unknowns[warp].load());
  Terms terms;
  terms.begin(left.parts);
  terms.start<TILE_STEPS>(left, stage.column);
  warpgroup_commit();
  terms.end(left.parts);
  cursor.release();
  each<TILE_STEPS>([&](int q) { strip[q] = left.added(strip[q], terms.sums[q]); });
}

DEVICE void subtract_narrow(Fragments& strip, RingCursor& cursor, float unit, int warp) {
  const Stage* stages[2] = {&cursor.take(), &cursor.take()};
  NarrowPair left(stages[0]->unknowns[warp].load(), stages[1]->unknowns[warp].load(), unit);
  each<2>([&](int step) {
    auto& parts = left.steps[step].parts;
    Terms terms;
    terms.begin(parts);
    left.for_each_product([&](int mine, int theirs) {
      terms.add<false, TILE_STEPS>(mine == LOW, parts[mine], stages[step]->narrow, theirs);
    });
    warpgroup_commit();
    terms.end(parts);
    cursor.release(1 - step);
    each<TILE_STEPS>([&](int q) { strip[q] = left.added(strip[q], terms.sums[q]); });
  });
}

template <int FRAGMENTS, class Meanwhile>
DEVICE Entries multiply_and_move_up(Fragments& strip, LeftOperand& left, const Stage& stage, Meanwhile meanwhile) {
  Terms terms;
  terms.begin(left.parts);
  terms.start<FRAGMENTS>(left, stage.column);
  warpgroup_commit();
  meanwhile();
  terms.end(left.parts);
  const Entries first = left.added(strip[0], terms.sums[0]);
  each<FRAGMENTS - 1>([&](int q) { strip[q] = left.added(strip[q + 1], terms.sums[q + 1]); });
  return first;
}

// `remaining` must be the same in the whole warpgroup. Fragments past it are multiplied too, whatever the stage has
// there.
template <class Meanwhile>
DEVICE Entries finish_own_step(Fragments& strip, const Entries& x, const Stage& stage, int remaining, bool whole,
                               Meanwhile meanwhile) {
  LeftOperand left = left_operand(x);
  const Entries first = remaining < TILE_STEPS / 2 ? multiply_and_move_up<TILE_STEPS / 2>(strip, left, stage, meanwhile)
                                                   : multiply_and_move_up<TILE_STEPS>(strip, left, stage, meanwhile);
  return whole ? first : x;
}
