// How 16x16 fragments enter the tensor cores: as a left operand in registers, and as a right operand in memory.
//
// Nothing bounds the entries of a general triangular matrix or of its solutions, so no scaling makes them always fit
// fp16. A float32 is therefore cut into three bfloat16 parts, which keep all its bits and its range.
#pragma once
#include "ptx/memory.cuh"
#include "solve/view.cuh"
#include "tile/fragment.cuh"
#if DOUBLE
#include "ptx/mma_float64.cuh"
#else
#include "ptx/bfloat16.cuh"
#endif

// In both precisions a lane has four adjacent columns here, as the library's fragments of floats do. No product can see
// that permutation, as long as the rows of a right operand are permuted alike.
using Entries = Fragment<Real>;
DEVICE int first_column() { return Fragment<float>::column(0); }
DEVICE int right_row(int half) { return Fragment<float>::row(half); }

#if DOUBLE
using LeftOperand = Entries;
DEVICE LeftOperand left_operand(const Entries& fragment) { return fragment; }

struct RightOperand {
  double2 pairs[2][2][32];

  DEVICE void store(const Entries& fragment) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i / 2][i % 2][lane_index()] = {fragment.at(i / 2, i % 2 * 2), fragment.at(i / 2, i % 2 * 2 + 1)};
  }
};

// sum + left times right transposed.
DEVICE Entries updated(Entries sum, const LeftOperand& left, const RightOperand& right) {
#pragma unroll
  for (int c = 0; c < 4; c += 2) {
    const double a[4] = {left.at(0, c), left.at(1, c), left.at(0, c + 1), left.at(1, c + 1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const double2 b = right.pairs[half][c / 2][lane_index()];
      mma_float64(sum.v + 4 * half, a, b.x, b.y);
    }
  }
  return sum;
}
#else
struct Parts {
  uint4 parts[3];  // the largest first
};

// The share of a sum that the tensor cores cut off, on average. Right operands are made larger by it, or else the
// errors of terms of one sign would add up. It is under a float's last bit, so a sum that is exact stays so.
constexpr float TRUNCATION = 0x1.5p-25f;

// Of the fragment times 1 + `excess`.
DEVICE Parts parts_of(const Entries& whole, float excess = 0) {
  Entries rest = whole;
  Parts all;
  each<3>([&](int part) {
    if (part == 2 && excess != 0) each<8>([&](int i) { rest.v[i] = fmaf(whole.v[i], excess, rest.v[i]); });
    u32 pairs[4];
    each<4>([&](int i) {
      pairs[i] = pack_bfloat16(rest.v[2 * i], rest.v[2 * i + 1]);
      rest.v[2 * i] -= __uint_as_float(pairs[i] << 16), rest.v[2 * i + 1] -= __uint_as_float(pairs[i] & 0xffff0000);
    });
    all.parts[part] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  });
  return all;
}

struct Scales {
  float scales[2];  // by which the products of this lane's two rows count

  DEVICE Entries added(Entries sum, const Entries& terms) const {
    each<8>([&](int i) { sum.v[i] = fmaf(terms.v[i], scales[i / 2 % 2], sum.v[i]); });
    return sum;
  }
};

struct LeftOperand : Parts, Scales {};

// The last part of a number under 2^-110 would underflow, so rows with nothing but tiny numbers are lifted first.
DEVICE LeftOperand left_operand(Entries x) {
  float scales[2];
  each<2>([&](int half) {
    const float most =
        fmaxf(fmaxf(fabsf(x.at(half, 0)), fabsf(x.at(half, 1))), fmaxf(fabsf(x.at(half, 2)), fabsf(x.at(half, 3))));
    const bool tiny = (__ballot_sync(ALL_LANES, most >= 0x1p-64f) & 15 << (lane_index() & 28)) == 0;
    each<4>([&](int c) { x.at(half, c) *= tiny ? 0x1p40f : 1; });
    scales[half] = tiny ? 0x1p-40f : 1;
  });
  return {parts_of(x), scales[0], scales[1]};
}

// 8x8 core matrices, for ldmatrix and wgmma alike.
template <int PARTS>
struct alignas(16) Cores {
  u32 cores[2][PARTS][2][32];  // by half of the rows, part, and half of the depth

  // From the parts of a left operand.
  DEVICE void store_parts(const uint4 (&parts)[PARTS]) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const uint4& pairs = parts[part];
      cores[0][part][0][lane_index()] = pairs.x, cores[1][part][0][lane_index()] = pairs.y;
      cores[0][part][1][lane_index()] = pairs.z, cores[1][part][1][lane_index()] = pairs.w;
    }
  }

  DEVICE uint4 load(int part) const {
    return load_matrices(&cores[lane_index() / 16][part][lane_index() / 8 % 2][lane_index() % 8 * 4]);
  }
};

struct RightOperand : Cores<3> {
  DEVICE void store(const Entries& fragment) { store_parts(parts_of(fragment, TRUNCATION).parts); }
};

// Calls multiply(left part, right part) for the six products that reach float32's last bit. Tensor cores truncate as
// they add, so the small ones come first, and every 16 terms start a fresh sum.
template <class Multiply>
DEVICE void for_each_product(Multiply multiply) {
  multiply(2, 0), multiply(0, 2), multiply(1, 1), multiply(1, 0), multiply(0, 1), multiply(0, 0);
}

// sum + left times right transposed.
DEVICE Entries updated(Entries sum, const LeftOperand& left, const RightOperand& right) {
  const uint4 parts[3] = {right.load(0), right.load(1), right.load(2)};
  Entries terms = {};
  for_each_product([&](int mine, int theirs) {
    mma_bfloat16(terms.v, left.parts[mine], parts[theirs].x, parts[theirs].y);
    mma_bfloat16(terms.v + 4, left.parts[mine], parts[theirs].z, parts[theirs].w);
  });
  return left.added(sum, terms);
}
#endif
