// The numerics of float64 for long rows. Tensor cores add each square straight to its diagonal entry, which loses all
// that are under half its ulp. So the pivots are made from sums that are kept apart.
#pragma once
#include "numerics/doubles.cuh"
#include "product/laps.cuh"

// The sum of the squares in each of a strip's rows, as a coarse part that is exact and a fine one for what that rounds
// off. Four lanes share two rows, and each of them holds one of those four numbers from earlier tasks.
class RowSquares {
  static constexpr double GRID = 8;  // above any scaled diagonal entry, so that a coarse part keeps one exponent
  double coarse[2] = {GRID, GRID}, fine[2] = {}, earlier = 0;

  // Part 0 is the coarse one.
  DEVICE double total(int half, int part) const {
    double sum = (part ? fine[half] : coarse[half] - GRID) + (lane_index() % 4 == 2 * half + part ? earlier : 0);
    each<2>([&](int i) { sum += __shfl_xor_sync(ALL_LANES, sum, 1 + i); });
    return sum;
  }

 public:
  using Doubles = Fragment<double>;

  DEVICE void add(const Operand<4>& left) {
    const Doubles x = DoubleNumerics::value(left);
    each<2>([&](int half) {
      double sum = x.at(half, 0) * x.at(half, 0);
      each<3>([&](int c) { sum = fma(x.at(half, c + 1), x.at(half, c + 1), sum); });
      coarse[half] = carried(coarse[half], sum), fine[half] += sum;
    });
  }

  // From one task of a row of tiles to the next, through 32 doubles of global memory.
  DEVICE void resume(const double* notes) {
    earlier = __longlong_as_double(load_relaxed(reinterpret_cast<const u64*>(notes) + lane_index()));
  }

  DEVICE void save(double* notes) const {
    each<4>([&](int i) { store_if(lane_index() % 4 == i, notes + lane_index(), total(i / 2, i % 2)); });
  }

  // In a diagonal tile, after `resume`: its scaled diagonal entries, as they were before any update.
  DEVICE void start_from(const double* diagonal, int strip) {
    if (lane_index() % 2 == 0) earlier -= diagonal[16 * strip + Doubles::row(lane_index() / 2 % 2)];
  }

  // Replaces the diagonal.
  DEVICE void subtract_from(Doubles& pivots) const {
    each<2>([&](int half) {
      const double pivot = 0 - total(half, 0) - total(half, 1);
      each<2>([&](int i) {
        if (Doubles::row(half) == Doubles::column(2 * half + i)) pivots.at(half, 2 * half + i) = pivot;
      });
    });
  }
};

struct LongRowNumerics : DoubleNumerics {
  using Omitted = RowSquares;
};
