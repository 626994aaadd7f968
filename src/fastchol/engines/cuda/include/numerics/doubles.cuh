// The numerics of float64, on its own tensor cores. They round as FMA does, so nothing is split or left out: an operand
// is the bits of its fragment, a piece to each part, whether it stands left or right.
#pragma once
#include "numerics/policy.cuh"
#include "ptx/mma_float64.cuh"

struct DoubleNumerics {
  using Real = double;
  using Doubles = Fragment<double>;
  using Rounded = Operand<4>;
  using Precise = Rounded;
  using Omitted = NothingOmitted;

  static constexpr bool NEEDS_GUARD = false, IN_LAPS = false;
  static constexpr double INVERSE_SCALE = 1, DOUBTFUL_PIVOT = 0x1p-45;

  // Brings the diagonal entry into [1, 4), so that one threshold can judge any pivot or inverse.
  static DEVICE double scale_for(double diagonal) {
    const int exponent = __double2hiint(diagonal) >> 20 & 0x7ff;
    return __hiloint2double((1535 - (exponent + 1) / 2) << 20, 0);
  }

  static DEVICE Rounded rounded(const Doubles& x) {
    Rounded operand;
    each<4>([&](int i) {
      const double2 two = x.piece(i);
      operand.parts[i] =
          make_uint4(__double2loint(two.x), __double2hiint(two.x), __double2loint(two.y), __double2hiint(two.y));
    });
    return operand;
  }

  static DEVICE Doubles value(const Rounded& operand) {
    Doubles x;
    each<4>([&](int i) {
      const uint4& part = operand.parts[i];
      x.set_piece(i, {__hiloint2double(part.y, part.x), __hiloint2double(part.w, part.z)});
    });
    return x;
  }

  static DEVICE Rounded flipped(const Rounded& operand) { return operand; }

  static DEVICE Rounded negated(Rounded operand) {
    each<4>([&](int i) { operand.parts[i].y ^= 1u << 31, operand.parts[i].w ^= 1u << 31; });
    return operand;
  }

  static DEVICE Doubles updated(Doubles sum, const Rounded& left, const Rounded& right) {
    const Doubles a = value(left), b = value(right);
    each<4>([&](int i) {
      const int c = i / 2 * 2, half = i % 2;
      mma_float64(sum.v + 4 * half, {a.at(0, c), a.at(1, c), a.at(0, c + 1), a.at(1, c + 1)}, b.at(half, c),
                  b.at(half, c + 1));
    });
    return sum;
  }

  static DEVICE Doubles updated_promptly(const Doubles& sum, const Rounded& left, const Rounded& right) {
    return updated(sum, left, right);
  }

  static DEVICE Precise precise(const Doubles& fragment) { return rounded(fragment); }
  static DEVICE Precise right_hand_side(const Doubles& b) { return rounded(b); }
  static DEVICE bool repeats_errors(const Precise&) { return false; }

  // Where the columns of L are strongly coupled, its inverse amplifies rounding errors, so the residual is solved once
  // more.
  template <class Lower>
  static DEVICE Doubles solve(const Doubles& b, const Precise& right_hand_side, const Precise& inverse, Lower lower) {
    const Doubles x = updated({}, right_hand_side, inverse);
    if (__builtin_expect(!is_coupled(inverse), 1)) return x;
    return updated(x, rounded(updated(b, rounded(x), lower())), inverse);
  }

 private:
  // Whether any entry off the diagonal reaches 2, which sets the top bit of its exponent.
  static DEVICE bool is_coupled(const Precise& inverse) {
    const Doubles entries = value(inverse);
    u32 high_words = 0;
    each<8>([&](int i) {
      if (Doubles::row(i / 4) != Doubles::column(i % 4)) high_words |= __double2hiint(entries.at(i / 4, i % 4));
    });
    return __any_sync(ALL_LANES, high_words & 1u << 30);
  }
};
