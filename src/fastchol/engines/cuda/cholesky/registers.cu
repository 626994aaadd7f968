// n <= SIZE <= 32. SIZE lanes own a matrix and hold a row each in registers; warps never wait for each other.
// Shared memory only transposes: coalesced pieces to rows on the way in, and back on the way out.
//
// Compile-time parameters: SIZE, WARPS (per block), RESIDENT (blocks to fit on a multiprocessor),
// ALIGNED (rows start on 16 bytes), SHARED_BYTES.
#include "ptx/copies.cuh"
#include "tile/pivots.cuh"

using Real = float;

constexpr int MATRICES = 32 / SIZE;
constexpr int PITCH = SIZE + PIECE<Real>;         // rows of neighbouring lanes fall in different banks
constexpr int WIDTH = ALIGNED ? PIECE<Real> : 1;  // entries that a lane moves at once
static_assert(SIZE % 4 == 0 && 32 % SIZE == 0);

struct Staging {
  Real matrix[WARPS][MATRICES][SIZE * PITCH + SIZE];
};
static_assert(sizeof(Staging) <= SHARED_BYTES);

struct Arguments {
  const Real* input;
  Real* output;
  u64 batch, n;
};

// Calls visit(matrix, row, column, offset in global memory) for this lane's share of the warp's matrices.
template <class Visit>
DEVICE void for_each_move(int matrices, int n, Visit visit) {
  constexpr int ACROSS = SIZE / WIDTH, DOWN = 32 / ACROSS;
  const int column = lane_index() % ACROSS * WIDTH;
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
  const Real* input = args.input + first * n * n;
  Real* output = args.output + first * n * n;
  auto& staged = shared_memory<Staging>().matrix[warp];
  Real* own = staged[lane_index() / SIZE];

  for_each_move(matrices, n, [&](int matrix, int row, int column, int offset) {
    if (column <= row) copy_async<sizeof(Real) * WIDTH>(&staged[matrix][row * PITCH + column], input + offset);
  });
  wait_for_copies();
  __syncwarp();

  const Real first_pivot = own[0], diagonal = own[own_row * (PITCH + 1)];
  Real a[SIZE];
#pragma unroll
  for (int k = 0; k < SIZE; k += PIECE<Real>) load_piece(a + k, own + own_row * PITCH + k);
  __syncwarp();
  eliminate<SIZE, PITCH, true>(a, diagonal, first_pivot, own);

#pragma unroll
  for (int k = 0; k < SIZE; k += PIECE<Real>)
    piece_at(own + own_row * PITCH + k) = piece_of<Real>([&](int c) { return k + c <= own_row ? a[k + c] : Real(0); });
  __syncwarp();
  for_each_move(matrices, n, [&](int matrix, int row, int column, int offset) {
    const Real* from = &staged[matrix][row * PITCH + column];
    if constexpr (ALIGNED)
      piece_at(output + offset) = piece_at(from);
    else
      output[offset] = *from;
  });
}
