// The pivot chain: fp32 column elimination by LANES lanes that hold ROWS rows each. Every kernel's pivots go through it.
//
// Row `slot * LANES + lane` lives in `a[slot]`. Rows past N are solved against the factor like any row below it.
// Entries above the diagonal may hold anything, and so may trailing rows: neither reaches an earlier row.
#pragma once
#include "ptx.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is uniform, so branches on it need no reconvergence.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

DEVICE float4& four_at(float* where) { return *reinterpret_cast<float4*>(where); }

DEVICE void load_four(float* to, const float* from) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

// `diagonal[slot]` repeats that row's diagonal entry. Column j of the result also lands at `columns[j * STRIDE + row]`.
//
// Each lane computes the next pivot for itself, from two entries fetched a column ahead. That leaves only multiply,
// FMA and inverse root on the recurrence; the column's trip through shared memory runs beside it.
template <int N, int LANES, int ROWS, int STRIDE, bool DENORMALS>
DEVICE void eliminate(float (&a)[ROWS][N], float (&diagonal)[ROWS], float first_pivot, float* columns) {
  const int lane = threadIdx.x % LANES;
  float root = inverse_root<DENORMALS>(first_pivot);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const int next = j + 1 < N ? j + 1 : j;
    const float below = __shfl_sync(ALL_LANES, a[next / LANES][j], next % LANES, LANES) * root;
    const float pivot = __shfl_sync(ALL_LANES, diagonal[next / LANES], next % LANES, LANES);
#pragma unroll
    for (int slot = j / LANES; slot < ROWS; ++slot) {
      a[slot][j] *= root;
      columns[j * STRIDE + slot * LANES + lane] = a[slot][j];
      diagonal[slot] = fmaf(-a[slot][j], a[slot][j], diagonal[slot]);
    }
    root = inverse_root<DENORMALS>(fmaf(-below, below, pivot));
    __syncwarp();
    float column[N];
#pragma unroll
    for (int k = (j + 2) / 4 * 4; k < N; k += 4) load_four(column + k, columns + j * STRIDE + k);
#pragma unroll
    for (int k = j + 1; k < N; ++k)
#pragma unroll
      for (int slot = k / LANES; slot < ROWS; ++slot)
        a[slot][k] = fmaf(-a[slot][j], k == j + 1 ? below : column[k], a[slot][k]);
  }
}
