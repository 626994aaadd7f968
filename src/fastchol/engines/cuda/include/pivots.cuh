// The pivot chain: fp32 elimination of N columns by LANES lanes that hold a row each. Every kernel's pivots go through
// it.
//
// Rows past N are solved against the factor like any row below it. Entries above the diagonal may hold anything, and so
// may trailing rows: neither reaches an earlier row.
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

// `diagonal` repeats the row's diagonal entry. Column j of the result also lands at `columns[j * STRIDE + row]`.
//
// Each lane computes the next pivot for itself, from two entries fetched a column ahead. That leaves only multiply,
// FMA and inverse root on the recurrence; the column's trip through shared memory runs beside it.
template <int N, int LANES, int STRIDE, bool DENORMALS>
DEVICE void eliminate(float (&a)[N], float diagonal, float first_pivot, float* columns) {
  float root = inverse_root<DENORMALS>(first_pivot);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const float below = j + 1 < N ? __shfl_sync(ALL_LANES, a[j], j + 1, LANES) * root : 0;
    const float pivot = j + 1 < N ? __shfl_sync(ALL_LANES, diagonal, j + 1, LANES) : 0;
    a[j] *= root;
    columns[j * STRIDE + threadIdx.x % LANES] = a[j];
    __syncwarp();
    if (j + 1 == N) return;
    diagonal = fmaf(-a[j], a[j], diagonal);
    root = inverse_root<DENORMALS>(fmaf(-below, below, pivot));
    float column[N];
#pragma unroll
    for (int k = (j + 2) / 4 * 4; k < N; k += 4) load_four(column + k, columns + j * STRIDE + k);
#pragma unroll
    for (int k = j + 1; k < N; ++k) a[k] = fmaf(-a[j], k == j + 1 ? below : column[k], a[k]);
  }
}
