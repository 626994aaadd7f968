// n <= SIZE <= 32. SIZE lanes own a matrix and hold a row each in registers; warps never wait for each other.
// Shared memory only transposes: coalesced pieces to rows on the way in, and back on the way out.
//
// Compile-time parameters: SIZE, WARPS (per block), RESIDENT (blocks to fit on a multiprocessor),
// ALIGNED (rows start on 16 bytes).
#include "pivots.cuh"

constexpr int MATRICES = 32 / SIZE;
constexpr int PITCH = SIZE + 4;  // rows of neighbouring lanes fall in different banks
constexpr int PIECE = ALIGNED ? 4 : 1;
static_assert(SIZE % 4 == 0 && 32 % SIZE == 0);

struct Staging {
  float matrix[WARPS][MATRICES][SIZE * PITCH + SIZE];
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

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) cholesky_registers(const Arguments args) {
  const int warp = warp_index(), own_row = threadIdx.x % SIZE, n = args.n;
  const u64 first = (u64(blockIdx.x) * WARPS + warp) * MATRICES;
  if (first >= args.batch) return;
  const int matrices = args.batch - first < MATRICES ? args.batch - first : MATRICES;
  const float* input = args.input + first * n * n;
  float* output = args.output + first * n * n;
  auto& staged = shared_memory<Staging>().matrix[warp];
  float* own = staged[lane_index() / SIZE];

  for_each_piece(matrices, n, [&](int matrix, int row, int column, int offset) {
    if (column <= row) copy_async<4 * PIECE>(&staged[matrix][row * PITCH + column], input + offset);
  });
  wait_for_copies();
  __syncwarp();

  const float first_pivot = own[0], diagonal = own[own_row * (PITCH + 1)];
  float a[SIZE];
#pragma unroll
  for (int k = 0; k < SIZE; k += 4) load_four(a + k, own + own_row * PITCH + k);
  __syncwarp();
  eliminate<SIZE, SIZE, PITCH, true>(a, diagonal, first_pivot, own);

  const auto lower = [&](int k) { return k <= own_row ? a[k] : 0.0f; };
#pragma unroll
  for (int k = 0; k < SIZE; k += 4)
    four_at(own + own_row * PITCH + k) = make_float4(lower(k), lower(k + 1), lower(k + 2), lower(k + 3));
  __syncwarp();
  for_each_piece(matrices, n, [&](int matrix, int row, int column, int offset) {
    float* piece = &staged[matrix][row * PITCH + column];
    if constexpr (ALIGNED) four_at(output + offset) = four_at(piece);
    else output[offset] = *piece;
  });
}
