// A fragment of floats as the sum of two fp16 parts, 22 bits in all, and the products of such parts.
//
// A product is left times right transposed. The two operands differ only in the order of their registers.
#pragma once
#include "ptx/arithmetic.cuh"
#include "tile/operand.cuh"

using Floats = Fragment<float>;
using Split = Operand<2>;
enum Part { HIGH, LOW };

// `pin` for every entry of a fragment, or of an array of them.
DEVICE void pin_all(Floats& fragment) {
  each<8>([&](int i) { pin(fragment.v[i]); });
}
template <class Element, int COUNT>
DEVICE void pin_all(Element (&array)[COUNT]) {
  each<COUNT>([&](int i) { pin_all(array[i]); });
}

// The nearest fp16 numbers, as one part of a left operand.
DEVICE uint4 halves_of(const Floats& fragment) {
  const float* v = fragment.v;
  return {pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
}

// What one part of a left operand stands for.
DEVICE Floats widened(const uint4& part) {
  const float2 x = unpack_halves(part.x), y = unpack_halves(part.y), z = unpack_halves(part.z),
               w = unpack_halves(part.w);
  return {x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y};
}

// As a left operand, of the fragment times 1 + `excess`. Float32 could not hold so small a change, but the low part
// can.
DEVICE Split split(const Floats& fragment, float excess = 0) {
  const uint4 high = halves_of(fragment);
  Floats rest = widened(high);
  each<8>([&](int i) {
    const float whole = fragment.v[i], left = whole - rest.v[i];
    rest.v[i] = excess ? fma(whole, excess, left) : left;
  });
  return {high, halves_of(rest)};
}

// A split whose high parts, in each row, are multiples of 2^-12 times its largest entry's power of two. The tensor
// cores add up products of such parts without cutting any off.
DEVICE Split split_on_grid(const Floats& fragment) {
  Floats coarse;
  each<2>([&](int half) {
    float largest = 0;
    each<4>([&](int c) { largest = fmaxf(largest, fabs(fragment.at(half, c))); });
    each<2>([&](int i) { largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1 + i)); });
    const float rounder = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1.8p11f;
    each<4>([&](int c) { coarse.at(half, c) = fragment.at(half, c) + rounder - rounder; });
  });
  const uint4 high = halves_of(coarse);
  return {high, halves_of(fragment + widened(high) * -1.0f)};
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

// The same for the pivot chain: two sums side by side, so that fewer products wait for each other.
template <bool FOURTH>
DEVICE Floats prompt_product(const Split& left, const Split& right) {
  Floats large = {}, small = {};
  multiply_add(large, left.parts[LOW], right.parts[HIGH]);
  if (FOURTH) multiply_add(small, left.parts[LOW], right.parts[LOW]);
  multiply_add(large, left.parts[HIGH], right.parts[HIGH]);
  multiply_add(small, left.parts[HIGH], right.parts[LOW]);
  return large + small;
}

// For each of a strip's rows, the sum of the squares of its low parts. Without the fourth product these are missing
// from the updates, and unlike its other terms they never cancel: every pivot would come out too large.
struct LowSquares {
  Floats sums = {};  // only the diagonal counts, and eight lanes have two entries of it each
  float earlier[2] = {};

  DEVICE void add(const Split& left) {
    const uint4& low = left.parts[LOW];
    multiply_add(sums, low, uint4{low.x, low.z, low.y, low.w});
  }

  // From one task of a row of tiles to the next, through 16 floats of global memory.
  DEVICE void resume(const float* rows) {
    each<2>([&](int half) { earlier[half] = __uint_as_float(load_relaxed(words(rows) + Floats::row(half))); });
  }

  DEVICE void save(float* rows) const {
    each<2>([&](int half) {
      const float sum = on_diagonal(half, 2 * half) ? sums.at(half, 2 * half) : sums.at(half, 2 * half + 1);
      store_if(lane_index() % 4 == lane_index() / 8, rows + Floats::row(half), earlier[half] + sum);
    });
  }

  DEVICE void start_from(const float*, int) {}

  DEVICE void subtract_from(Floats& pivots) const {
    each<4>([&](int c) {
      if (on_diagonal(c / 2, c)) pivots.at(c / 2, c) -= earlier[c / 2] + sums.at(c / 2, c);
    });
  }

 private:
  static DEVICE bool on_diagonal(int half, int c) { return Floats::row(half) == Floats::column(c); }
  static DEVICE const u32* words(const float* floats) { return reinterpret_cast<const u32*>(floats); }
};
