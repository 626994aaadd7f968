// A warp's 16 rows of a tile, between global memory and registers.
//
// In registers a strip is scaled. Row and column i are multiplied by the power of two that brings A[i][i]
// into [2^12, 2^14): exact, and every entry of the matrix and of its factor then fits fp16. Entries above the
// diagonal or past the matrix's end may hold anything: they reach no other entry, and are never stored.
#pragma once
#include "fragment.cuh"

DEVICE float scale_for(float diagonal) {
  const u32 exponent = __float_as_uint(diagonal) >> 23 & 0xff;
  return __uint_as_float((197 - (exponent + 1) / 2) << 23);
}

DEVICE float reciprocal_of_power(float power_of_two) {
  return __uint_as_float(0x7f000000 - __float_as_uint(power_of_two));
}

// Where rows are ALIGNED, a lane moves its own four columns. Elsewhere it can only move single floats, so a block
// passes through this, and neighbouring lanes touch neighbouring addresses: entry i of a lane is at 2 * i + lane / 16,
// lane % 16.
struct Transposer {
  alignas(16) float cell[ALIGNED ? 4 : 256];
};

struct Strip {
  float* output;  // this lane's first entry of the first block
  int n;
  int rows, columns;  // from there to the matrix's edges
  int lower;          // and to the diagonal, inclusive
  float unscale[2];
  Transposer* transposers;  // one for each warp of the block

  Strip() = default;

  // The strip from (top, left) on, to be stored at `corner` in rows of n.
  DEVICE Strip(float* corner, int n, int top, int left, Transposer* transposers) : n(n), transposers(transposers) {
    const int row = top + own_row(), column = left + own_column();
    output = corner + own_offset(), rows = n - row, columns = n - column, lower = row + 1 - column;
  }

  // `corner` is the strip's first entry in a matrix.
  template <int COUNT>
  DEVICE void load(Block (&blocks)[COUNT], const float* corner) const {
#pragma unroll
    for (int q = 0; q < COUNT; ++q)
#pragma unroll
      for (int i = 0; i < (ALIGNED ? 2 : 8); ++i) {
        const float* from = corner + own_offset() + 2 * i * n + 16 * q;
        const bool inside = 2 * i < rows && 16 * q < lower + 2 * i;
        if constexpr (ALIGNED) blocks[q].set_row(i, inside ? __ldcs(reinterpret_cast<const float4*>(from)) : float4{});
        else blocks[q].v[i] = inside ? __ldcs(from) : 0.0f;
      }
  }

  // Brings loaded blocks into their working form. With `scaled`, an update has already applied the scales.
  template <int COUNT>
  DEVICE void scale(Block (&blocks)[COUNT], const float* row_scales, const float* column_scales, bool scaled = false) {
    const float down[2] = {row_scales[fragment_row(0)], row_scales[fragment_row(1)]};
    unscale[0] = reciprocal_of_power(down[0]), unscale[1] = reciprocal_of_power(down[1]);
    if constexpr (!ALIGNED) {
#pragma unroll
      for (int q = 0; q < COUNT; ++q) blocks[q] = to_fragment(blocks[q]);
    }
    if (scaled) return;
#pragma unroll
    for (int q = 0; q < COUNT; ++q) {
      float across[4];
      load_four(across, column_scales + 16 * q + fragment_column());
#pragma unroll
      for (int i = 0; i < 8; ++i) blocks[q].at(i / 4, i % 4) = blocks[q].at(i / 4, i % 4) * down[i / 4] * across[i % 4];
    }
  }

  DEVICE void store_zeros(int first, int end) const {
#pragma unroll 1
    for (int q = first; q < end; ++q) write(q, Block{});
  }

  // Writes block q of the factor.
  DEVICE void store(int q, Block block) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) block.at(i / 4, i % 4) *= unscale[i / 4];
    write(q, ALIGNED ? block : from_fragment(block));
  }

 private:
  static DEVICE int own_row() { return ALIGNED ? fragment_row(0) : lane_index() / 16; }
  static DEVICE int own_column() { return ALIGNED ? fragment_column() : lane_index() % 16; }
  DEVICE int own_offset() const { return own_row() * n + own_column(); }

  DEVICE void write(int q, const Block& block) const {
#pragma unroll
    for (int i = 0; i < (ALIGNED ? 2 : 8); ++i) {
      const bool inside = 2 * i < rows && 16 * q < columns;
      if constexpr (ALIGNED) store_once_if(inside, output + 16 * q + 2 * i * n, block.row(i));
      else store_if(inside, output + 16 * q + 2 * i * n, block.v[i]);
    }
  }

  DEVICE Block to_fragment(Block block) const {
    float* cell = transposers[threadIdx.x / 32].cell;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) cell[32 * i + lane_index()] = block.v[i];
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      block.set_row(half, four_at(cell + 16 * fragment_row(half) + fragment_column()));
    return block;
  }

  DEVICE Block from_fragment(Block block) const {
    float* cell = transposers[threadIdx.x / 32].cell;
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) four_at(cell + 16 * fragment_row(half) + fragment_column()) = block.row(half);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) block.v[i] = cell[32 * i + lane_index()];
    return block;
  }
};
