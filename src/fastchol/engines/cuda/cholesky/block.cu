// n <= 16 * STRIPS <= 128. One block factors one matrix as a single diagonal tile, a warp for every 16 rows.
//
// Compile-time parameters: DOUBLE, STRIPS, OR_FEWER (n may need fewer strips), RESIDENT (blocks to fit on a
// multiprocessor), GATHER (see below), ALIGNED (rows start on 16 bytes), SHARED_BYTES, and those of flags.py.
#include "numerics/doubles.cuh"
#include "numerics/halves.cuh"
#include "tile/diagonal.cuh"
#include "tile/strip.cuh"

using Numerics = Either<DOUBLE, DoubleNumerics, FullNumerics<true>>;
using Real = Numerics::Real;
using MatrixStrip = Strip<Real, ALIGNED, READS_COLUMNS, WRITES_COLUMNS>;

// Zeros hold up the loads, unless they are few. Written last, they take a few registers.
constexpr bool ZEROS_LAST = STRIPS > 3;

struct Shared {
  DiagonalScratch<Numerics, STRIPS> diagonal;
  MatrixStrip::Sorter sorters[STRIPS];
  alignas(16) Real scales[16 * STRIPS];
  // Ragged stores cost a read of each sector that they cut, so with GATHER a strip collects here and leaves as one run.
  alignas(16) Real gathered[STRIPS][16 * 16 * STRIPS + PIECE<Real>];
};
static_assert(sizeof(Shared) - !GATHER * sizeof(Shared::gathered) <= SHARED_BYTES);

struct Arguments {
  const Real* input;
  Real* output;
  int* info;
  u64 n, multiprocessors;
};

// How many entries an address lies past a multiple of 16 bytes.
DEVICE int misalignment(const Real* address) { return reinterpret_cast<u64>(address) / sizeof(Real) % PIECE<Real>; }

// Copies entries between two addresses of equal misalignment.
DEVICE void copy_run(Real* to, const Real* from, int count) {
  constexpr int WIDTH = PIECE<Real>;
  const int lane = lane_index(), head = min(count, -misalignment(to) & WIDTH - 1), tail = (count - head) % WIDTH;
  if (lane < head) to[lane] = from[lane];
  for (int at = head + WIDTH * lane; at < count - tail; at += 32 * WIDTH)
    store_once_if(true, to + at, piece_at(from + at));
  if (lane < tail) to[count - 1 - lane] = from[count - 1 - lane];
}

extern "C" __global__ void __launch_bounds__(32 * STRIPS, RESIDENT) cholesky_block(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  // Warps four apart share a scheduler. So the blocks of a multiprocessor number theirs from different ones, or they
  // would all eliminate on the same scheduler at the same time.
  constexpr bool TURNS = STRIPS % 4 == 0 && !OR_FEWER;
  const int warp = TURNS ? (warp_index() + 2 * (blockIdx.x / u32(args.multiprocessors))) % STRIPS : warp_index();
  const int n = args.n, top = 16 * warp, row = top + lane_index() % 16;
  const int warps = OR_FEWER ? (n + 15) / 16 : STRIPS;
  const Real* input = args.input + blockIdx.x * args.n * args.n;
  Real* output = args.output + blockIdx.x * args.n * args.n + place_of<WRITES_COLUMNS>(top, 0, n);
  Real* target = GATHER ? shared.gathered[warp] + misalignment(output) : output;
  const Real diagonal = row < n ? __ldg(input + row * (n + 1)) : Real(1);
  Fragment<Real> fragments[STRIPS];
  MatrixStrip strip(target, n, top, 0, shared.sorters);
  strip.load(fragments, input + place_of<READS_COLUMNS>(top, 0, n));
  if (!ZEROS_LAST) strip.store_zeros(warp + 1, warps);
  shared.diagonal.eliminations[warp].prepare();
  if (lane_index() < 16) shared.scales[row] = Numerics::scale_for(diagonal);
  __syncthreads();
  strip.scale(fragments, shared.scales + top, shared.scales);
  const auto keep = [&](int p, const Fragment<Real>& fragment, bool left) { strip.store(p, fragment, left); };
  factor_tile(fragments, {}, shared.diagonal, warp, warps, Keeper(keep));
  if (ZEROS_LAST) strip.store_zeros(warp + 1, warps);
  if (INFO && warp == warps - 1) {
    const int failure = shared.diagonal.first_failure(n);
    if (lane_index() == 0) args.info[blockIdx.x] = failure < n ? failure + 1 : 0;
  }
  if constexpr (GATHER) {
    __syncwarp();
    copy_run(output, target, min(16, n - top) * n);
  }
}
