// 16x16 blocks held by one warp in tensor-core layout, and their products.
//
// Rows and columns are both permuted against the hardware's numbering, which no product can see. That gives a lane four
// adjacent columns of two rows, so that it moves 16 bytes at a time.
#pragma once
#include "pivots.cuh"

DEVICE int fragment_row(int half) { return lane_index() / 8 * 4 + 2 * half + lane_index() / 4 % 2; }
DEVICE int fragment_column() { return lane_index() % 4 * 4; }

struct Block {
  float v[8];

  // The entry at fragment_row(half), fragment_column() + c.
  DEVICE float& at(int half, int c) { return v[c / 2 * 4 + 2 * half + c % 2]; }
  DEVICE float at(int half, int c) const { return v[c / 2 * 4 + 2 * half + c % 2]; }

  DEVICE float4 row(int half) const { return make_float4(at(half, 0), at(half, 1), at(half, 2), at(half, 3)); }
  DEVICE void set_row(int half, const float4& four) {
    at(half, 0) = four.x, at(half, 1) = four.y, at(half, 2) = four.z, at(half, 3) = four.w;
  }
};

// A block as the sum of two fp16 blocks, 22 bits in all.
struct Split {
  uint4 high, low;
};

DEVICE void split_pair(float first, float second, u32& high, u32& low) {
  high = pack_halves(first, second);
  const float2 rounded = unpack_halves(high);
  low = pack_halves(first - rounded.x, second - rounded.y);
}

// In the register order of a product's left operand.
DEVICE Split split(const Block& block) {
  Split parts;
  split_pair(block.v[0], block.v[1], parts.high.x, parts.low.x);
  split_pair(block.v[2], block.v[3], parts.high.y, parts.low.y);
  split_pair(block.v[4], block.v[5], parts.high.z, parts.low.z);
  split_pair(block.v[6], block.v[7], parts.high.w, parts.low.w);
  return parts;
}

// The block that a left operand stands for; without BOTH, its high part alone.
template <bool BOTH>
DEVICE Block joined(const Split& parts) {
  const u32 high[4] = {parts.high.x, parts.high.y, parts.high.z, parts.high.w};
  const u32 low[4] = {parts.low.x, parts.low.y, parts.low.z, parts.low.w};
  Block block;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 large = unpack_halves(high[i]), small = unpack_halves(low[i]);
    block.v[2 * i] = BOTH ? large.x + small.x : large.x, block.v[2 * i + 1] = BOTH ? large.y + small.y : large.y;
  }
  return block;
}

// Turns a left operand into a right one, and back.
DEVICE uint4 other_side(const uint4& part) { return make_uint4(part.x, part.z, part.y, part.w); }
DEVICE Split other_side(const Split& parts) { return {other_side(parts.high), other_side(parts.low)}; }

// The same with the sign flipped: what an update multiplies by.
DEVICE uint4 opposite(const uint4& part) {
  constexpr u32 SIGNS = 0x80008000;
  return other_side(make_uint4(part.x ^ SIGNS, part.y ^ SIGNS, part.z ^ SIGNS, part.w ^ SIGNS));
}
DEVICE Split opposite(const Split& parts) { return {opposite(parts.high), opposite(parts.low)}; }

// A right operand in memory; without BOTH, only its high part. `publish` and `peek` may race with each other.
struct StoredSplit {
  uint4 high[32], low[32];

  template <bool BOTH>
  DEVICE Split load() const {
    return {high[lane_index()], BOTH ? low[lane_index()] : uint4{}};
  }

  template <bool BOTH>
  DEVICE void store(const Split& parts) {
    high[lane_index()] = parts.high;
    if (BOTH) low[lane_index()] = parts.low;
  }

  template <bool BOTH>
  DEVICE Split peek() const {
    return {load_relaxed(high + lane_index()), BOTH ? load_relaxed(low + lane_index()) : uint4{}};
  }

  template <bool BOTH>
  DEVICE void publish(const Split& parts) {
    store_relaxed(high + lane_index(), parts.high);
    if (BOTH) store_relaxed(low + lane_index(), parts.low);
  }
};

// sum += left times right transposed.
DEVICE void multiply_add(Block& sum, const uint4& left, const uint4& right) {
  mma(sum.v, left, right.x, right.y);
  mma(sum.v + 4, left, right.z, right.w);
}

// Tensor cores truncate as they add. Small terms first and a fresh sum leave one truncation that matters. The product
// of the low parts is worth an ulp or two, which shows only beside the small residuals of small matrices.
DEVICE Block product(const Split& left, const Split& right) {
  Block sum = {};
  if (FOUR_PRODUCTS) multiply_add(sum, left.low, right.low);
  multiply_add(sum, left.low, right.high);
  multiply_add(sum, left.high, right.low);
  multiply_add(sum, left.high, right.high);
  return sum;
}

DEVICE Block sum_of(Block sum, const Block& term) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum.v[i] += term.v[i];
  return sum;
}

DEVICE Block scaled(Block block, float by) {
#pragma unroll
  for (int i = 0; i < 8; ++i) block.v[i] *= by;
  return block;
}

// block + left times right transposed: three products in FULL precision, else one.
template <bool FULL>
DEVICE Block updated(Block block, const Split& left, const Split& right) {
  if constexpr (FULL) return sum_of(block, product(left, right));
  multiply_add(block, left.high, right.high);
  return block;
}

// start + `product`, for the pivot chain: fewer products wait for each other.
DEVICE Block prompt_product(const Split& left, const Split& right, Block start = {}) {
  Block small = {};
  if (FOUR_PRODUCTS) multiply_add(small, left.low, right.low);
  multiply_add(small, left.low, right.high);
  multiply_add(start, left.high, right.high);
  multiply_add(small, left.high, right.low);
  return sum_of(start, small);
}
