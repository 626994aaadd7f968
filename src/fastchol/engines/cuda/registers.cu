// n <= SIZE <= 32. GROUP lanes own a matrix and hold its rows in registers; warps never wait for each other.
// Shared memory only transposes: coalesced pieces to rows on the way in, and back on the way out.
//
// Compile-time parameters: SIZE, GROUP, WARPS (per block), ALIGNED (rows start on 16 bytes).
#include "pivots.cuh"

constexpr int MATRICES = 32 / GROUP, SLOTS = SIZE / GROUP;
constexpr int PITCH = SIZE + 4;  // rows of neighbouring lanes fall in different banks
constexpr int PIECE = ALIGNED ? 4 : 1;
static_assert(SIZE % GROUP == 0 && GROUP % 4 == 0 && 32 % SIZE == 0);

struct Staging {
  float matrix[WARPS][MATRICES][SIZE * PITCH + GROUP];
};
static_assert(sizeof(Staging) <= SHARED_BYTES);

struct Arguments {
  const float* input;
  float* output;
  u64 batch, n;
};

// Calls visit(matrix, row, column, offset in global memory) for this lane's share of the warp's matrices.
template <class Visit>
DEVICE void for_each_piece(int matrices, int n, Visit visit) {
  constexpr int ACROSS = SIZE / PIECE, DOWN = 32 / ACROSS;
  const int column = lane_index() % ACROSS * PIECE;
#pragma unroll
  for (int top = 0; top < MATRICES * SIZE; top += DOWN) {
    const int matrix = (top + lane_index() / ACROSS) / SIZE, row = (top + lane_index() / ACROSS) % SIZE;
    if (matrix < matrices && row < n && column < n) visit(matrix, row, column, (matrix * n + row) * n + column);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) cholesky_registers(const Arguments args) {
  const int warp = warp_index(), lane = threadIdx.x % GROUP, n = args.n;
  const u64 first = (u64(blockIdx.x) * WARPS + warp) * MATRICES;
  if (first >= args.batch) return;
  const int matrices = args.batch - first < MATRICES ? args.batch - first : MATRICES;
  const float* input = args.input + first * n * n;
  float* output = args.output + first * n * n;
  auto& staged = shared_memory<Staging>().matrix[warp];
  float* own = staged[lane_index() / GROUP];

  for_each_piece(matrices, n, [&](int matrix, int row, int column, int offset) {
    if (column <= row) copy_async<4 * PIECE>(&staged[matrix][row * PITCH + column], input + offset);
  });
  wait_for_copies();
  __syncwarp();

  float a[SLOTS][SIZE], diagonal[SLOTS];
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int row = slot * GROUP + lane;
    diagonal[slot] = own[row * PITCH + row];
#pragma unroll
    for (int k = 0; k < (slot + 1) * GROUP; k += 4) load_four(a[slot] + k, own + row * PITCH + k);
  }
  const float first_pivot = own[0];
  __syncwarp();
  eliminate<SIZE, GROUP, SLOTS, PITCH, true>(a, diagonal, first_pivot, own);
  __syncwarp();

#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int row = slot * GROUP + lane;
    const auto lower = [&](int k) { return k < slot * GROUP || k <= row ? a[slot][k] : 0.0f; };
#pragma unroll
    for (int k = 0; k < (slot + 1) * GROUP; k += 4)
      four_at(own + row * PITCH + k) = make_float4(lower(k), lower(k + 1), lower(k + 2), lower(k + 3));
  }
  __syncwarp();
  for_each_piece(matrices, n, [&](int matrix, int row, int column, int offset) {
    float* piece = &staged[matrix][row * PITCH + column];
    if constexpr (ALIGNED) four_at(output + offset) = column <= row ? four_at(piece) : make_float4(0, 0, 0, 0);
    else output[offset] = column <= row ? *piece : 0.0f;
  });
}
