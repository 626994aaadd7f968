// n <= SIZE <= 32. SIZE lanes own a matrix and hold a row each in registers; warps never wait for each other.
// Shared memory only transposes: coalesced pieces to rows on the way in, and back on the way out.
//
// Compile-time parameters: DOUBLE, SIZE, WARPS (per block), RESIDENT (blocks to fit on a multiprocessor),
// ALIGNED (rows start on 16 bytes), SHARED_BYTES.
#include "ptx/copies.cuh"
#include "tile/pivots.cuh"

using Real = Either<DOUBLE, double, float>;

constexpr int MATRICES = 32 / SIZE;
constexpr int PITCH = SIZE + PIECE<Real>;         // rows of neighbouring lanes fall in different banks
constexpr int WIDTH = ALIGNED ? PIECE<Real> : 1;  // entries that a lane moves at once
constexpr Real DOUBTFUL_SHARE =
    DOUBLE ? 0x1p-46 : 0x1p-17;  // of its diagonal entry, under which a pivot may be all rounding error
static_assert(SIZE % 4 == 0 && 32 % SIZE == 0);

using Staged = Real[MATRICES][SIZE * PITCH + SIZE];  // one warp's

struct Staging {
  Staged matrix[WARPS];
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

DEVICE void stage_matrices(Staged& staged, const Real* input, int matrices, int n) {
  for_each_move(matrices, n, [&](int matrix, int row, int column, int offset) {
    if (column <= row) copy_async<sizeof(Real) * WIDTH>(&staged[matrix][row * PITCH + column], input + offset);
  });
  wait_for_copies();
  __syncwarp();
}

// Factors a lane's `own` matrix where it lies. Returns whether some pivot of the warp has all but cancelled.
template <bool EXACT>
DEVICE bool factor(Real* own, int n) {
  const int row = threadIdx.x % SIZE;
  const Real first_pivot = own[0], diagonal = own[row * (PITCH + 1)];
  Real a[SIZE];
#pragma unroll
  for (int k = 0; k < SIZE; k += PIECE<Real>) load_piece(a + k, own + row * PITCH + k);
  __syncwarp();
  eliminate<SIZE, PITCH, EXACT, true>(a, diagonal, first_pivot, own);

#pragma unroll
  for (int k = 0; k < SIZE; k += PIECE<Real>)
    piece_at(own + row * PITCH + k) = piece_of<Real>([&](int c) { return k + c <= row ? a[k + c] : Real(0); });
  __syncwarp();
  const Real root = own[row * (PITCH + 1)];
  return !EXACT && __any_sync(ALL_LANES, row < n && root * root < diagonal * DOUBTFUL_SHARE);
}

// With exact divisions. It works in shared memory, so that it takes no registers from the usual path.
RARELY_CALLED void factor_again(Staged& staged, const Real* input, int n) {
  __syncwarp();
  stage_matrices(staged, input, 1, n);
  const int row = lane_index();
  Real *matrix = staged[0], *own = matrix + row * PITCH;
#pragma unroll 1
  for (int j = 0; j < n; ++j) {
    Real entry = own[j];
#pragma unroll 4
    for (int k = 0; k < j; ++k) entry = fma(-own[k], matrix[j * PITCH + k], entry);
    const Divider<Real, true, true> divided(__shfl_sync(ALL_LANES, entry, j));
    own[j] = row < j ? 0 : divided(entry);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) cholesky_registers(const Arguments args) {
  const int warp = warp_index(), n = args.n;
  const u64 first = (u64(blockIdx.x) * WARPS + warp) * MATRICES;
  if (first >= args.batch) return;
  const int matrices = args.batch - first < MATRICES ? args.batch - first : MATRICES;
  const Real* input = args.input + first * n * n;
  Real* output = args.output + first * n * n;
  Staged& staged = shared_memory<Staging>().matrix[warp];

  // Only a warp with a single matrix tries the quick division first, so that no result depends on its neighbour.
  stage_matrices(staged, input, matrices, n);
  if (factor<(MATRICES > 1)>(staged[lane_index() / SIZE], n)) factor_again(staged, input, n);
  for_each_move(matrices, n, [&](int matrix, int row, int column, int offset) {
    const Real* from = &staged[matrix][row * PITCH + column];
    if constexpr (ALIGNED)
      piece_at(output + offset) = piece_at(from);
    else
      output[offset] = *from;
  });
}
