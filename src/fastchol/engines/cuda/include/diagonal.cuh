// Factors a diagonal tile held as one strip a warp, 16 columns a step.
//
// In step p, warp p eliminates its diagonal block and inverts it on the way. Each warp below solves its block with that
// inverse and shares it. Warp p + 1 then updates its diagonal block from its own registers and starts its elimination
// at once; the others update the rest of their strips meanwhile.
//
// Here and below the diagonal, a solved block is stored exactly as the updates see it, after rounding to fp16 parts.
// Its rounding error then shows in the residual of that block alone, instead of adding up in every block that it
// updates.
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
    for (int half = 0; half < 2; ++half)
      four_at(cell + fragment_row(half) * ROW_PITCH + fragment_column()) = block.row(half);
    __syncwarp();
    const float first_pivot = cell[0], diagonal = cell[lane_index() % 16 * (ROW_PITCH + 1)];
    float a[16];
#pragma unroll
    for (int k = 0; k < 16; k += 4) load_four(a + k, cell + lane_index() * ROW_PITCH + k);
    __syncwarp();
    eliminate<16, 32, COLUMN_PITCH, false>(a, diagonal, first_pivot, cell);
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
    for (int half = 0; half < 2; ++half)
      block.set_row(half, four_at(cell + fragment_row(half) * COLUMN_PITCH + 16 + fragment_column()));
    return other_side(split(block));
  }
};

// Whether any entry of a scaled inverse reaches 4. Adding 0x3c00 carries such an fp16 magnitude into the sign bit.
DEVICE bool amplifies(const uint4& inverse) {
  const auto carry = [](u32 pair) { return (pair & 0x7fff7fff) + 0x3c003c00; };
  return __any_sync(ALL_LANES,
                    (carry(inverse.x) | carry(inverse.y) | carry(inverse.z) | carry(inverse.w)) & 0x80008000);
}

// What `solve` multiplies by the inverse. It can be made before the inverse is known.
DEVICE Split right_hand_side(const Block& b) { return split(scaled(b, 1 / INVERSE_SCALE)); }

// The X with X L' = B, from B and the inverse of L. The inverse of an ill-conditioned L amplifies rounding errors, so
// there full precision solves the residual once more, with the operand -L that `lower()` returns.
template <bool FULL, class Lower>
DEVICE Block solve(const Block& b, const Split& side, const Split& inverse, Lower lower) {
  const Block x = prompt_product(side, inverse);
  if (!FULL || __builtin_expect(!amplifies(inverse.high), 1)) return x;
  const Split parts = split(x), factor = lower();
  Block residual = b;  // the large terms cancel first, so that little is left to truncate
  multiply_add(residual, parts.high, factor.high);
  multiply_add(residual, parts.high, factor.low);
  multiply_add(residual, parts.low, factor.high);
  multiply_add(residual, parts.low, factor.low);
  return sum_of(joined<true>(parts), product(right_hand_side(residual), inverse));
}

// Drops a strip's first block and moves the `remaining` others up, adding `left` times `right[0]`, `right[1]` and so
// on. Loops over steps then stay rolled, which the instruction cache needs. Blocks go several to a branch, so some past
// the end may be updated too, from whatever `right` holds there.
template <bool FULL, int COUNT>
DEVICE void advance(Block (&blocks)[COUNT], int remaining, const Split& left, const StoredSplit* right) {
#pragma unroll
  for (int q = 1; q < COUNT; ++q) {
    if (q % (FULL ? 2 : 4) == 1 && q > remaining) break;
    blocks[q - 1] = updated<FULL>(blocks[q], left, right[q - 1].load<FULL>());
  }
}

template <int WARPS>
struct DiagonalScratch {
  PivotBlock pivots[WARPS];
  StoredSplit panel[WARPS];  // step p keeps the block of warp p + 1 + i at i
};

// The first `warps` warps call this, each after `prepare()` on its own PivotBlock. Without FULL, updates are single
// fp16 products. For each block that a warp finishes, `solved(p, the operand -X)` or, on the diagonal, `factored()`
// runs as soon as can be; `keep(p, block)` follows when the chain can spare the time.
template <bool FULL, int WARPS, class Solved, class Factored, class Keep>
DEVICE void factor_tile(Block (&blocks)[WARPS], DiagonalScratch<WARPS>& scratch, int warp, int warps, Solved solved,
                        Factored factored, Keep keep) {
  Split left = {};
  if constexpr (WARPS > 1) {
#pragma unroll 1
    for (int p = 0; p < warp; ++p) {
      PivotBlock& pivots = scratch.pivots[p];
      const Split side = right_hand_side(blocks[0]);
      // Zero, but the assembler cannot know: it would otherwise leave the split until after the wait, on the chain.
      const u32 after_split = (side.low.x | side.low.y | side.low.z | side.low.w) & warp >> 5;
      barrier_sync(PIVOTS_READY, 32 * (warps - p) + after_split);
      const Block x = solve<FULL>(blocks[0], side, pivots.inverse(), [&] { return opposite(split(pivots.lower())); });
      left = split(x);
      const Split right = opposite(left);
      scratch.panel[warp - p - 1].template store<FULL>(right);
      if (warp == p + 1) {
        blocks[0] = FULL ? prompt_product(left, right, blocks[1]) : updated<false>(blocks[1], left, right);
        barrier_arrive(PANEL_READY, 32 * (warps - p - 1));
        solved(p, right);
      } else {
        solved(p, right);
        keep(p, joined<FULL>(left));
        barrier_sync(PANEL_READY, 32 * (warps - p - 1));
        advance<FULL>(blocks, warp - p, left, scratch.panel);
      }
    }
  }
  scratch.pivots[warp].factor(blocks[0]);
  barrier_arrive(PIVOTS_READY, 32 * (warps - warp));
  factored();
  if (warp > 0) keep(warp - 1, joined<FULL>(left));
  keep(warp, scratch.pivots[warp].lower());
}
