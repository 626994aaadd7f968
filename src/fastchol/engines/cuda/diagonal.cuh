// Factors a diagonal tile held as one strip a warp, 16 columns a step.
//
// In step p, warp p eliminates its diagonal block and inverts it on the way. Each warp below solves its block with that
// inverse and shares it. Warp p + 1 then updates its diagonal block from its own registers and starts its elimination at
// once; the others update the rest of their strips meanwhile.
#pragma once
#include "strip.cuh"

constexpr int PIVOTS_READY = 2, PANEL_READY = 3;  // named barriers
constexpr float INVERSE_SCALE = 128;              // puts the inverse of a perfectly conditioned block in (1, 2]

// One diagonal block's passage through `eliminate`. Lanes 16 to 31 carry an identity, which comes out as the inverse.
struct PivotBlock {
  static constexpr int ROW_PITCH = 20, COLUMN_PITCH = 48;  // free of bank conflicts
  float cell[16 * COLUMN_PITCH];

  DEVICE void prepare() {
    const int row = lane_index() / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int k = lane_index() % 2 * 8 + 4 * i;
      const auto entry = [&](int c) { return k + c == row ? INVERSE_SCALE : 0.0f; };
      four_at(cell + (16 + row) * ROW_PITCH + k) = make_float4(entry(0), entry(1), entry(2), entry(3));
    }
  }

  DEVICE void factor(const Block& block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) four_at(cell + fragment_row(half) * ROW_PITCH + fragment_column()) = block.row(half);
    __syncwarp();
    const float first_pivot = cell[0];
    float a[1][16], diagonal[1] = {cell[lane_index() % 16 * (ROW_PITCH + 1)]};
#pragma unroll
    for (int k = 0; k < 16; k += 4) load_four(a[0] + k, cell + lane_index() * ROW_PITCH + k);
    __syncwarp();
    eliminate<16, 32, 1, COLUMN_PITCH, false>(a, diagonal, first_pivot, cell);
  }

  DEVICE float diagonal(int i) const { return cell[i * (COLUMN_PITCH + 1)]; }

  DEVICE Block lower() const {
    Block block;
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int row = fragment_row(half), column = fragment_column() + c;
        const float value = cell[column * COLUMN_PITCH + row];
        block.at(half, c) = column <= row ? value : 0.0f;
      }
    return block;
  }

  DEVICE Split inverse() {
    Block block;
#pragma unroll
    for (int half = 0; half < 2; ++half) block.set_row(half, four_at(cell + fragment_row(half) * COLUMN_PITCH + 16 + fragment_column()));
    return other_side(split(block));
  }
};

// Whether any entry of a scaled inverse reaches 8. Adding 0x3800 carries such an fp16 magnitude into the sign bit.
DEVICE bool amplifies(const uint4& inverse) {
  const auto carry = [](u32 pair) { return (pair & 0x7fff7fff) + 0x38003800; };
  return __any_sync(ALL_LANES, (carry(inverse.x) | carry(inverse.y) | carry(inverse.z) | carry(inverse.w)) & 0x80008000);
}

// What `solve` multiplies by the inverse. It can be made before the inverse is known.
DEVICE Split right_hand_side(const Block& b) { return split(scaled(b, 1 / INVERSE_SCALE)); }

// The X with X L' = B, from B and the inverse of L. The inverse of an ill-conditioned L amplifies rounding errors, so
// there the residual is solved once more, with the operand -L that `lower()` returns.
template <bool REFINE, class Lower>
DEVICE Block solve(const Block& b, const Split& side, const Split& inverse, Lower lower) {
  const Block x = prompt_product(side, inverse);
  if (!REFINE || __builtin_expect(!amplifies(inverse.high), 1)) return x;
  return sum_of(x, product(right_hand_side(sum_of(b, product(split(x), lower()))), inverse));
}

// Drops a strip's first block and moves the `remaining` others up, each as `updated(block, its old index)`. Loops over steps
// then stay rolled, which the instruction cache needs. Blocks go in pairs, so one past the end may be updated too.
template <int COUNT, class Updated>
DEVICE void advance(Block (&blocks)[COUNT], int remaining, Updated updated) {
#pragma unroll
  for (int q = 1; q < COUNT; ++q) {
    if (q % 2 == 1 && q > remaining) break;
    blocks[q - 1] = updated(blocks[q], q);
  }
}

template <int WARPS>
struct DiagonalScratch {
  PivotBlock pivots[WARPS];
  StoredSplit panel[WARPS];  // step p keeps the block of warp p + 1 + i at i
};

// The first `warps` warps call this, each after `prepare()` on its own PivotBlock. `solved(p, the operand -X)` runs for
// each block that a warp finishes left of the diagonal, and `factored(L)` for its diagonal block.
template <bool REFINE, int WARPS, class Solved, class Factored>
DEVICE void factor_tile(Block (&blocks)[WARPS], const Strip& strip, DiagonalScratch<WARPS>& scratch, int warp, int warps,
                        Solved solved, Factored factored) {
  Block x = {};
  if (WARPS > 1) {
#pragma unroll 1
    for (int p = 0; p < warp; ++p) {
      PivotBlock& pivots = scratch.pivots[p];
      const Split side = right_hand_side(blocks[0]);
      // Zero, but the assembler cannot know: it would otherwise leave the split until after the wait, on the chain.
      const u32 after_split = (side.low.x | side.low.y | side.low.z | side.low.w) & warp >> 5;
      barrier_sync(PIVOTS_READY, 32 * (warps - p) + after_split);
      x = solve<REFINE>(blocks[0], side, pivots.inverse(), [&] { return opposite(split(pivots.lower())); });
      const Split left = split(x), right = opposite(left);
      scratch.panel[warp - p - 1].store(right);
      if (warp == p + 1) {
        blocks[0] = prompt_product(left, right, blocks[1 % WARPS]);
        barrier_arrive(PANEL_READY, 32 * (warps - p - 1));
        solved(p, right);
      } else {
        solved(p, right);
        strip.store(p, x);
        barrier_sync(PANEL_READY, 32 * (warps - p - 1));
        advance(blocks, warp - p, [&](const Block& block, int q) { return sum_of(block, product(left, scratch.panel[q - 1].load())); });
      }
    }
  }
  scratch.pivots[warp].factor(blocks[0]);
  barrier_arrive(PIVOTS_READY, 32 * (warps - warp));
  const Block lower = scratch.pivots[warp].lower();
  factored(lower);
  if (warp > 0) strip.store(warp - 1, x);
  strip.store(warp, lower);
}
