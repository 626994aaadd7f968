// A warp's 16 rows of a tile, between global memory and registers.
//
// In registers a strip is scaled. Row and column i are multiplied by the power of two that brings A[i][i]
// into [2^12, 2^14): exact, and every entry of the matrix and of its factor then fits fp16. Rows past the
// matrix's end load as zeros and are never stored.
#pragma once
#include "fragment.cuh"

DEVICE float scale_for(float diagonal) {
  const u32 exponent = __float_as_uint(diagonal) >> 23 & 0xff;
  return __uint_as_float((197 - (exponent + 1) / 2) << 23);
}

DEVICE float reciprocal_of_power(float power_of_two) { return __uint_as_float(0x7f000000 - __float_as_uint(power_of_two)); }

// The first `count` of four adjacent floats; where rows are ALIGNED, all four or none.
DEVICE float4 load_piece(const float* from, int count) {
  float4 four = make_float4(0, 0, 0, 0);
  if constexpr (ALIGNED) {
    if (count > 0) four = __ldcs(reinterpret_cast<const float4*>(from));
  } else {
    if (count > 0) four.x = __ldg(from);
    if (count > 1) four.y = __ldg(from + 1);
    if (count > 2) four.z = __ldg(from + 2);
    if (count > 3) four.w = __ldg(from + 3);
  }
  return four;
}

DEVICE void store_piece(float* to, int count, const float4& four) {
  if constexpr (ALIGNED) {
    store_once_if(count > 0, to, four);
  } else {
    if (count > 0) to[0] = four.x;
    if (count > 1) to[1] = four.y;
    if (count > 2) to[2] = four.z;
    if (count > 3) to[3] = four.w;
  }
}

struct Strip {
  float* output[2];  // this lane's two rows, at its columns of the first block
  int room[2];       // columns from there to the end of the row; none in a row past the end
  float unscale[2];
  float diagonal;    // lanes 0 to 15: the scaled input diagonal of the strip's rows

  // Reads strip `warp` of the tile whose corner is (top, left): from the input, or, if `resumed`, from the factor's place,
  // where an update has left it scaled. All WARPS warps call this together.
  template <int WARPS>
  DEVICE void load(Block (&blocks)[WARPS], const float* input, float* factor, int n, int top, int left, int warp,
                   float* column_scales, bool resumed = false) {
    const float* source = resumed ? factor : input;
    const int lane = lane_index();
    const int index = (lane < 16 ? top : left) + 16 * warp + lane % 16;
    diagonal = index < n ? __ldg(input + u64(index) * (n + 1)) : 1.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = top + 16 * warp + fragment_row(half), column = left + fragment_column();
      const u64 offset = u64(row) * n + column;
      const int lower = row < n ? row + 1 - column : 0;
      output[half] = factor + offset;
      room[half] = row < n ? n - column : 0;
#pragma unroll
      for (int q = 0; q < WARPS; ++q) blocks[q].set_row(half, load_piece(source + offset + 16 * q, lower - 16 * q));
    }
    if (top == left) {
#pragma unroll
      for (int q = 1; q < WARPS; ++q)
        if (q > warp) store(q, Block{}, false);
    }

    const float scale = scale_for(diagonal);
    diagonal = diagonal * scale * scale;
    if (lane >= 16) column_scales[16 * warp + lane - 16] = resumed ? 1.0f : scale;
    barrier_sync(1, 32 * WARPS);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_scale = __shfl_sync(ALL_LANES, scale, fragment_row(half));
      unscale[half] = reciprocal_of_power(row_scale);
#pragma unroll
      for (int q = 0; q < WARPS; ++q) {
        float across[4];
        load_four(across, column_scales + 16 * q + fragment_column());
#pragma unroll
        for (int c = 0; c < 4; ++c) blocks[q].at(half, c) = blocks[q].at(half, c) * (resumed ? 1.0f : row_scale) * across[c];
      }
    }
  }

  // Writes block q of the factor.
  DEVICE void store(int q, const Block& block, bool scaled = true) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 four = block.row(half);
      const float by = scaled ? unscale[half] : 1.0f;
      store_piece(output[half] + 16 * q, room[half] - 16 * q, make_float4(four.x * by, four.y * by, four.z * by, four.w * by));
    }
  }
};
