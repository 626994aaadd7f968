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
      const auto entry = [&](int c) { return k + c == row ? -INVERSE_SCALE : 0.0f; };
      four_at(cell + (16 + row) * ROW_PITCH + k) = make_float4(entry(0), entry(1), entry(2), entry(3));
    }
  }

  DEVICE void factor(const Block& negated) {
#pragma unroll
    for (int half = 0; half < 2; ++half) four_at(cell + fragment_row(half) * ROW_PITCH + fragment_column()) = negated.row(half);
    __syncwarp();
    float a[1][16], diagonal[1] = {-cell[lane_index() % 16 * (ROW_PITCH + 1)]};
#pragma unroll
    for (int k = 0; k < 16; k += 4) load_four(a[0] + k, cell + lane_index() * ROW_PITCH + k);
#pragma unroll
    for (int k = 0; k < 16; ++k) a[0][k] = -a[0][k];
    __syncwarp();
    eliminate<16, 32, 1, COLUMN_PITCH, false>(a, diagonal, cell);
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

// The X with X L' = B, from -B, its parts and the inverse of L. The inverse of an ill-conditioned L amplifies rounding
// errors, so there the residual is solved once more, with the L that `lower()` returns.
template <bool REFINE, class Lower>
DEVICE Block solve(const Block& negated, const Split& parts, const Split& inverse, Lower lower) {
  Block x = prompt_product(parts, inverse);
#pragma unroll
  for (int i = 0; i < 8; ++i) x.v[i] *= -1 / INVERSE_SCALE;
  if (REFINE && amplifies(inverse.high)) {
    Block residual = product(split(x), lower());
    add(residual, negated);
    const Block correction = product(split(residual), inverse);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.v[i] = fmaf(correction.v[i], -1 / INVERSE_SCALE, x.v[i]);
  }
  return x;
}

template <int WARPS>
struct DiagonalScratch {
  PivotBlock pivots[WARPS];
  StoredSplit panel[WARPS];
};

// The first `warps` warps call this, each after `prepare()` on its own PivotBlock. `solved(p, right operand)` runs for
// each block that a warp finishes left of the diagonal; the diagonal one stays in its PivotBlock for the caller to store.
template <bool REFINE, int WARPS, class Solved>
DEVICE void factor_tile(Block (&blocks)[WARPS], const Strip& strip, DiagonalScratch<WARPS>& scratch, int warp, int warps,
                        Solved solved) {
  Block own = blocks[0];
  if (warp > 0) {
#pragma unroll
    for (int p = 0; p + 1 < WARPS; ++p) {
      PivotBlock& pivots = scratch.pivots[p];
      const Split parts = split(blocks[p]);
      barrier_sync(PIVOTS_READY, 32 * (warps - p));
      const Block x = solve<REFINE>(blocks[p], parts, pivots.inverse(), [&] { return other_side(split(pivots.lower())); });
      const Split left = split(x), right = other_side(left);
      scratch.panel[warp].store(right);
      if (warp == p + 1 || p + 2 == WARPS) {
        barrier_arrive(PANEL_READY, 32 * (warps - p - 1));
        own = prompt_product(left, right);
        solved(p, right);
        strip.store(p, x);
        add(own, blocks[p + 1]);
        break;
      }
      solved(p, right);
      strip.store(p, x);
      barrier_sync(PANEL_READY, 32 * (warps - p - 1));
      // Blocks past the diagonal are updated too, as a branch for each would cost more; only the far half is skipped.
#pragma unroll
      for (int q = p + 1; q < WARPS; ++q)
        if (q < WARPS / 2 || p + 2 >= WARPS / 2 || warp >= WARPS / 2) add(blocks[q], product(left, scratch.panel[q].load()));
    }
  }
  scratch.pivots[warp].factor(own);
  barrier_arrive(PIVOTS_READY, 32 * (warps - warp));
}
