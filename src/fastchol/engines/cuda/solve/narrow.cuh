// A tile of T is "narrow" if its entries are all of about one size. Then two fp16 parts serve, and a product is three
// instead of six.
//
// One power of two brings the tile's largest entry just under 2^15, and another does so for each line's unknowns in two
// steps. An entry of either is then off by at most 2^-22 of itself or 2^-39 of that largest one. The second kind of
// error does not show: a line's largest unknown meets an entry of at least 2^-14 times the tile's largest.
#pragma once
#include "numerics/split.cuh"
#include "solve/operands.cuh"

// Among 16384 random entries a few are small by chance. A small row or column has 128.
constexpr float SMALL_SHARE = 0x1p-14f, LEAST_SHARE = 0x1p-22f;
constexpr u32 MOST_SMALL_ENTRIES = 16;
constexpr float LEAST_LARGEST = 0x1p-112f;  // so that a scale is a normal number

// The power of two that brings `largest` into [2^14, 2^15) when divided by.
DEVICE float unit_for(float largest) { return __uint_as_float((__float_as_uint(largest) & 0x7f800000) - (14 << 23)); }
DEVICE float inverse_of_unit(float unit) { return __uint_as_float(0x7f000000 - __float_as_uint(unit)); }

struct NarrowOperand : Cores<2> {
  DEVICE void store(const Entries& scaled) { store_parts(split(scaled, TRUNCATION).parts); }
};

// The left operands of two steps.
struct NarrowPair : Scales {
  Split steps[2];

  // `unit` is the tile's.
  DEVICE NarrowPair(Entries first, Entries second, float unit) {
    // The product of the two units must not underflow.
    const float least = fmaxf(LEAST_LARGEST, 0x1p-135f * inverse_of_unit(unit));
    each<2>([&](int half) {
      float most = least;
      each<4>([&](int c) { most = fmaxf(most, fmaxf(fabsf(first.at(half, c)), fabsf(second.at(half, c)))); });
      each<2>([&](int i) { most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 1 << i)); });
      const float own = unit_for(most), by = inverse_of_unit(own);
      each<4>([&](int c) { first.at(half, c) *= by, second.at(half, c) *= by; });
      scales[half] = own * unit;
    });
    steps[0] = split(first), steps[1] = split(second);
  }

  // Calls multiply(left part, right part) for one step's products, the small ones first.
  template <class Multiply>
  static DEVICE void for_each_product(Multiply multiply) {
    multiply(LOW, HIGH), multiply(HIGH, LOW), multiply(HIGH, HIGH);
  }
};
