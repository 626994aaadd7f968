// The two precisions for float32, both on fp16 tensor cores. Each is a `Numerics`, the policy that tells the rest of
// the library how fragments are scaled, rounded, multiplied and solved:
//
//   Real, Rounded, Precise   the entries; an operand of the updates; an operand of the solves
//   scale_for(A[i][i])       the power of two for row and column i
//   rounded(x), value(left)  from a solved fragment to a left operand, and back
//   flipped, negated         from a left operand to a right one or back, the second with its sign changed
//   updated(sum, l, r)       sum + l times r transposed; `updated_promptly` is the same for the pivot chain
//   precise(x)               a pivot fragment or its inverse, times INVERSE_SCALE, as a left operand
//   right_hand_side(B)       what `solve` needs of B, which can be made before the inverse is known
//   solve(B, ...)            the X with X L' = B, from the inverse of L as a right operand and `lower()`, which is -L
#pragma once
#include "numerics/split.cuh"

struct HalfNumerics {
  using Real = float;
  using Precise = Split;

  static constexpr float INVERSE_SCALE = 128;  // puts the inverse of a perfectly conditioned pivot fragment in (1, 2]

  // Brings the diagonal entry into [2^12, 2^14). Every entry of the matrix and of its factor then fits fp16.
  static DEVICE float scale_for(float diagonal) {
    const u32 exponent = __float_as_uint(diagonal) >> 23 & 0xff;
    return __uint_as_float((197 - (exponent + 1) / 2) << 23);
  }

  template <int PARTS>
  static DEVICE Operand<PARTS> flipped(Operand<PARTS> operand, u32 signs = 0) {
    each<PARTS>([&](int i) {
      uint4& part = operand.parts[i];
      part = {part.x ^ signs, part.z ^ signs, part.y ^ signs, part.w ^ signs};
    });
    return operand;
  }

  template <int PARTS>
  static DEVICE Operand<PARTS> negated(const Operand<PARTS>& operand) {
    return flipped(operand, 0x80008000);
  }

  static DEVICE Split precise(const Floats& fragment) { return split(fragment); }
  static DEVICE Split right_hand_side(const Floats& b) { return split(b * (1 / INVERSE_SCALE)); }
};

// Updates are single products of 11 bits, summed inside the tensor cores. A guard must check the result.
struct FastNumerics : HalfNumerics {
  using Rounded = Operand<1>;
  static constexpr bool NEEDS_GUARD = true;

  static DEVICE Rounded rounded(const Floats& x) { return {split(x).parts[HIGH]}; }
  static DEVICE Floats value(const Rounded& left) { return widened(left.parts[HIGH]); }

  static DEVICE Floats updated(Floats sum, const Rounded& left, const Rounded& right) {
    multiply_add(sum, left.parts[HIGH], right.parts[HIGH]);
    return sum;
  }

  static DEVICE Floats updated_promptly(const Floats& sum, const Rounded& left, const Rounded& right) {
    return updated(sum, left, right);
  }

  template <class Lower>
  static DEVICE Floats solve(const Floats&, const Split& right_hand_side, const Split& inverse, Lower) {
    return prompt_product<false>(right_hand_side, inverse);
  }
};

// Updates are three or four products of 22 bits together, summed in float32 after every step.
template <bool FOUR>
struct FullNumerics : HalfNumerics {
  using Rounded = Split;
  static constexpr bool NEEDS_GUARD = false, FOURTH = FOUR;

  static DEVICE Split rounded(const Floats& x) { return split(x); }
  static DEVICE Floats value(const Split& left) { return widened(left.parts[HIGH]) + widened(left.parts[LOW]); }

  static DEVICE Floats updated(const Floats& sum, const Split& left, const Split& right) {
    return sum + product<FOURTH>(left, right);
  }

  static DEVICE Floats updated_promptly(const Floats& sum, const Split& left, const Split& right) {
    return prompt_product<FOURTH>(left, right, sum);
  }

  // The inverse of an ill-conditioned L amplifies rounding errors, so there the residual is solved once more.
  template <class Lower>
  static DEVICE Floats solve(const Floats& b, const Split& right_hand_side, const Split& inverse, Lower lower) {
    const Floats x = prompt_product<FOURTH>(right_hand_side, inverse);
    if (__builtin_expect(!amplifies(inverse.parts[HIGH]), 1)) return x;
    const Split left = split(x), factor = lower();
    Floats residual = b;  // the large terms cancel first, so that little is left to truncate
    multiply_add(residual, left.parts[HIGH], factor.parts[HIGH]);
    multiply_add(residual, left.parts[HIGH], factor.parts[LOW]);
    multiply_add(residual, left.parts[LOW], factor.parts[HIGH]);
    multiply_add(residual, left.parts[LOW], factor.parts[LOW]);
    return value(left) + product<FOURTH>(HalfNumerics::right_hand_side(residual), inverse);
  }

 private:
  // Whether any entry of a scaled inverse reaches 4. Adding 0x3c00 carries such an fp16 magnitude into the sign bit.
  static DEVICE bool amplifies(const uint4& inverse) {
    const auto carry = [](u32 pair) { return (pair & 0x7fff7fff) + 0x3c003c00; };
    return __any_sync(ALL_LANES,
                      (carry(inverse.x) | carry(inverse.y) | carry(inverse.z) | carry(inverse.w)) & 0x80008000);
  }
};
