#pragma once
#include <array>

#include "ptx/base.cuh"

inline void mma_float64(double* d, const double (&a)[4], double b0, double b1) {
  for (int deep = 0; deep < 2; ++deep) {
    const auto of = machine::exchange(std::array<double, 3>{a[2 * deep], a[2 * deep + 1], deep ? b1 : b0});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; ++i)
      for (int k = 0; k < 4; ++k) d[i] = std::fma(of(4 * g + k)[i / 2], of(8 * t + i % 2 * 4 + k)[2], d[i]);
  }
}
