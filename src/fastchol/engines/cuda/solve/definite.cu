// 16 < n <= 16 * STRIPS <= 128, a few lines: factors a matrix and solves with it. One block owns a matrix. It factors
// as cholesky/block.cu does, but into shared memory. Then each warp takes whole lines forward and back.
//
// Compile-time parameters: STRIPS (even), RESIDENT (blocks to fit on a multiprocessor), SHARED_BYTES, DOUBLE (never).
#include "numerics/halves.cuh"
#include "solve/square.cuh"
#include "solve/window.cuh"
#include "tile/diagonal.cuh"
#include "tile/strip.cuh"

using Numerics = FullNumerics<true>;
constexpr int SQUARES = STRIPS / 2, PADDED = 16 * STRIPS;

struct Shared {
  DiagonalScratch<Numerics, STRIPS> diagonal;
  Square squares[SQUARES * (SQUARES + 1) / 2];  // the factor, with zeros past its end
  alignas(16) Real scales[PADDED];
  Quad unknowns[STRIPS][PADDED / 4];  // each warp's line, in the order of its sweep

  DEVICE Square& square(int row, int column) { return squares[row * (row + 1) / 2 + column]; }
  DEVICE Real& entry(u32 row, u32 column) {
    return square(row / 32, column / 32).cell[row % 32 * Square::PITCH + column % 32];
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  View matrices, sides, result;
  int* info;
  u64 n, lines;
};

DEVICE void factor(const Arguments& args, Shared& shared, int warp) {
  const int n = args.n, top = 16 * warp, row = top + lane_index() % 16;
  const Real diagonal = row < n ? __ldg(args.matrices.at(blockIdx.x, row, row)) : Real(1);
  Entries fragments[STRIPS];
  Window(args.matrices, blockIdx.x, top + right_row(0), 2, n, 0, n, true).load(fragments);
  shared.diagonal.eliminations[warp].prepare();
  if (lane_index() < 16) shared.scales[row] = Numerics::scale_for(diagonal);
  __syncthreads();
  Strip<Real, true> strip;
  strip.scale(fragments, shared.scales + top, shared.scales);
  const auto keep = [&](int p, const Entries& fragment, bool) {
    Real* to = &shared.entry(top + right_row(0), 16 * p + first_column());
    each<8>([&](int i) {
      const int half = i / 4, c = i % 4;
      to[2 * half * Square::PITCH + c] = top + right_row(half) < n ? fragment.at(half, c) * strip.unscale[half] : 0;
    });
  };
  factor_tile(fragments, {}, shared.diagonal, warp, STRIPS, Keeper(keep));
  __syncthreads();
}

// One warp takes `unknowns` through the factor or, if TURNED, back through its transpose.
template <bool TURNED>
DEVICE void sweep_line(Shared& shared, Quad* unknowns, int n) {
  const auto square = [&](int i, int k) -> const Square& {
    return TURNED ? shared.square(SQUARES - 1 - k, SQUARES - 1 - i) : shared.square(i, k);
  };
#pragma unroll 1
  for (int i = 0; i < SQUARES; ++i) {
    const int index = 32 * i + lane_index(), row = TURNED ? PADDED - 1 - index : index;
    const Real reciprocal = row < n ? 1 / shared.entry(row, row) : 0;
    Real& own = unknowns[index / 4].v[index % 4];
    Real x[1] = {own};
#pragma unroll 1
    for (int k = 0; k < i; ++k)
      update(x, square(i, k).template own_row<TURNED>(), [&](int, int q) { return unknowns[8 * k + q]; });
    substitute<TURNED>(x, square(i, i), reciprocal);
    own = x[0];
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(32 * STRIPS, RESIDENT) solve_definite(const Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index(), lane = lane_index(), n = args.n;
  factor(args, shared, warp);

  if (warp == STRIPS - 1) {
    u32 failed = n;
    for (int row = PADDED - 32 + lane; row >= 0; row -= 32)
      if (const Real root = shared.entry(row, row); row < n && !(root > 0 && root * 0 == 0)) failed = row;
    failed = __reduce_min_sync(ALL_LANES, failed);
    if (lane == 0) args.info[blockIdx.x] = failed < n ? failed + 1 : 0;
  }

  Quad* quads = shared.unknowns[warp];
  Real* unknowns = reinterpret_cast<Real*>(quads);
#pragma unroll 1
  for (int line = warp; line < args.lines; line += STRIPS) {
    each<SQUARES>([&](int i) {
      const int row = 32 * i + lane;
      unknowns[row] = row < n ? __ldg(args.sides.at(blockIdx.x, line, row)) : 0;
    });
    sweep_line<false>(shared, quads, n);
    Real turned[SQUARES];
    each<SQUARES>([&](int i) { turned[i] = unknowns[PADDED - 1 - 32 * i - lane]; });
    __syncwarp();
    each<SQUARES>([&](int i) { unknowns[32 * i + lane] = turned[i]; });
    sweep_line<true>(shared, quads, n);
    each<SQUARES>([&](int i) {
      const int row = PADDED - 1 - 32 * i - lane;
      if (row < n) *args.result.at(blockIdx.x, line, row) = unknowns[32 * i + lane];
    });
  }
}
