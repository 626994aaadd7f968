// A fragment of floats as the sum of two fp16 parts, 22 bits in all, and the products of such parts.
//
// A product is left times right transposed. The two operands differ only in the order of their registers.
#pragma once
#include "ptx/arithmetic.cuh"
#include "tile/operand.cuh"

using Floats = Fragment<float>;
using Split = Operand<2>;
enum Part { HIGH, LOW };

DEVICE void split_pair(float first, float second, u32& high, u32& low) {
  high = pack_halves(first, second);
  const float2 rounded = unpack_halves(high);
  low = pack_halves(first - rounded.x, second - rounded.y);
}

// As a left operand.
DEVICE Split split(const Floats& fragment) {
  uint4 high, low;
  split_pair(fragment.v[0], fragment.v[1], high.x, low.x);
  split_pair(fragment.v[2], fragment.v[3], high.y, low.y);
  split_pair(fragment.v[4], fragment.v[5], high.z, low.z);
  split_pair(fragment.v[6], fragment.v[7], high.w, low.w);
  return {high, low};
}

// What one part of a left operand stands for.
DEVICE Floats widened(const uint4& part) {
  const float2 x = unpack_halves(part.x), y = unpack_halves(part.y), z = unpack_halves(part.z),
               w = unpack_halves(part.w);
  return {x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y};
}

// sum += left times right transposed.
DEVICE void multiply_add(Floats& sum, const uint4& left, const uint4& right) {
  mma(sum.v, left, right.x, right.y);
  mma(sum.v + 4, left, right.z, right.w);
}

// Tensor cores truncate as they add. Small terms first and a fresh sum leave one truncation that matters. The FOURTH
// product, of the two low parts, is worth an ulp or two, which shows only beside the small residuals of small matrices.
template <bool FOURTH>
DEVICE Floats product(const Split& left, const Split& right) {
  Floats sum = {};
  if (FOURTH) multiply_add(sum, left.parts[LOW], right.parts[LOW]);
  multiply_add(sum, left.parts[LOW], right.parts[HIGH]);
  multiply_add(sum, left.parts[HIGH], right.parts[LOW]);
  multiply_add(sum, left.parts[HIGH], right.parts[HIGH]);
  return sum;
}

// start + `product`, for the pivot chain: fewer products wait for each other.
template <bool FOURTH>
DEVICE Floats prompt_product(const Split& left, const Split& right, Floats start = {}) {
  Floats small = {};
  if (FOURTH) multiply_add(small, left.parts[LOW], right.parts[LOW]);
  multiply_add(small, left.parts[LOW], right.parts[HIGH]);
  multiply_add(start, left.parts[HIGH], right.parts[HIGH]);
  multiply_add(small, left.parts[HIGH], right.parts[LOW]);
  return start + small;
}
